"""What `podyard check --compile` decides without libtpu; the rest is in libtpu/."""

import sys
from types import SimpleNamespace

import pytest

from podyard.cli import compiling
from podyard_executor.tools import tpu_compile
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
        compiling.compiler(spec, target, slices)


def program(output, alias=0, temp=0):
    sizes = {"argument": 0, "output": output, "alias": alias, "temp": temp, "generated_code": 0}
    stats = SimpleNamespace(**{f"{name}_size_in_bytes": size for name, size in sizes.items()})
    return SimpleNamespace(memory_analysis=lambda: stats)


@pytest.mark.parametrize(
    ("partitions", "devices", "waiting"), [(4, 4, 0), (4, 2, 1), (8, 1, 3), (3, 1, 1), (8, 3, 2)]
)
def test_sums_that_wait_in_the_tree_count_towards_the_peak(partitions, devices, waiting):
    compiled = {"gradient": program(10, temp=5), "add": program(10, 10), "update": program(30, 30)}
    assert tpu_compile.memory(compiled, partitions, devices) == {
        "state": 30,
        "gradient": 30 + 10 * waiting + 15,
        "update": 40,
    }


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
        compiling.require_fit(compiled)
    compiling.require_fit(compiled | {"limit_bytes_per_chip": 20 * GIB})
