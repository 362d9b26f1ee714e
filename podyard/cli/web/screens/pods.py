"""Each pod's chips, as `podyard map` draws them; one host in detail; and the pods being made."""

from typing import cast

from podyard.cli.drawing import picture
from podyard.cli.drawing.picture import By, ChipStyle, PodPicture, Tile
from podyard.cli.top_state import read_map
from podyard.cli.web import parts
from podyard.cli.web.nodes import Child, Node, h
from podyard.cli.web.screen import Feed, Question, Screen
from podyard_proto.layout_verbs import Holder, MappedHost, PodStatistics
from podyard_proto.provisioning import PodStatus, SourceStatus
from podyard_shared.wording import counted

_BY = {"": "Job", "health": "Health", "temperature": "Heat"}
#: Pods are drawn until they have so many hosts between them; each of the others is a link.
_HOSTS = 600
_LEGEND = 40
#: The map's pale colours are meant for paper, so the theme gives these.
_THEMED = {picture.FREE.colour: "var(--free)", picture.ABSENT.colour: "transparent"}


class PodsScreen(Screen):
    place = "Pods"

    def feeds(self) -> list[Feed]:
        self._pods: list[PodStatistics] | None = None
        self._hosts: dict[str, MappedHost] = {}
        self._cordoned: set[str] = set()
        self._made: list[PodStatus] = []
        self._sources: list[SourceStatus] = []
        return [Feed(self._read_map, 1.0, follows_jobs=True), Feed(self._read_supply, 2.0)]

    async def _read_map(self) -> None:
        self._pods, hosts = await read_map(self.client)
        self._hosts = {host.info.name: host for host in hosts}
        if "host" in self.query:
            self._cordoned = {host.host for host in await self.client.hosts() if host.cordoned}

    async def _read_supply(self) -> None:
        self._made, self._sources = await self.client.pods(), await self.client.sources()

    def view(self) -> Child:
        if self._pods is None:
            return None
        only = self.query.get("pod")
        pods = [pod for pod in self._pods if only in (None, pod.pod)]
        hosts = [host for host in self._hosts.values() if only in (None, host.info.pod)]
        by = cast(
            By, self.query["by"] if self.query.get("by") in ("health", "temperature") else "job"
        )
        drawn = picture.compose(pods, hosts, by)
        heading = h(
            ".heading",
            only and self.link(".crumb", "Pods", {"pod": None}),
            h("h1", only or "Pods"),
            h("span.count", counted(len(hosts), "host")),
            h(".tools", h("span.quiet", "Colour by"), self.choices("by", _BY)),
        )
        if not pods:
            advice = "Start an executor on a machine, and its chips appear here."
            nothing = parts.empty("No host has joined", advice, h("code", "podyard executor"))
            return heading, h("section.card", nothing), self._supply()
        cards, room = [], _HOSTS
        for pod, one in zip(pods, drawn.pods, strict=True):
            cards.append(self._pod(pod, one, is_drawn=room > 0))
            room -= sum(host.info.pod == pod.pod for host in hosts)
        side = (
            self._host(),
            parts.card("Legend", h("ul.key", map(self._legend, drawn.legend[:_LEGEND]))),
            bool(drawn.notes)
            and parts.card("Notes", h("ul.key", (h("li", n) for n in drawn.notes[:20]))),
        )
        return heading, h(".sided", h(".stack", cards, self._supply()), h("aside.stack", side))

    def _pod(self, pod: PodStatistics, drawn: PodPicture, *, is_drawn: bool) -> Node:
        if not is_drawn:
            show = self.link(".button", "Show its chips", {"pod": pod.pod})
            return parts.card(drawn.title, h("p.aside", drawn.summary), tools=show)
        layers = (
            h(
                ".layer",
                (self._tile(t) for row in layer for t in row),
                style=f"--across: {len(layer[0])}",
            )
            for layer in drawn.layers
        )
        loose = (
            h(".loose", self._tile(t), h("small.cut", t.name), key=t.name) for t in drawn.loose
        )
        size = ".roomy" if pod.total <= 64 else ""
        return parts.card(
            drawn.title, h(f".floor{size}", layers, loose), h("p.aside", drawn.summary)
        )

    def _tile(self, tile: Tile) -> Node:
        chips = [h("i", style=f"background: {_colour(mark)}") for mark in tile.chips]
        if not (host := self._hosts.get(tile.name)):
            return h(".host.absent", chips)
        jobs = dict.fromkeys(f"{holder.name} ({holder.job_id})" for holder in host.holders)
        tip = "\n".join(
            filter(None, [tile.name, f"{host.state}, heat {_heat(host)}", host.reason[:200], *jobs])
        )
        return self.link(
            ".host" + ".wide" * (len(chips) > 4) + ".single" * (len(chips) == 1),
            chips,
            {"host": tile.name},
            data_tip=tip,
            aria_label=tip,
            aria_current=tile.name == self.query.get("host") or None,
            key=tile.name,
        )

    def _legend(self, mark: ChipStyle) -> Node:
        job_id, _, rest = mark.meaning.partition(" ")
        holders = (holder for host in self._hosts.values() for holder in host.holders)
        holder = next((holder for holder in holders if holder.job_id == job_id), None)
        text = (
            (self._job_link(holder), h("small", rest.partition(", ")[2]))
            if holder
            else mark.meaning
        )
        return h("li", parts.swatch(_colour(mark)), h("", text), key=mark.meaning)

    def _job_link(self, holder: Holder) -> Node:
        if holder.user == "other" != self.client.user:
            return h("span.quiet", "another user's job")
        return h(
            "a", holder.name, href=self.site.url(f"/jobs/{holder.job_id}"), title=holder.job_id
        )

    def _host(self) -> Node:
        if not (host := self._hosts.get(name := self.query.get("host", ""))):
            hint = (
                f"{name} is not on the map."
                if name
                else "Pick a host to see its jobs, or to drain it."
            )
            return parts.card("Host", h("p.aside", hint))
        info = host.info
        jobs = [
            h("", self._job_link(one), f"  {counted(len(one.chips), 'chip')}")
            for one in host.holders
        ]
        facts = {
            "State": (parts.pill(host.state), name in self._cordoned and parts.pill("cordoned")),
            "Reason": host.reason,
            "Jobs": jobs or "none",
            "Chips": f"{info.chips} {info.device_name or info.kind}",
            "Heat": _heat(host),
            "Address": info.address,
            "Rack": info.rack,
            "Zone": info.zone,
            "Price": f"{info.price_per_hour:g} an hour" if info.price_per_hour else "",
        }
        orders = h("footer", h("small.quiet", "For admins"), h(".tools", self._orders(host)))
        return parts.card(name, parts.facts(dict(facts)), orders)

    def _orders(self, host: MappedHost) -> Child:
        name, client = host.info.name, self.site.patient

        async def drain(_: object) -> str:
            told = await client.drain(name)
            restarted = (f"{job} cannot resume, so it starts over" for job in told.not_resumable)
            return "\n".join([f"{name} is {told.state}", *restarted])

        async def cordon() -> str:
            await client.cordon(name)
            return f"{name} takes no new jobs, and its own may finish"

        async def undrain() -> str:
            return f"{name} is {(await client.undrain(name)).state}"

        warning = (
            "Its jobs move off, and it gets no more. A command that cannot resume starts over."
        )
        question = Question(f"Drain {name}?", h("p", warning), "Drain the host", drain, True)
        is_held = host.state in ("draining", "quarantined") or name in self._cordoned
        return (
            parts.button("Undrain", lambda: self.attempt(undrain()))
            if is_held
            else parts.button("Cordon", lambda: self.attempt(cordon())),
            host.state != "draining"
            and parts.button("Drain", lambda: self.ask(question), "danger"),
        )

    def _supply(self) -> Child:
        sources = (
            h(
                "tr",
                h("td.strong", source.name),
                h("td.unbroken", f"{source.pods} of {source.max_pods}"),
                h(
                    "td",
                    source.reason
                    or h(
                        "span.quiet",
                        "at its limit" if source.pods >= source.max_pods else "nothing",
                    ),
                ),
                key=source.name,
            )
            for source in self._sources
        )
        pods = (
            h(
                "tr",
                h("td.unbroken", h("b", pod.name), h("small", f"{pod.accelerator}  {pod.zone}")),
                h("td", parts.pill(pod.state)),
                h("td", pod.reason),
                h("td.number", str(len(pod.hosts))),
                h("td.number.quiet", parts.ago(pod.requested_at)),
                key=pod.name,
            )
            for pod in self._made[:200]
        )
        return (
            bool(self._made)
            and parts.card(
                "Provisioned pods",
                parts.table(("Pod", "State", "Why", ">Hosts", ">Requested"), pods),
            ),
            bool(self._sources)
            and parts.card(
                "Sources", parts.table(("Source", "Pods", "What holds it back"), sources)
            ),
        )


def _colour(mark: ChipStyle) -> str:
    return _THEMED.get(mark.colour, mark.colour)


def _heat(host: MappedHost) -> str:
    return host.heat if host.celsius is None else f"{host.heat}, {host.celsius:.0f} °C"
