"""What a running job's ranks are doing. Asking disturbs them a little, so it is never repeated."""

import time

from podyard.cli.web import parts
from podyard.cli.web.nodes import Node, h
from podyard.cli.web.screen import Screen
from podyard_proto.debug_verbs import StackGroup, StackGroups
from podyard_proto.job_verbs import JobStatus
from podyard_shared.wording import ranks_in_words


class StacksTab:
    """One look at a job's stacks, taken when the tab is opened and when the user asks again."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._found: StackGroups | None = None
        self._found_at = 0.0

    async def read(self, job: JobStatus) -> None:
        if self._found is None and job.state == "running":
            self._found = await self._screen.site.patient.stacks(job.job_id)
            self._found_at = time.time()

    def view(self, job: JobStatus) -> Node:
        if not (found := self._found):
            why = f"Only a running job has stacks, and this one is {job.state}."
            return parts.card("Stacks", h("p.aside", "Asking…" if job.state == "running" else why))
        shows_all = self._screen.query.get("threads") == "all"
        tools = (
            h("small.quiet", f"as of {parts.clock(self._found_at, '%H:%M:%S')}"),
            self._screen.choices("threads", {"": "The job's threads", "all": "All"}),
            parts.button("Ask again", self._forget),
        )
        return parts.card(
            "Stacks",
            (_stack(group) for group in found.groups if shows_all or not group.is_background),
            (h("p.aside", problem) for problem in found.problems),
            tools=tools,
        )

    def _forget(self) -> None:
        self._found = None
        self._screen.refresh()


def _stack(group: StackGroup) -> Node:
    thread = "main thread" if group.is_main else f"thread {group.thread}".strip()
    title = h("b", ranks_in_words(group.ranks)), h("span.quiet", f" {group.process}, {thread}")
    return h(".thread", h("p", title), h("pre.names", "\n".join(group.frames)))
