from podyard_proto import limits
from podyard_proto.debug_verbs import Stack
from podyard_scheduler.reports.stacks import grouped
from podyard_shared import bus
from podyard_shared.wording import ranks_in_words


def main(*frames):
    return Stack("worker", "main", frames, is_main=True)


def test_the_rank_that_differs_stands_apart():
    by_rank = {r: [Stack("worker", f"loader_{r}", ("read",)), main("reduce")] for r in range(64)}
    by_rank[5] = [main("load")]
    groups = grouped(by_rank, []).groups
    assert [(ranks_in_words(group.ranks), group.frames) for group in groups] == [
        ("ranks 0-4, 6-63", ("reduce",)),
        ("rank 5", ("load",)),
        ("ranks 0-4, 6-63", ("read",)),
    ]


def test_what_does_not_fit_in_a_message_is_counted():
    found = grouped({r: [main(*[f"{r} " * 50] * 100)] for r in range(200)}, ["silent"] * 150)
    assert len(bus.encode(found)) < limits.MESSAGE_BYTES
    assert found.problems[-2:] == (
        "50 more ranks gave no stacks",
        f"{200 - len(found.groups)} more stacks did not fit in the answer",
    )
