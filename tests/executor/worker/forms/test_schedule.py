import pytest

from podyard_executor.worker.forms.pipeline.schedule import Schedule


@pytest.mark.parametrize(("groups", "partitions"), [(1, 1), (2, 4), (4, 1), (4, 8), (7, 3)])
def test_the_schedule_keeps_its_dependencies_in_the_fewest_slots(groups, partitions):
    schedule = Schedule(groups, partitions)
    slots = {task: number for number, slot in enumerate(schedule.slots) for task in slot}
    assert sorted(map(schedule.number, slots)) == list(range(2 * groups * partitions))
    assert len(schedule.slots) == 2 * (partitions + groups - 1)
    for task, number in slots.items():
        if before := schedule.before(task):
            assert slots[before] < number and schedule.after(before) == task
