"""The variables that tell libtpu which chips are its own, and whom to join.

The host's own describe the whole pod. So for any other slice every one is set or removed, in both
of libtpu's spellings.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from podyard_executor.common import tpu_wiring
from podyard_executor.hardware.base import Variables
from podyard_proto.hosts import Generation
from podyard_proto.inventory import Geometry
from podyard_shared.addresses import host_and_port
from podyard_shared.topology.accelerators import HOST_BLOCK

#: A process's port is this plus its first chip, so all members know it and no two on a host clash.
_PROCESS_PORT = 8471
_MEGASCALE_PORT = 8081
#: With the TPU named, JAX fails without it rather than fall back to the CPU.
_PLATFORMS = "tpu,cpu"
#: Variables that the host may have set, and that would mislead a worker.
_REMOVED = (
    "JAX_LOCAL_DEVICE_IDS",
    "TPU_VISIBLE_DEVICE_PATHS",
    "MEGASCALE_COORDINATOR_ADDRESS",
    "MEGASCALE_NUM_SLICES",
    "MEGASCALE_SLICE_ID",
    "MEGASCALE_PORT",
    "MEGASCALE_TOPOLOGY",
)


class _Endpoint(NamedTuple):
    """Where the libtpu of one process of a slice listens."""

    host: str
    port: int


def for_worker(generation: Generation, rank: int, host_chips: int, metrics_port: int) -> Variables:
    """The variables of one worker of a job, on a host that has `host_chips` chips in all."""
    geometry, share = generation.geometry, generation.members[rank].share
    same_slice = [member for member in generation.members if member.share.slice == share.slice]
    variables = _for_slice(
        geometry,
        [
            _Endpoint(member.peer.address, _PROCESS_PORT + min(member.share.chips))
            for member in same_slice
        ],
        [member.share for member in same_slice].index(share),
        share.chips,
    )
    variables["TPU_RUNTIME_METRICS_PORTS"] = str(metrics_port + min(share.chips))
    variables[tpu_wiring.VARIABLE] = tpu_wiring.describe(geometry.wrap)
    if len(share.chips) < host_chips:
        # Half of an 8-chip host would otherwise take the lock that covers all of it.
        variables["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"
    if geometry.slices > 1:
        slices = sorted({member.share.slice for member in generation.members})
        coordinator = host_and_port(generation.members[0].peer.address, _MEGASCALE_PORT)
        variables["MEGASCALE_COORDINATOR_ADDRESS"] = coordinator
        variables["MEGASCALE_NUM_SLICES"] = str(len(slices))
        variables["MEGASCALE_SLICE_ID"] = str(slices.index(share.slice))
        variables["MEGASCALE_PORT"] = str(_MEGASCALE_PORT)
    return variables


def for_worker_on_whole_pod(metrics_port: int, wiring: str) -> Variables:
    """The variables of a worker whose job is just its pod. libtpu asks the cloud for the rest."""
    return {
        **dict.fromkeys(_REMOVED),
        "JAX_PLATFORMS": _PLATFORMS,
        "TPU_RUNTIME_METRICS_PORTS": str(metrics_port),
        tpu_wiring.VARIABLE: wiring,
    }


def for_probe(geometry: Geometry, hosts: Sequence[str], worker_id: int) -> Variables:
    """The variables of the probe. It takes hosts in the cloud's order, as none is measured yet."""
    chips = range(HOST_BLOCK[0] * HOST_BLOCK[1])
    return _for_slice(
        geometry, [_Endpoint(host, _PROCESS_PORT) for host in hosts], worker_id, chips
    )


def _for_slice(
    geometry: Geometry, members: Sequence[_Endpoint], index: int, chips: Iterable[int]
) -> Variables:
    """The variables of the process `members[index]`, which owns `chips` of its host."""
    spelt_twice = {
        ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"): _listed(chips),
        ("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS"): _listed(
            geometry.chip_bounds
        ),
        ("TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS"): _listed(geometry.host_bounds),
        ("CLOUD_TPU_TASK_ID", "TPU_WORKER_ID"): str(index),
    }
    return {
        **dict.fromkeys(_REMOVED),
        **{name: value for names, value in spelt_twice.items() for name in names},
        "JAX_PLATFORMS": _PLATFORMS,
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": geometry.accelerator_type,
        "TPU_TOPOLOGY": "x".join(map(str, geometry.shape)),
        "TPU_TOPOLOGY_WRAP": _listed(geometry.wrap).lower(),
        "TPU_TOPOLOGY_ALT": "false",
        "TPU_WORKER_HOSTNAMES": _listed(member.host for member in members),
        "TPU_PROCESS_ADDRESSES": _listed(host_and_port(*member) for member in members),
        "TPU_PROCESS_PORT": str(members[index].port),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": None,
    }


def _listed(values: Iterable[object]) -> str:
    return ",".join(map(str, values))
