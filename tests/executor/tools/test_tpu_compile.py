"""Adding up a step's memory. The tests that need the real compiler are in libtpu/."""

import jax
import pytest

from podyard_executor.common.tool_messages import CompileFor, ProgramReport
from podyard_executor.tools import tpu_compile
from podyard_proto.job import JobSpec
from support.paths import PROGRAMS


@pytest.mark.parametrize(
    ("partitions", "devices", "sums"), [(4, 4, 1), (4, 2, 2), (8, 1, 4), (3, 1, 2), (8, 3, 3)]
)
def test_sums_that_wait_in_the_tree_count_towards_the_peak(partitions, devices, sums):
    assert tpu_compile.sums_held(partitions, devices, exact=True) == sums
    assert tpu_compile.sums_held(partitions, devices, exact=False) == min(sums, 2)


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
