// What must happen in the browser itself: the theme, the keys, and going back.

const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = localStorage.theme = (root.dataset.theme ?? system) == "dark" ? "light" : "dark";
}

// The URL holds the whole view, so going back is loading it again.
addEventListener("popstate", () => location.reload());
addEventListener("pageshow", (event) => event.persisted && location.reload());
document.addEventListener("visibilitychange", () => emitEvent("visibility", document.hidden));

addEventListener("keydown", (event) => {
  const target = event.target;
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  if (target.matches("input:not([type=checkbox]), select")) {
    if (event.key == "Escape" && target.matches("input")) {
      event.preventDefault(); // Or a search box would empty itself, with its filter still set.
      target.blur();
    }
    return;
  }
  const rows = [...document.querySelectorAll("tr.item")];
  const row = target.closest("tr.item");
  const move = (by) => rows[row ? rows.indexOf(row) + by : 0]?.querySelector("a")?.focus();
  const place = () => document.querySelectorAll(".places a")[event.key - 1].click();
  const action = {
    "/": () => document.querySelector("input.search")?.focus(),
    "?": () => emitEvent("help"),
    j: () => move(1),
    k: () => move(-1),
    x: () => row?.querySelector("input")?.click(),
    t: switchTheme,
    1: place,
    2: place,
    3: place,
    4: place,
  }[event.key];
  if (action) {
    event.preventDefault();
    action();
  }
});
