"""Grouping the stacks of a job's ranks, so that the one that differs stands out."""

from collections.abc import Mapping, Sequence

from msgspec.structs import asdict, replace

from podyard_proto import limits
from podyard_proto.debug_verbs import Stack, StackGroup, StackGroups
from podyard_shared import bus
from podyard_shared.wording import counted

_MOST_PROBLEMS = 100


def grouped(by_rank: Mapping[int, Sequence[Stack]], problems: Sequence[str]) -> StackGroups:
    """Threads are alike if they have the same frames, whatever their names."""
    alike: dict[Stack, tuple[Stack, dict[int, None]]] = {}
    for rank, stacks in sorted(by_rank.items()):
        for stack in stacks:
            alike.setdefault(replace(stack, thread=""), (stack, {}))[1][rank] = None
    groups = [StackGroup(**asdict(stack), ranks=tuple(ranks)) for stack, ranks in alike.values()]
    groups.sort(
        key=lambda g: (g.is_background, g.process != "worker", not g.is_main, -len(g.ranks))
    )
    fitting, room = [], limits.CHUNK_BYTES
    for group in groups:
        if (room := room - len(bus.encode(group))) < 0:
            break
        fitting.append(group)
    lines = list(problems[:_MOST_PROBLEMS])
    if more := len(problems) - len(lines):
        lines.append(f"{counted(more, 'more rank')} gave no stacks")
    if more := len(groups) - len(fitting):
        lines.append(f"{counted(more, 'more stack')} did not fit in the answer")
    return StackGroups(tuple(fitting), tuple(lines))
