"""What the TPU compiler counts for a step, against the same step written plainly."""

import jax
import pytest

from podyard_executor.tools import tpu_compile
from podyard_shared.topology.accelerators import parse_slice
from support import compiler_counts

pytestmark = pytest.mark.tpu

MODEL = {"width": 2048, "layers": 2}


@pytest.fixture(autouse=True)
def _on_the_cpu():
    jax.config.update("jax_platforms", "cpu")


@pytest.mark.parametrize("slices", [1, 2])
def test_train_needs_little_more_memory_and_network_than_a_pmean(slices):
    devices = tpu_compile.tpu_devices(*parse_slice("v6e-16"), slices)
    ratios = compiler_counts.train_ratios(devices, slices=slices, **MODEL)
    assert ratios.memory <= 1.15
    assert slices == 1 or 1 <= ratios.bytes_between_slices <= 1.6


def test_a_step_costs_little_more_than_its_bare_function():
    ratios = compiler_counts.step_ratios(tpu_compile.tpu_devices(*parse_slice("v5e-16")), **MODEL)
    assert ratios.memory <= 1.05 and ratios.bytes_accessed <= 1.05
