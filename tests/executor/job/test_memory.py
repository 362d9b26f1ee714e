from podyard_executor.job.memory import Use, job_to_stop


def test_the_job_furthest_over_its_figure_is_stopped_and_not_the_largest():
    uses = [Use("large", 50, 60), Use("no figure", 20, 0), Use("over", 9, 1), Use("just", 11, 10)]
    assert job_to_stop(uses, offered_gb=100, available_share=0.5) is None
    assert job_to_stop(uses, offered_gb=80, available_share=0.5).job_id == "over"
    assert job_to_stop(uses, offered_gb=100, available_share=0.01).job_id == "over"
    assert job_to_stop(uses[:2], offered_gb=60, available_share=0.01) is None
