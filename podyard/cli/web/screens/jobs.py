"""The list of jobs. The scheduler searches, sorts and pages it, so only one page ever travels."""

from typing import Any

from podyard.cli.describe import run_time, start_time
from podyard.cli.web import parts
from podyard.cli.web.nodes import Child, Node, h
from podyard.cli.web.screen import Feed, Screen
from podyard_proto import subjects
from podyard_proto.job_verbs import JobStatus
from podyard_proto.search_verbs import Listed, SearchPage, SweepSummary
from podyard_proto.states import ENDED, JOB
from podyard_shared.wording import counted

_ROWS = 50
_STATES = {"": "All", "running": "Running"} | {state: state.title() for state in JOB}
#: The orders, and whether each starts from its highest.
_DESCENDS = {
    "submitted": True, "name": False, "user": False, "queue": False, "state": False,
    "step": True, "run_time": True, "metric": False,
}  # fmt: skip


class JobsScreen(Screen):
    place = "Jobs"

    def feeds(self) -> list[Feed]:
        self._page: SearchPage | None = None
        #: The ids of jobs and sweeps, with a description of each.
        self._selected: dict[str, str] = {}
        return [Feed(self._read, 1.0, follows_jobs=True)]

    async def _read(self) -> bool:
        order, descending = self._order()
        state, sweep, start = self.query.get("state"), self.query.get("sweep"), self._start()
        page = await self.client.search(
            self.query.get("q", ""),
            states=(state,) if state in JOB else (),
            sweep=sweep,
            fold=not sweep,
            order=order,
            descending=descending,
            cursor=start,
            limit=_ROWS,
        )
        if start and not page.rows:  # The list has shrunk.
            self.go(start=max(0, min(page.total, start) - _ROWS) or None, replace=True)
            return True
        self._page = page
        return False

    def _start(self) -> int:
        return self.number("start") or 0

    def _order(self) -> tuple[str, bool]:
        order = self.query.get("order", "")
        order = order if order in _DESCENDS else "submitted"
        return order, _DESCENDS[order] != ("reverse" in self.query)

    def view(self) -> Child:
        if not (page := self._page):
            return None
        sweep = self.query.get("sweep")
        heading = h(
            ".heading",
            sweep and h("a.crumb", "Jobs", href=self.site.url("/")),
            h("h1", f"Sweep {sweep}" if sweep else "Jobs"),
            h("span.count", f"{page.total:,}"),
            sweep and h(".tools", h("a.button", "Compare curves", href=self._compared(sweep))),
        )
        search = parts.search_box(
            "Search names, ids, labels and params",
            self.query.get("q", ""),
            lambda text: self.go(q=text, start=None, replace=True),
        )
        tools = self._orders() if self._selected else self.choices("state", _STATES, start=None)
        listed = (self._table(page), self._pager(page)) if page.rows else self._empty()
        return heading, h("section.card", h("header", search, h(".tools", tools)), listed)

    def _orders(self) -> Child:
        chosen = dict(self._selected)
        return (
            h("b", f"{len(chosen):,} selected"),
            h("a.button", "Compare", href=self._compared(*chosen)),
            (
                self.steering(order, chosen, self._selected.clear)
                for order in ("pause", "resume", "cancel")
            ),
            parts.button("Clear", lambda: self._select(chosen, False), "plain"),
        )

    def _compared(self, *jobs: str) -> str:
        return self.site.url("/compare", jobs=",".join(jobs))

    def _select(self, rows: dict[str, str], is_selected: bool) -> None:
        for key, description in rows.items():
            if is_selected:
                self._selected[key] = description
            else:
                self._selected.pop(key, None)
        self.draw()

    def _table(self, page: SearchPage) -> Node:
        shown = dict(map(_identity, page.rows))
        has_all = shown.keys() <= self._selected.keys()
        owner = "user" if self.client.user == subjects.ADMIN else "queue"
        headers = (
            h("th.tick", parts.checkbox("Select all", has_all, lambda on: self._select(shown, on))),
            self._sorter("Job", "name", ".who"),
            self._sorter("State", "state", ".state"),
            self._sorter("Progress", "step"),
            self._sorter("Loss", "metric", ".number.narrow"),
            self._sorter("Run time", "run_time", ".number.narrow"),
            self._sorter(owner.title(), owner, ".owner"),
            self._sorter("Submitted", "submitted", ".number.state"),
        )
        return parts.table(headers, (self._row(row, owner) for row in page.rows), ".jobs")

    def _sorter(self, label: str, order: str, selector: str = "") -> Node:
        current, descending = self._order()
        turns = current == order and "reverse" not in self.query
        to: dict[str, Any] = {"order": order, "reverse": 1 if turns else None, "start": None}
        sort = ("descending" if descending else "ascending") if current == order else None
        return h(f"th{selector}", self.link("", label, to), aria_sort=sort)

    def _row(self, row: Listed, owner: str) -> Node:
        job, (key, description) = row.job, _identity(row)
        is_selected = key in self._selected
        tick = parts.checkbox(
            f"Select {key}", is_selected, lambda on: self._select({key: description}, on)
        )
        return h(
            "tr.item" + ".selected" * is_selected,
            h("td.tick", tick),
            self._sweep_cells(job, row.folded) if row.folded else self._job_cells(job),
            h("td.owner.quiet.cut", getattr(job, owner)),
            h("td.number.quiet", parts.ago(job.submitted_at), title=parts.clock(job.submitted_at)),
            key=key,
        )

    def _job_cells(self, job: JobStatus) -> Child:
        swept = {name.removeprefix("params."): value for name, value in job.swept.items()}
        loss = parts.metric(job.metrics, "loss")
        about = f"{job.job_id}  {parts.pairs(swept or job.params)}"
        name = h("a.name", job.name, href=self.site.url(f"/jobs/{job.job_id}"))
        return (
            h("td", name, h("small.cut.mono", about, title=about)),
            h("td", parts.pill(job.state)),
            # With no loss to show, a reason has that column too.
            h("td", _progress(job), colspan=1 if loss or job.steps else 2),
            bool(loss or job.steps) and h("td.number", loss, key="loss"),
            h("td.number", run_time(job)),
        )

    def _sweep_cells(self, first: JobStatus, sweep: SweepSummary) -> Child:
        total, loss = sum(sweep.states.values()), sweep.lowest_loss
        fields = " ".join(name.removeprefix("params.") for name in first.swept)
        name = h("a.name", first.name, href=self.site.url("/", sweep=first.sweep))
        shares = (h(f"i.{state}", style=f"flex: {n}") for state, n in sweep.states.items())
        counts = ", ".join(f"{n:,} {state}" for state, n in sweep.states.items())
        compare = h("a", "Compare", href=self._compared(first.sweep or ""))
        return (
            h("td", name, h("small.cut.mono", f"{first.sweep}  {fields}")),
            h("td", parts.pill("sweep", f"sweep of {total:,}")),
            h("td", h(".bar", shares), h("small.spread", h("span.cut", counts), compare)),
            h("td.number", "" if loss is None else f"{loss:.4g}", title="The lowest in the sweep"),
            h("td"),
        )

    def _pager(self, page: SearchPage) -> Child:
        start = self._start()
        return bool(start or page.cursor) and h(
            "footer",
            h("span.quiet", f"{start + 1:,} to {start + len(page.rows):,} of {page.total:,}"),
            h(
                ".tools",
                bool(start) and self.link(".button", "Previous", {"start": max(0, start - _ROWS)}),
                bool(page.cursor)
                and self.link(".button", "Next", {"start": page.cursor}, key="next"),
            ),
        )

    def _empty(self) -> Node:
        if self.query.keys() & {"q", "state", "sweep"}:
            return parts.empty("No job matches", h("a", "Show all jobs", href=self.site.url("/")))
        advice = "Submit one from a terminal, and it appears here at once."
        return parts.empty("No jobs yet", advice, h("code", "podyard submit job.toml"))


def _identity(row: Listed) -> tuple[str, str]:
    job = row.job
    if row.folded and job.sweep:
        return job.sweep, f"{job.sweep}  {job.name} (every job of the sweep)"
    return job.job_id, f"{job.job_id}  {job.name}"


def _progress(job: JobStatus) -> Child:
    """How far a job is; or why it waits, and until when; or why it failed."""
    reason = job.reason.partition("\n")[0][:500]
    if job.state == "failed" and "\n" in job.reason.strip():
        # A traceback names its error last.
        reason = job.reason.strip().rpartition("\n")[2][:500] + "\n" + reason
    if job.state in ("pending", "failed") or not (job.step or job.steps):
        starts = job.state == "pending" and job.start_eta_s is not None
        reason = (
            reason or (job.state == "running" and f"on {counted(len(job.workers), 'worker')}") or ""
        )
        return (
            h(f".reason.{job.state}", reason, title=job.reason[:2000]),
            starts and h("small", f"starts in {start_time(job)}"),
        )
    left = parts.duration(job.finish_eta_s) if job.state not in ENDED else ""
    steps = f"{job.step:,} of {job.steps:,}" if job.steps else f"step {job.step:,}"
    aside = f"{left} left" if left else reason if job.state != "completed" else ""
    return (
        bool(job.steps) and parts.bar(job.step / (job.steps or 1), job.state),
        h("small.spread", h("span", steps), h("span.cut", aside, title=aside)),
    )
