from types import SimpleNamespace

from podyard_membership.jobs import saved_state
from podyard_proto.hosts import Checkpoint, JobReport, Part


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


def test_a_paused_job_lets_go_of_a_snapshot_that_has_lost_a_part():
    def is_needed(*parts):
        job = SimpleNamespace(
            **dict.fromkeys(["is_program", "withdrawn", "allocation"], True),
            **dict.fromkeys(["is_over", "pruner", "last", "generation", "settled"]),
            unreadable=[],
            workers={},
            shares={},
            keepers={"a": None},
            hosts={"a"},
            checkpoints=[Checkpoint(5, 1, "five")],
        )
        context = SimpleNamespace(
            report=lambda *_: JobReport("j", parts=tuple(Part(*part, 2) for part in parts)),
            is_lost_or_faulty=lambda _: False,
            is_not_yet_heard=lambda _: False,
            state=SimpleNamespace(hosts={"a": SimpleNamespace(state="ready")}),
        )
        return saved_state._is_keeper_needed(context, job, "a", members_suffice=False)

    assert is_needed((9, 1, 0), (9, 1, 1))
    assert not is_needed((5, 1, 0), (5, 1, 1), (9, 1, 0))
