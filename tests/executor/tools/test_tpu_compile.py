"""Adding up a step's memory. The tests that need the real compiler are in libtpu/."""

from types import SimpleNamespace

import jax
import pytest

from podyard_executor.common.tool_messages import CompileFor, ProgramReport
from podyard_executor.tools import tpu_compile
from podyard_proto.job import JobSpec
from support.paths import PROGRAMS


def program(output, alias=0, temp=0):
    sizes = {"argument": 0, "output": output, "alias": alias, "temp": temp, "generated_code": 0}
    stats = SimpleNamespace(**{f"{name}_size_in_bytes": size for name, size in sizes.items()})
    return SimpleNamespace(memory_analysis=lambda: stats)


@pytest.mark.parametrize(
    ("partitions", "devices", "waiting"), [(4, 4, 0), (4, 2, 1), (8, 1, 3), (3, 1, 1), (8, 3, 2)]
)
def test_sums_that_wait_in_the_tree_count_towards_the_peak(partitions, devices, waiting):
    compiled = {"gradient": program(10, temp=5), "add": program(10, 10), "update": program(30, 30)}
    assert tpu_compile.train_memory(compiled, partitions, devices) == {
        "state": 30,
        "gradient": 30 + 10 * waiting + 15,
        "update": 40,
    }


@pytest.mark.parametrize(
    ("module", "phases"),
    [("toy", {"gradient", "reduction", "update"}), ("fsdp", {"step"}), ("staged", {"pipeline"})],
)
def test_every_form_is_measured_with_cpus_for_chips(monkeypatch, module, phases):
    monkeypatch.syspath_prepend(PROGRAMS)
    monkeypatch.setattr(tpu_compile, "tpu_devices", lambda *_: jax.devices()[:2])
    spec = JobSpec(program=f"{module}:program", steps=1)
    report = tpu_compile.answer(CompileFor(spec, "v5e-4", 1))
    assert isinstance(report, ProgramReport), report
    used = report.compiled.bytes_per_chip
    assert set(used) == {"state", *phases}
    assert 0 < used["state"] < report.compiled.peak_bytes_per_chip
