from types import SimpleNamespace

from podyard_membership import saved_state
from podyard_proto.hosts import JobReport, Part


def test_the_newest_step_of_which_every_part_is_held_counts():
    def newest(**held):
        job = SimpleNamespace(
            is_program=True,
            unreadable=[],
            last=None,
            workers={},
            shares=held,
            keepers={},
            hosts=set(held),
        )
        reports = {h: JobReport("j", parts=tuple(Part(*p, 2) for p in held[h])) for h in held}
        found = saved_state.newest_snapshot(SimpleNamespace(report=lambda _, h: reports[h]), job)
        return found.step, found.parts

    assert newest(a=[(5, 1, 0), (9, 1, 0)], b=[(5, 1, 1), (9, 1, 1)]) == (9, [["a"], ["b"]])
    assert newest(a=[(5, 1, 0), (5, 1, 1), (9, 1, 0)]) == (5, [["a"], ["a"]])
    assert newest(a=[(9, 1, 0)], b=[(9, 2, 1)]) == (-1, []), "generations must not mix"
