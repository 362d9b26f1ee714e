"""How a prediction is weighed against the waits that jobs are having."""

from podyard_scheduler.forecast.blending import Blend, Evidence

WILD = Evidence(predicted=1e6, spread=2, jobs_ahead=50, present=600, typical=400)


def test_a_wild_guess_in_a_long_line_is_held_near_the_observed_waits():
    assert 400 < Blend().seconds(WILD) <= 1000


def test_the_prediction_stands_if_it_is_certain_or_no_job_has_waited():
    assert Blend().seconds(WILD._replace(spread=0)) == 1e6
    assert Blend().seconds(WILD._replace(typical=0)) == 1e6


def test_the_next_job_is_told_nearly_what_a_steady_history_predicts():
    assert Blend().seconds(WILD._replace(spread=0.3, jobs_ahead=0, present=0)) > 0.8e6
