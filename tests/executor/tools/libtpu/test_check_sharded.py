"""`podyard check --compile` on a `Step` and a `Pipeline`."""

import json

import pytest

from support import podyard
from support.paths import PROGRAMS

pytestmark = pytest.mark.tpu


@pytest.fixture
def check(tmp_path):
    def check(program, *words):
        job = {"program": program, "steps": 1, "workdir": str(PROGRAMS)}
        (tmp_path / "job.json").write_text(json.dumps(job))
        return podyard("check", tmp_path / "job.json", "--compile", *words)

    return check


@pytest.mark.parametrize(
    ("program", "part", "target"),
    [("fsdp", "step", ("v5e-4", "--slices", "2")), ("staged", "pipeline", ("v5e-8",))],
)
def test_memory_is_reported(check, program, part, target):
    done = check(f"{program}:program", "--json", "--for", *target)
    assert done.returncode == 0, done.stderr
    used = json.loads(done.stdout)["compiled"]["bytes_per_chip"]
    assert 0 < used["state"] < used[part]


def test_a_slice_that_the_batch_does_not_divide_is_caught(check):
    done = check("fsdp:program", "--for", "v5e-16")
    assert done.returncode == 2
    assert "batch_size (24) cannot be split 16 ways" in done.stderr


def test_a_pipeline_over_two_slices_is_refused(check):
    done = check("staged:program", "--for", "v5e-4", "--slices", "2")
    assert done.returncode == 2 and "a Pipeline needs a single slice" in done.stderr
