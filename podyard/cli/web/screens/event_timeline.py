"""A job's events, as a story to read and as marks on its curves."""

from collections import deque
from typing import Any

from podyard.cli.event_summaries import headline, is_trouble
from podyard.cli.web import parts
from podyard.cli.web.charts import StepMark
from podyard.cli.web.nodes import Node, h
from podyard.client import AsyncClient
from podyard_proto.storage_verbs import EventPage, Events
from podyard_shared.wording import counted

_EVENTS = 500
_MARKS = 100


class Story:
    """The newest of what happened to one job."""

    def __init__(self) -> None:
        self._cursor: dict[Any, int] = {}
        self._lines: deque[Node] = deque(maxlen=_EVENTS)
        self._is_read = self._has_start = False
        self._restarts: deque[StepMark] = deque(maxlen=_MARKS)
        self._checkpoints: deque[StepMark] = deque(maxlen=_MARKS)
        #: The size of the last generation, and whether it ended in a fault.
        self._workers, self._was_interrupted = 0, False

    @property
    def marks(self) -> list[StepMark]:
        return [*self._checkpoints, *self._restarts]

    async def read(self, client: AsyncClient, job_id: str) -> bool:
        page = await client.request("events", Events(job_id, self._cursor), EventPage)
        for group in page.groups:
            for event in group.events:
                self.add(group.time, event)
        self._cursor, self._is_read = page.cursor, self._is_read or not page.more
        return page.more

    def add(self, time: float, event: dict[str, Any]) -> None:
        match event:
            case {"type": "Submitted"}:
                self._has_start = True
            case {"type": "GenerationEnded"}:
                self._was_interrupted = is_trouble(event)
            case {"type": "CheckpointCommitted", "checkpoint": {"step": step}}:
                self._checkpoints.append(StepMark("checkpoint", step, f"checkpoint {step:,}"))
            case {"type": "GenerationStarted", "generation": generation}:
                size, step = len(generation["members"]), generation.get("source", {}).get("step", 0)
                if generation["number"] > 1:
                    is_resize = size != self._workers and not self._was_interrupted
                    kind = "resize" if is_resize else "restart"
                    self._restarts.append(
                        StepMark(kind, step, f"{kind}: {counted(size, 'worker')}")
                    )
                self._workers = size
        if text := headline(event):
            what, _, why = text.partition(" ")[2].partition(": ")
            is_good = event["type"] == "CheckpointCommitted" or event.get("state") == "completed"
            tone = "bad" if is_trouble(event) else "good" if is_good else ""
            told = h("", h("b", what[:1].upper() + what[1:]), why and h("p", why))
            self._lines.append(h(f"li.{tone}", h("time", parts.clock(time)), told, key=time))

    def view(self) -> Node:
        is_cut = self._is_read and (not self._has_start or len(self._lines) == _EVENTS)
        return parts.card(
            "What happened",
            is_cut and h("p.aside", "Earlier events are no longer shown."),
            h("ol.story", self._lines),
            not self._is_read and h("p.aside", "Reading the cluster's logs…"),
        )
