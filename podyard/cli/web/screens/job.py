"""One job: first its reason or its progress, and then a tab for each thing that it has."""

import json
import shlex
from urllib.parse import quote

import msgspec

from podyard.cli.describe import noticeable_parts, productive_share, run_time, start_time
from podyard.cli.web import charts, parts
from podyard.cli.web.nodes import Child, Node, h
from podyard.cli.web.screen import Feed, Question, Screen
from podyard.cli.web.screens.event_timeline import Story
from podyard.cli.web.screens.log import Log
from podyard.cli.web.screens.outputs import Outputs
from podyard.cli.web.screens.stacks import StacksTab
from podyard_proto.job_verbs import JobStatus
from podyard_proto.parsing import InvalidInput
from podyard_proto.search_verbs import Curve
from podyard_proto.states import ENDED
from podyard_shared.wording import counted

_TABS = {
    "": "Overview",
    "events": "Events",
    "logs": "Logs",
    "outputs": "Outputs",
    "spec": "Spec",
    "stacks": "Stacks",
}
_TIME = {
    "productive_s": ("Productive", "#22a875"),
    "startup_s": ("Start-up", "#4c7df0"),
    "compile_s": ("Compile", "#9468e6"),
    "data_s": ("Waiting for data", "#c2a014"),
    "saving_s": ("Snapshots and checkpoints", "#1fadc4"),
    "repeated_s": ("Repeated steps", "#ef8a2b"),
    "recovery_s": ("Recovery", "#e5533d"),
}
#: How many metrics are drawn when none is chosen.
_CHARTS = 5
_POINTS = 1200
_WORKERS = 256


class JobScreen(Screen):
    place = "Jobs"

    def feeds(self) -> list[Feed]:
        self._job_id: str | None = None
        self._job: JobStatus | None = None
        self._curves: dict[str, Curve] | None = None
        self._metrics: tuple[str, ...] = ()
        self._spec, self._stacks = "", StacksTab(self)
        self._story, self._log, self._outputs = Story(), Log(self), Outputs(self)
        return [
            Feed(self._read_status, 1.0, follows_jobs=True),
            Feed(self._read_tab, 1.0),
            Feed(self._read_story, 2.0, follows_jobs=True),
        ]

    def title(self) -> str:
        return f"{self._job.name} ({self._job.state})" if self._job else "Job"

    def _shown_tab(self) -> str:
        return tab if (tab := self.query.get("tab", "")) in _TABS else ""

    async def _id(self) -> str:
        """A name stands for the newest job, so it is looked up only once."""
        if not self._job_id:
            found = await self.client.resolve(self.path_params["job"])
            self._job_id = self._job_id or found
            self.path = f"/jobs/{self._job_id}"
        return self._job_id

    async def _read_status(self) -> None:
        self._job = await self.client.status(await self._id())

    async def _known_status(self) -> JobStatus:
        """The status that its own feed keeps current. It is asked for only before the first."""
        return self._job or await self.client.status(await self._id())

    async def _read_story(self) -> bool:
        is_shown = self._shown_tab() in ("", "events")
        return is_shown and await self._story.read(self.client, await self._id())

    async def _read_tab(self) -> bool:
        job_id = await self._id()
        match self._shown_tab():
            case "":
                return await self._read_curves(job_id)
            case "logs":
                return await self._log.read(job_id)
            case "outputs":
                await self._outputs.read(await self._known_status())
            case "stacks":
                await self._stacks.read(await self._known_status())
            case "spec" if not self._spec and self._owns(await self._known_status()):
                spec = msgspec.to_builtins(await self.client.spec(job_id))
                self._spec = json.dumps(spec, indent=2, ensure_ascii=False)
        return False

    def _owns(self, job: JobStatus) -> bool:
        """An admin sees every job, but only its owner may read its spec or rerun it."""
        return job.user == self.client.user

    async def _read_curves(self, job_id: str) -> bool:
        chosen = self.query.get("metric")
        first = await charts.read_curve(self, job_id, chosen or "loss", _POINTS)
        curves = {chosen or "loss": first} if chosen or "loss" in first.metrics else {}
        for name in () if chosen or first.more else first.metrics:
            if name not in curves and len(curves) < _CHARTS:
                curves[name] = await charts.read_curve(self, job_id, name, _POINTS // 2)
        self._curves, self._metrics = curves, first.metrics or self._metrics
        return first.more

    def view(self) -> Child:
        if not (job := self._job):
            return None
        url = self.site.url
        heading = h(
            ".heading",
            h("a.crumb", "Jobs", href=url("/")),
            job.sweep and h("a.crumb", job.sweep, href=url("/", sweep=job.sweep)),
            h("h1.cut", job.name),
            parts.pill(job.state),
            h("span.quiet.mono", job.job_id),
            h(".tools", self._orders(job)),
        )
        return heading, _summary(job), self.choices("tab", _TABS, ".tabs"), self._tab_view(job)

    def _tab_view(self, job: JobStatus) -> Child:
        match self._shown_tab():
            case "events":
                return self._story.view()
            case "logs":
                return self._log.view(job)
            case "outputs":
                return self._outputs.view(job)
            case "stacks":
                return self._stacks.view(job)
            case "spec":
                withheld = h("p.aside", f"Only its owner, {job.user}, is shown its spec.")
                spec = parts.card(
                    "Spec", h("pre.text", self._spec) if self._owns(job) else withheld
                )
                return h(".halves", spec, parts.card("Details", _details(job)), key="spec")
        return self._charts(), h(".halves", _time_spent(job), self._workers(job))

    def _charts(self) -> Node:
        if not (self._curves or self._metrics):
            advice = "A program's metrics are drawn here. A script of its own reports them with"
            nothing = parts.empty(
                "No metrics yet", advice, h("code", "podyard.report(step, loss=loss)")
            )
            return parts.card(
                "Curves", h("p.aside", "Reading…") if self._curves is None else nothing
            )
        marks = self._story.marks
        kinds = {mark.kind for mark in marks}
        legend = (
            h("small", parts.swatch(c), kind) for kind, c in charts.MARKS.items() if kind in kinds
        )
        drawn = (
            h(
                "figure",
                h("figcaption.cut", name, curve.more and h("small.quiet", "  still reading…")),
                charts.chart(self, name, [charts.Trace(name, colour, curve)], marks),
                key=name,
            )
            for (name, curve), colour in zip(
                (self._curves or {}).items(), charts.COLOURS, strict=False
            )
        )
        default = "All metrics" if len(self._metrics) <= _CHARTS else f"First {_CHARTS} metrics"
        tools = h(".legend", legend), charts.controls(self, self._metrics, default)
        return parts.card("Curves", h(".charts", drawn), tools=tools)

    def _workers(self, job: JobStatus) -> Node:
        rows = (
            h(
                "tr",
                h("td", str(worker.rank)),
                h("td", h("a", worker.host, href=self.site.url("/pods", host=worker.host))),
                h("td", parts.pill(worker.state)),
                h("td.number.quiet", str(worker.pid or "")),
                key=worker.host,
            )
            for worker in job.workers[:_WORKERS]
        )
        return parts.card(
            "Workers",
            parts.table(("Rank", "Host", "State", ">Process"), rows, ".short")
            if job.workers
            else h("p.aside", "It holds no host now."),
            bool(job.workers[_WORKERS:])
            and h("p.aside", f"and {len(job.workers) - _WORKERS:,} more"),
            tools=bool(job.generation) and h("small.quiet", f"generation {job.generation}"),
        )

    def _orders(self, job: JobStatus) -> Child:
        this = {job.job_id: f"{job.job_id}  {job.name}"}
        is_live = job.state not in ENDED
        return (
            is_live and parts.button("Scale", lambda: self._ask_size(job)),
            self._owns(job) and parts.button("Rerun", lambda: self._ask_rerun(job)),
            is_live and self.steering("resume" if job.state == "paused" else "pause", this),
            is_live and self.steering("cancel", this),
        )

    def _ask_size(self, job: JobStatus) -> None:
        async def scale(fields: dict[str, str]) -> str:
            if not (fields["workers"].isdecimal() and len(fields["workers"]) < 10):
                raise InvalidInput(f"{fields['workers']!r} is not a number of workers")
            await self.site.patient.scale(job.job_id, workers := int(fields["workers"]))
            return f"{job.name} is to run on {counted(workers, 'worker')}"

        size = len(job.workers) or 1
        field = h("input", name="workers", type="number", min=1, required=True, defaultValue=size)
        body = h("p", "An elastic job goes on from the same step."), h("label", "Workers", field)
        self.ask(Question(f"Scale {job.name}", body, "Scale the job", scale))

    def _ask_rerun(self, job: JobStatus) -> None:
        async def rerun(fields: dict[str, str]) -> str:
            try:
                changes = shlex.split(fields["changes"])
            except ValueError as error:
                raise InvalidInput(f"the changes cannot be read: {error}") from None
            made = await self.site.patient.rerun(job.job_id, changes, resume="resume" in fields)
            self.leave(f"/jobs/{quote(made)}")
            return f"Submitted {made}"

        changes = h(
            "input.mono", name="changes", placeholder="params.learning_rate=3e-4 steps=2000"
        )
        resume = h("input", name="resume", type="checkbox")
        body = (
            h("p", "A new job, with the same code and spec."),
            h("label", "Changes, as for --set", changes),
            bool(job.checkpoint) and h("label.ticked", resume, "Go on from its last checkpoint"),
        )
        self.ask(Question(f"Rerun {job.name}", body, "Submit", rerun))


def _summary(job: JobStatus) -> Node:
    first, _, rest = job.reason.partition("\n")
    share = productive_share(job.goodput)
    shown = sorted(job.metrics, key=lambda name: name != "loss")[:2]
    numbers = {
        "Starts in": start_time(job) if job.state == "pending" else "",
        "Step": f"{job.step:,} of {job.steps:,}" if job.steps else f"{job.step or '':}",
        "Time left": parts.duration(job.finish_eta_s) if job.state == "running" else "",
        "Run time": run_time(job),
        "Workers": str(len(job.workers) or ""),
        "Goodput": "" if share is None else f"{share:.0%}",
        "Submitted": parts.ago(job.submitted_at) if job.started_at is None else "",
        "Queue": job.queue if job.started_at is None else "",
    }
    # A space keeps a metric apart from a figure of the same name.
    numbers |= {f"{name} ": parts.metric(job.metrics, name) for name in shown}
    return h(
        "section.card.summary",
        first
        and h(f".why.{job.state}", h("p", first), rest.strip() and h("pre", rest.strip("\n"))),
        (h(".why.pending", h("p", warning), key=warning) for warning in job.warnings),
        parts.figures(numbers),
        bool(job.steps and job.started_at) and parts.bar(job.step / (job.steps or 1), job.state),
    )


def _time_spent(job: JobStatus) -> Node:
    spent = {_TIME[field]: seconds for field, seconds in noticeable_parts(job.goodput).items()}
    if not (whole := sum(msgspec.structs.astuple(job.goodput))):
        return parts.card("Where its time went", h("p.aside", "It has not held a device yet."))
    shares = (
        h("i", style=f"flex: {100 * s / whole:.2f}; background: {c}") for (_, c), s in spent.items()
    )
    rows = (
        h(
            "tr",
            h("td", parts.swatch(colour), name),
            h("td.number", parts.duration(seconds)),
            h("td.number.quiet", f"{seconds / whole:.0%}"),
        )
        for (name, colour), seconds in spent.items()
    )
    return parts.card(
        "Where its time went",
        h(".padded", h(".bar.thick", shares), h("table.bare", h("tbody", rows))),
    )


def _details(job: JobStatus) -> Node:
    return parts.facts(
        {
            "User": job.user,
            "Queue": job.queue,
            "Priority": job.priority,
            "Submitted": parts.clock(job.submitted_at),
            "Started": parts.clock(job.started_at),
            "Ended": parts.clock(job.ended_at),
            "Devices": f"{job.devices:g}" if job.devices else "",
            "Params": parts.pairs(job.params),
            "Labels": parts.pairs(job.labels),
            "Checkpoint": job.checkpoint and h("code", job.checkpoint),
            "Best checkpoint": job.best_checkpoint and h("code", job.best_checkpoint),
        }
    )
