"""The curves of a sweep or of chosen jobs, overlaid, above the params that tell them apart."""

from typing import Any

from podyard.cli.web import charts, parts
from podyard.cli.web.nodes import Child, Node, h
from podyard.cli.web.screen import Feed, Screen
from podyard.comparing import written
from podyard_proto.search_verbs import Curve, Listed
from podyard_shared.wording import counted

_ROWS = 200
_METRIC_COLUMNS = 4
_POINTS = 600


class CompareScreen(Screen):
    place = "Compare"

    def feeds(self) -> list[Feed]:
        #: As `Client.compare` gives them, best first.
        self._rows: list[dict[str, Any]] | None = None
        self._sweeps: list[Listed] | None = None
        #: By job, each with what it was read for.
        self._curves: dict[str, tuple[object, Curve]] = {}
        self._colours: dict[str, str] = {}
        return [Feed(self._read, 2.0)]

    def _words(self, name: str) -> list[str]:
        return [word for word in self.query.get(name, "").split(",") if word]

    async def _read(self) -> bool:
        if not (jobs := self._words("jobs")):
            page = await self.client.search("s-", fold=True, descending=True, limit=30)
            self._sweeps = [row for row in page.rows if row.folded]
            return False
        is_new = self._rows is None
        self._rows = await self.client.compare(jobs, self.query.get("metric"))
        drawn = {row["job_id"]: row for row in self._drawn()}
        self._curves = {job: read for job, read in self._curves.items() if job in drawn}
        self._colours = {job: colour for job, colour in self._colours.items() if job in drawn}
        more = False
        for job_id, row in drawn.items():
            if job_id not in self._colours:
                free = (c for c in charts.COLOURS if c not in self._colours.values())
                self._colours[job_id] = next(free)
            wanted = row["ranked_by"], row["step"], row["state"], *map(self.number, ("from", "to"))
            if self._curves.get(job_id, (None,))[0] != wanted:
                curve = await charts.read_curve(self, job_id, row["ranked_by"], _POINTS)
                # A history lags behind its status, so a curve that falls short is read again.
                is_whole = curve.steps[-1:] == (row["step"],) and not curve.more
                self._curves[job_id] = wanted if is_whole else None, curve
                more |= curve.more
                if is_new:
                    self.draw()
        return more

    def _drawn(self) -> list[dict[str, Any]]:
        hidden = self._words("hide")
        return [row for row in self._rows or () if row["job_id"] not in hidden][
            : len(charts.COLOURS)
        ]

    def view(self) -> Child:
        if self._sweeps is not None:
            return h(".heading", h("h1", "Compare")), self._offer(self._sweeps)
        if not (rows := self._rows):
            return None
        by, drawn = rows[0]["ranked_by"], self._drawn()
        traces = [
            charts.Trace(
                parts.pairs(row["differs"])[:80] or f"{row['name']} {job}", colour, read[1]
            )
            for row in sorted(drawn, key=lambda row: row["job_id"])
            if (read := self._curves.get(job := row["job_id"])) and (colour := self._colours[job])
        ]
        known = [
            *(n for row in rows for n in row["metrics"]),
            *(n for t in traces for n in t.curve.metrics),
        ]
        curves = (
            h(".charts.tall", h("figure", charts.chart(self, by, traces)))
            if any(trace.curve.steps for trace in traces)
            else parts.empty("No curve yet", f"No job that is ticked below has reported {by}.")
        )
        note = f"Best {by} first"
        if len(rows) > len(charts.COLOURS):
            note += f"; the first {len(charts.COLOURS)} that are ticked are drawn"
        names = ", ".join(dict.fromkeys(row["name"] for row in rows))
        return (
            h(
                ".heading",
                h("h1", "Compare"),
                h("span.count", counted(len(rows), "job")),
                h("span.quiet.cut", names),
            ),
            h(
                "section.card",
                h(
                    "header",
                    h("h2.cut", by),
                    h(".tools", charts.controls(self, known, "Default metric")),
                ),
                curves,
            ),
            parts.card(
                "What differs",
                self._table(rows, by),
                bool(rows[_ROWS:])
                and h("p.aside", f"`podyard compare` lists {len(rows) - _ROWS:,} more."),
                tools=h("small.quiet", note),
            ),
        )

    def _table(self, rows: list[dict[str, Any]], by: str) -> Node:
        params = list(dict.fromkeys(name for row in rows for name in row["differs"]))[:20]
        metrics = list(dict.fromkeys([by, *(n for row in rows for n in row["metrics"])]))[
            :_METRIC_COLUMNS
        ]
        hidden = self._words("hide")

        def line(row: dict[str, Any]) -> Node:
            job, differs = row["job_id"], row["differs"]

            def toggle(is_drawn: bool) -> None:
                others = [other for other in self._words("hide") if other != job]
                self.go(hide=",".join(others if is_drawn else [*others, job]), replace=True)

            name = h("a.name", row["name"], href=self.site.url(f"/jobs/{job}"))
            colour = self._colours.get(job, "var(--line)")
            return h(
                "tr.item",
                h("td.tick", parts.checkbox(f"Draw {job}", job not in hidden, toggle)),
                h("td.unbroken", parts.swatch(colour), name, h("span.quiet.mono", f"  {job}")),
                (h("td.mono", written(differs[p])[:80] if p in differs else "") for p in params),
                h("td", parts.pill(row["state"])),
                h("td.number", f"{row['step']:,}"),
                (
                    h("td.number" + ".strong" * (m == by), parts.metric(row["metrics"], m))
                    for m in metrics
                ),
                key=job,
            )

        headers: list[Node | str] = [
            h("th.tick"),
            "Job",
            *(h("th", p) for p in params),
            "State",
            ">Step",
        ]
        return parts.table(
            [*headers, *(h("th.number", m) for m in metrics)], map(line, rows[:_ROWS])
        )

    def _offer(self, sweeps: list[Listed]) -> Node:
        jobs = h("a", "Choose jobs from the list", href=self.site.url("/"))
        if not sweeps:
            sweep = h("code", "podyard submit job.toml --sweep params.learning_rate=1e-3,3e-4")
            return h(
                "section.card",
                parts.empty("Nothing to compare yet", (jobs, ", or start a sweep:"), sweep),
            )
        rows = (
            h(
                "tr.item",
                h("td", h("a.name", job.name, href=self.site.url("/compare", jobs=job.sweep))),
                h("td.mono.quiet", job.sweep),
                h("td.mono", " ".join(name.removeprefix("params.") for name in job.swept)),
                h("td", ", ".join(f"{n:,} {state}" for state, n in row.folded.states.items())),
                h("td.number.quiet", parts.ago(job.submitted_at)),
                key=job.sweep,
            )
            for row in sweeps
            if row.folded and (job := row.job)
        )
        headers = "Name", "Sweep", "Varies", "Jobs", ">Submitted"
        return parts.card("Recent sweeps", parts.table(headers, rows), tools=jobs)
