"""The start estimate of a cluster that has no history."""

import pytest

from podyard_scheduler.forecast.rule_of_thumb import QueueState, adjust_eta


@pytest.mark.parametrize(
    ("base", "queue", "expected"),
    [
        (100, QueueState(3, 8, 10), 100),
        (100, QueueState(3, 8, 10, eta_s=250), 250),
        (100, QueueState(3, 8, 10, eta_s=50), 100),
        (100, QueueState(3, 2, 10), 100),
        (1000, QueueState(0, 1, 10), 1200),
        (100, QueueState(3, 0, 10), 1400),
        (100, QueueState(3, 0, 10, avg_wait_s=20), 224),
        (100, QueueState(0, 0, 0), 140),
    ],
)
def test_the_rule_of_thumb(base, queue, expected):
    assert adjust_eta(base, queue) == expected
