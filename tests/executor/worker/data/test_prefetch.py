import threading

import pytest

from podyard_executor.worker.data.prefetch import Prefetch, Priority, reader


def test_the_next_step_is_read_before_an_evaluation_and_that_before_read_ahead():
    gate, served = threading.Event(), []
    reader().submit(gate.wait, Priority.HIGH)
    usual = reader().submit(lambda: served.append("default"))
    Prefetch(lambda step: served.append(f"evaluation {step}"), range(1), Priority.NORMAL)
    Prefetch(lambda step: served.append(f"step {step}"), range(9))
    last = reader().submit(lambda: None, Priority.LOW)
    gate.set()
    last.future.result(30)
    assert usual.priority is Priority.NORMAL
    assert served == ["step 0", "default", "evaluation 0", "step 1", "step 2"]


def test_an_error_is_raised_at_its_own_step():
    steps = Prefetch(lambda step: 1 // (2 - step), range(4))
    assert [steps.take(), steps.take()] == [0, 1]
    with pytest.raises(ZeroDivisionError):
        steps.take()
