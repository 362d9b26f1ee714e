import pytest

from podyard_executor.worker.forms.pipeline.schedule import Schedule


@pytest.mark.parametrize(("groups", "partitions"), [(1, 1), (2, 4), (4, 1), (4, 8), (7, 3)])
def test_the_schedule_keeps_its_dependencies_in_the_fewest_cycles(groups, partitions):
    schedule = Schedule(groups, partitions)
    cycles = {task: number for number, cycle in enumerate(schedule.cycles) for task in cycle}
    assert sorted(map(schedule.number, cycles)) == list(range(2 * groups * partitions))
    assert len(schedule.cycles) == 2 * (partitions + groups - 1)
    for task, number in cycles.items():
        if before := schedule.before(task):
            assert cycles[before] < number and schedule.after(before) == task
