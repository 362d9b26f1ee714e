"""Intervals learn from their misses."""

import math
import random

import pytest

from podyard_scheduler.forecast.calibration import Calibration


@pytest.mark.parametrize("sigma", [0.2, 2])
def test_four_waits_in_five_come_to_lie_inside(sigma):
    dice, calibration, starts, inside = random.Random(0), Calibration(), {}, 0
    for number in range(2000):
        now, wait = 1000.0 * number, 100 * dice.lognormvariate(0, sigma)
        calibration.learn(now, starts.get)
        low, high = calibration.interval(100, spread=1)
        calibration.watch(str(number), now, low, high)
        starts[str(number)] = now + wait
        inside += low <= wait <= high
    assert inside / 2000 == pytest.approx(0.8, abs=0.04)


def test_a_job_that_still_waits_is_a_miss_and_a_cancelled_one_is_nothing():
    calibration = Calibration()
    before = low, high = calibration.interval(100, spread=1)
    calibration.watch("cancelled", 0, low, high)
    calibration.learn(1000, lambda _: None)
    assert calibration.interval(100, spread=1) == before
    calibration.watch("waiting", 1000, low, high)
    calibration.learn(2000, lambda _: math.inf)
    assert calibration.interval(100, spread=1)[1] > high
