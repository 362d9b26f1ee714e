"""A job's log. It is read from its end, and only a window of it is ever in the page."""

from itertools import count

from podyard.cli.web import parts
from podyard.cli.web.nodes import Child, Node, On, h
from podyard.cli.web.screen import Screen
from podyard_proto.job_verbs import JobStatus
from podyard_proto.output import Line

#: How many lines are shown at first and added by "Earlier lines", and the most that are shown.
_STEP = 200
_WINDOW = 1000
_LINE_CHARS = 2000
#: The list is laid out from the bottom, so 0 is its end.
_SCROLLED = """e => { const atEnd = e.target.scrollTop > -30;
    if (atEnd != (e.target.atEnd ?? true)) emit(e.target.atEnd = atEnd) }"""


class Log:
    """The lines that pass the URL's filters. It follows the job while its end is in view."""

    def __init__(self, screen: Screen) -> None:
        self._screen, self._keys = screen, count()
        self._ranks: set[int] = set()
        self._restart()

    def _restart(self) -> None:
        self._filters = self._screen.number("rank"), self._screen.query.get("find", "")
        self._key = next(self._keys)
        #: What is shown, and what has been read from before that.
        self._shown: list[Node] = []
        self._earlier: list[Line] = []
        self._wanted = _STEP
        #: Where to read on: backwards, and forwards.
        self._before: int | None = None
        self._cursor: int | None = None
        self._is_at_end = self._has_end = True

    async def read(self, job_id: str) -> bool:
        if self._filters != (self._screen.number("rank"), self._screen.query.get("find", "")):
            self._restart()
        client, (rank, text) = self._screen.client, self._filters
        if self._wanted and self._before is not None:
            if not self._earlier:
                page = await client.tail(job_id, _STEP, before=self._before, rank=rank, text=text)
                self._earlier, self._before = list(page.lines), page.before
        elif self._is_at_end and self._has_end:
            page = await client.tail(job_id, _STEP, after=self._cursor or 0, rank=rank, text=text)
            if self._cursor is None or page.before is not None or len(page.lines) > _WINDOW:
                # More has come than the window can follow, so it starts again from the end.
                self._shown, self._wanted = [], _STEP
                self._earlier, self._before = list(page.lines), page.before
                if self._cursor and page.before is None:
                    self._before = self._cursor + 1
            else:
                self._shown += map(self._line, page.lines)
            self._cursor = page.cursor
            if len(self._shown) > 2 * _WINDOW:
                self._restart()
                return await self.read(job_id)
        self._show_earlier()
        return bool(self._wanted)

    def _show_earlier(self) -> None:
        if self._wanted:
            moved, self._earlier = self._earlier[-self._wanted :], self._earlier[: -self._wanted]
            self._shown[:0] = map(self._line, moved)
            self._wanted = self._wanted - len(moved) if self._before is not None else 0
            if len(self._shown) > _WINDOW:
                self._shown, self._has_end = self._shown[:_WINDOW], False

    def _line(self, line: Line) -> Node:
        if line.rank is not None:
            self._ranks.add(line.rank)
        # A progress bar redraws itself after a carriage return; show where it ended.
        text = line.text.rstrip("\r").rpartition("\r")[2]
        return h(
            f".line.{line.stream}",
            text[:_LINE_CHARS] + ("… (the download has all)" if text[_LINE_CHARS:] else ""),
            data_time=parts.clock(line.time, "%H:%M:%S"),
            data_source=line.host if line.rank is None else f"rank {line.rank}",
            key=next(self._keys),
        )

    def view(self, job: JobStatus) -> Node:
        screen, (rank, text) = self._screen, self._filters
        known = {*self._ranks, *(worker.rank for worker in job.workers), rank}
        ranks = {str(n): f"Rank {n}" for n in range(min(max(n or 0 for n in known) + 1, 4096))}
        search = parts.search_box(
            "Search the whole log", text, lambda text: screen.go(find=text, replace=True)
        )
        is_following = self._is_at_end and self._has_end
        tools = (
            is_following and job.ended_at is None and h("span.pulse", "Following"),
            not is_following and parts.button("Jump to the end", self._jump),
            parts.select(
                "Rank",
                {"": "All ranks"} | ranks,
                screen.query.get("rank", ""),
                lambda rank: screen.go(rank=rank),
            ),
            h("a.button", "Download", href=screen.site.url(f"/jobs/{job.job_id}/log"), download=""),
        )
        lines = h(
            ".log",
            h("", self._top(), self._shown),
            on={"scroll": On(self._scrolled, _SCROLLED)},
            key=self._key,
            tabindex=0,
            role="log",
            aria_live="off",
        )
        return h("section.card", h("header", search, h(".tools", tools)), lines, key="log")

    def _top(self) -> Child:
        if self._wanted:
            return h("p.aside", "Searching…" if self._filters[1] else "Reading…")
        if self._earlier or self._before is not None:
            return h("p.aside", parts.button("Earlier lines", self._go_back))
        if self._shown:
            return None
        if self._filters != (None, ""):
            return parts.empty("No line matches")
        return parts.empty("Nothing printed", "What the workers print appears here, and stays.")

    def _scrolled(self, is_at_end: bool) -> None:
        self._is_at_end = is_at_end
        self._screen.draw()

    def _go_back(self) -> None:
        self._wanted = _STEP
        self._show_earlier()
        self._screen.refresh()

    def _jump(self) -> None:
        self._restart()
        self._screen.refresh()
