"""What `podyard check --compile` decides without libtpu."""

import sys

import pytest

from podyard.cli import compiling
from podyard_executor.common.tool_messages import CompileReport
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput

pytestmark = pytest.mark.usefixtures("no_real_cloud")

PROGRAM = JobSpec(program="train:program")
GIB = 2**30


@pytest.mark.parametrize(
    ("spec", "target", "slices", "message"),
    [
        (JobSpec(command=("true",)), "v5e-16", 1, "this job is a command"),
        (PROGRAM, None, 1, "say what to compile for"),
        (PROGRAM, "v5e-12", 1, "the nearest are v5e-8 and v5e-16"),
        (PROGRAM, "v5e-16", 0, "--slices must be from 1"),
        (PROGRAM, "v3-8", 2, "cannot have several slices"),
        (PROGRAM, "v5e-16", 1, r"pip install 'podyard\[tpu\]'"),
    ],
)
def test_refusals(monkeypatch, spec, target, slices, message):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    with pytest.raises(InvalidInput, match=message):
        compiling.question(spec, target, slices)


@pytest.mark.parametrize(
    ("update", "advice"), [(12, "more partitions"), (17, "a TPU with more memory")]
)
def test_programs_that_fit_alone_but_not_together_are_refused(update, advice):
    compiled = {
        "accelerator": "v5e",
        "topology": "4x4",
        "slices": 1,
        "devices": 16,
        "bytes_per_chip": {"state": 9 * GIB, "gradient": 20 * GIB, "update": update * GIB},
        "peak_bytes_per_chip": 20 * GIB,
        "limit_bytes_per_chip": 16 * GIB,
    }
    with pytest.raises(InvalidInput, match=rf"(?s){advice}.*20.00 GiB of 16.00 GiB \(125%\)"):
        compiling.require_fit(CompileReport(**compiled))
    compiling.require_fit(CompileReport(**compiled | {"limit_bytes_per_chip": 20 * GIB}))
