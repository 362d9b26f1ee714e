"""TPUs that are described and not opened: libtpu compiles for them with no chip at hand."""

import os
from math import prod

import jax
from jax.experimental import topologies

from podyard_executor.common import tpu_wiring
from podyard_executor.worker.devices.gang import SingleProcessGang
from podyard_shared.topology.accelerators import CHIP_BOUNDS, HOST_BLOCK, Sides, Tpu, parse_slice

#: The compiler's name for each kind of TPU that it names otherwise than we do.
_COMPILER_NAMES = {"v5p": "v5", "v7x": "tpu7x"}
#: The kinds whose chips have two cores that act as one device.
_MEGACORE = ("v4", "v5p")


def tpu_devices(tpu: Tpu, shape: Sides, slices: int = 1) -> list[jax.Device]:
    """libtpu's description of the devices of such slices, in the order of `Gang.devices`."""
    # Otherwise libtpu would ask the metadata service, take the host's lock, and leave logs.
    os.environ["TPU_SKIP_MDS_QUERY"] = os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", tpu.accelerator_type(shape))
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    described = topologies.get_topology_desc(
        f"{_COMPILER_NAMES.get(tpu.kind, tpu.kind)}:{tpu.format(shape)}",
        platform="tpu",
        chip_config_name="megacore" if tpu.kind in _MEGACORE else "default",
        chips_per_host_bounds=CHIP_BOUNDS[prod(shape)] if prod(shape) < 4 else HOST_BLOCK,
        num_slices=slices,
        wrap=tpu.wrap(shape),
    )
    return sorted(described.devices, key=lambda device: (device.process_index, device.id))


class DescribedGang(SingleProcessGang):
    """Rank 0 of a job on slices that it does not have. Programs compile for it, and cannot run."""

    def __init__(self, name: str, slices: int) -> None:
        """`name` is one slice's, such as "v5e-4x4"."""
        tpu, shape = parse_slice(name)
        os.environ[tpu_wiring.VARIABLE] = tpu_wiring.describe(tpu.wrap(shape))
        super().__init__()
        self.devices = tpu_devices(tpu, shape, slices)
        self.local = [d for d in self.devices if d.process_index == self.devices[0].process_index]
