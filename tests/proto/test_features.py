import pytest

from podyard_proto import features
from podyard_proto.job import JobSpec
from podyard_proto.parsing import parse


@pytest.mark.parametrize(
    ("fields", "used"),
    [
        ({"elastic": {}, "requirements": ["flax"], "checkpoint": {"dir": "gs://b"}}, set()),
        ({"max_output_gb": 50, "project": False, "secrets": []}, set()),
        ({"project": True, "epochs": 2}, {"project", "epochs"}),
        ({"secrets": ["KEY"], "max_output_gb": 0}, {"secrets", "max_output_gb"}),
        ({"checkpoint": {"init_from": "s3://b/run"}}, {"s3://"}),
        (
            {"checkpoint": {"keep_best": {"metric": "loss"}}},
            {"checkpoint.keep_best", "checkpoint.keep_best.metric"},
        ),
    ],
)
def test_a_job_needs_only_the_later_fields_that_it_sets(fields, used):
    assert features.used_by(parse(JobSpec, {"program": "a:b"} | fields)) == used
    assert used <= set(features.known())
