import random

from podyard_proto.output import Row
from podyard_scheduler.reports.curve_thinning import ThinHistory, thinned


def history_of(*batches, **options):
    history = ThinHistory(**options)
    for generation, values in batches:
        history.add([Row(step, 0, generation, {"loss": value}) for step, value in values.items()])
    return history


def test_spikes_and_both_ends_survive_in_bounded_memory():
    noise = random.Random(0)
    values = {step: noise.random() for step in range(1, 50_001)}
    odd = {7: 90.0, 12_345: -5.0, 30_001: None, 49_999: 70.0}
    items = list((values | odd).items())
    history = history_of(*((1, dict(items[at : at + 777])) for at in range(0, len(items), 777)))
    assert history.size < 50_000
    for most in (30, 1000):
        points = thinned(history.series["loss"].points(), most)
        assert len(points) <= most
        assert {*odd.items(), items[0], items[-1]} <= set(points) <= set(items)


def test_a_short_history_is_whole_and_a_range_has_only_its_steps():
    values = {step: float(step % 7) for step in range(1, 3001)}
    points = history_of((1, values), first=2000, last=2900).series["loss"].points()
    assert thinned(points, 1000) == [(step, values[step]) for step in range(2000, 2901)]


def test_steps_that_were_run_again_count_once():
    first, again, late = {1: 5.0, 3: 99.0, 4: None}, {3: 3.0, 4: 2.0}, {2: 4.0, 3: 99.0, 5: 99.0}
    points = history_of((1, first), (2, again), (1, late)).series["loss"].points()
    assert points == [(1, 5.0), (2, 4.0), (3, 3.0), (4, 2.0)]
