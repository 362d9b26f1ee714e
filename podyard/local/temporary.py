"""The temporary cluster for one job: as many hosts as it asks for, of what this machine has."""

from math import prod

from msgspec.structs import replace

from podyard.local.folder import ClusterShape
from podyard_proto.job import JobSpec, Resources
from podyard_proto.parsing import InvalidInput
from podyard_shared.fleet.need import Need
from podyard_shared.topology.accelerators import TPUS, canonical_kind, parse_shape

#: The chips of a host, in a pod of several.
HOST_CHIPS = 4


def cluster_for(spec: JobSpec) -> tuple[ClusterShape, JobSpec]:
    """The cluster, and the job without the needs that only choose among a real cluster's hosts."""
    if refusal := Need.of(spec).refusal():
        raise InvalidInput(refusal)
    if spec.after:
        raise InvalidInput("`after` names other jobs, and no cluster is running")
    asked, elastic = spec.resources, spec.elastic
    workers = asked.workers or 1
    if elastic:
        workers = min(max(elastic.initial_workers, elastic.min_workers), elastic.max_workers)
    kept = Resources(workers=asked.workers, devices_per_worker=asked.devices_per_worker)
    if asked.topology:
        kind, pod = _pod_for(asked.topology, asked.accelerator, workers)
        shape, kept = (
            ClusterShape(pod=pod),
            replace(kept, accelerator=kind, topology=asked.topology),
        )
    elif workers == 1 and not asked.devices_per_worker:
        shape = ClusterShape(hosts=1, devices_per_host=None)
    else:
        shape = ClusterShape(hosts=workers, devices_per_host=asked.devices_per_worker or 1)
    return shape, replace(spec, resources=kept, queue="default")


def _pod_for(topology: str, accelerator: str | None, workers: int) -> tuple[str, str]:
    kinds = [canonical_kind(accelerator)] if accelerator else ["v5e", *TPUS]
    tpu = next(TPUS[kind] for kind in kinds if TPUS[kind].legal(topology))
    chips = prod(parse_shape(topology))
    if workers * HOST_CHIPS > max(chips, HOST_CHIPS):  # Several slices.
        chips = workers * HOST_CHIPS
    elif chips >= HOST_CHIPS:
        return tpu.kind, f"{tpu.kind}-{topology}"
    sides = next((shape for shape in tpu.shapes if prod(shape) >= chips), tpu.shapes[-1])
    return tpu.kind, f"{tpu.kind}-{tpu.format(sides)}"
