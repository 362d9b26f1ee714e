"""Why a job waits: which resource, how much is short, and who is ahead."""

from bisect import bisect_left

from podyard_scheduler.planning.backfill import Hold
from podyard_scheduler.planning.context import listed, workers
from podyard_scheduler.state.index import Board
from podyard_scheduler.state.live_job import Entry


def why_waiting(board: Board, holds: list[Hold], entry: Entry, line: Board | None = None) -> str:
    """`line` is the board with all the waiting jobs, if this one is a copy with only the first."""
    job = entry.job
    if job.stop or job.runs:
        return job.reason or "starting"
    if job.awaited:
        return f"waits for {listed(job.awaited)} to complete"
    if job.claim:
        parts = [f"waits for {listed(job.claim)} to be cleared for it"]
    elif job.is_short:
        parts = [f"has {len(job.shares)} of the {workers(job.min_workers)} it needs"]
        parts.append(_shortage(board, entry))
    else:
        parts = [_shortage(board, entry), job.advice, _ahead(line or board, holds, entry)]
    if job.reason:
        parts.append(job.reason)
    return "; ".join(filter(None, parts)) or "starting"


def can_start(board: Board, entry: Entry) -> bool:
    """Whether waiting can help, with the hosts and the settings as they are."""
    ask = board.ask(entry.shape)
    limit = entry.charged.limit if entry.charged else board.room.cap
    return bool(ask.kinds) and ask.devices <= min(limit, board.room.cap)


def count_ahead(board: Board, entry: Entry) -> int:
    """The jobs of its queue that come before it by the strategy, and want the same hardware."""
    spare, kind = entry.charged is None, entry.shape.need.kind
    return sum(
        len(places) if is_spare < spare else bisect_left(places, entry.place)
        for (is_spare, other), places in board.places.get(entry.queue.name, {}).items()
        if is_spare <= spare and (other == kind or None in (other, kind))
    )


def _shortage(board: Board, entry: Entry) -> str:
    room, queue, ask = board.room, entry.queue, board.ask(entry.shape)
    if entry.footprint:
        with board.fleet.without(entry.footprint):
            shortfall = board.fleet.shortfall(entry.shape.need, ask.workers)
    else:
        need = entry.shape.need
        shortfall = board.memo(entry.shape, lambda: board.fleet.shortfall(need, ask.workers))
    more = ask.devices - entry.counted
    needs = f"needs {ask.devices:g} device{'' if ask.devices == 1 else 's'}"
    if shortfall and not ask.kinds:
        return shortfall.text
    if entry.charged and ask.devices > queue.limit:
        return f"can never start: it {needs}, and queue {queue.name} may hold {queue.limit:g}"
    if ask.devices > room.cap:
        return f"can never start: it {needs}, and the pool is capped at {room.cap:g}"
    if (short := more - room.under_limit(entry.charged)) > 0:
        held = f"queue {queue.name} holds {room.used[queue.name]:g} of the {queue.limit:g} it may"
        return f"quota: {needs}; {held}, {short:g} short"
    if (short := more - (room.cap - room.held)) > 0:
        return f"{needs}; the pool holds {room.held:g} of its cap of {room.cap:g}, {short:g} short"
    return shortfall.text if shortfall else f"{needs}; {board.fleet.free():g} free"


def _ahead(board: Board, holds: list[Hold], entry: Entry) -> str:
    if not can_start(board, entry):
        return ""
    kinds = board.ask(entry.shape).kinds
    hold = next((h for h in holds if h.binds(entry) and not h.kinds.isdisjoint(kinds)), None)
    if hold and hold.entry is entry:
        return "it is next"
    count = count_ahead(board, entry)
    text = f"{count} job{'' if count == 1 else 's'} ahead in queue {entry.queue.name}"
    if hold is None:
        return text if count else "it is next"
    head = hold.entry
    where = "" if head.queue is entry.queue else f" of queue {head.queue.name}"
    kept = f"room is kept for {head.job.job_id}{where}, which needs {hold.ask.devices:g}"
    return f"{text}; {kept}" if count else kept
