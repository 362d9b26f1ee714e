"""What one worker of a job needs."""

from msgspec import Struct, structs

from podyard_proto import features
from podyard_proto.job import JobSpec
from podyard_shared.settings.layout import Policy
from podyard_shared.topology.accelerators import TPUS, canonical_kind


class Need(Struct, frozen=True, cache_hash=True, gc=False):
    """What one worker of a job asks of its host. It is hashable, so answers are cached by it."""

    kind: str | None = None
    #: The devices that a worker takes; `None` is all that its host has.
    devices: int | None = None
    topology: str | None = None
    percent: int = 100
    cpu_cores: float = 0
    memory_gb: float = 0
    device_memory_gb: float = 0
    tflops: float = 0
    link_gbps: float = 0
    group: str | None = None
    exclusive: bool = False
    policy: Policy = "pack"
    pod: str | None = None
    try_parts: bool = False
    #: What its executor must know.
    features: frozenset[str] = frozenset()

    @classmethod
    def of(cls, spec: JobSpec, policy: Policy = "pack") -> "Need":
        """The need of a job's workers. `policy` applies if the job names no placement."""
        asked = spec.resources
        return cls(
            kind=asked.accelerator and canonical_kind(asked.accelerator),
            devices=asked.devices_per_worker,
            topology=asked.topology,
            percent=asked.device_percent,
            cpu_cores=asked.cpu_cores,
            memory_gb=asked.memory_gb,
            device_memory_gb=asked.device_memory_gb,
            tflops=asked.min_tflops,
            link_gbps=asked.min_link_gbps,
            group=asked.group,
            exclusive=spec.reservation == "exclusive",
            policy=asked.placement or policy,
            features=features.used_by(spec),
            pod=asked.pod,
            try_parts=asked.try_parts,
        )

    def on(self, kind: str) -> "Need":
        """The same need, held to one kind of accelerator."""
        return self if kind == self.kind else structs.replace(self, kind=kind)

    def refusal(self) -> str:
        """Why no fleet at all could meet this need; empty if one could."""
        tpu = TPUS.get(self.kind or "")
        if self.percent < 100 and (tpu or self.topology):
            return "device_percent is for GPUs and CPUs: a TPU chip has one owner"
        if self.percent < 100 and self.exclusive:
            return "an exclusive reservation holds whole hosts, so it takes no device_percent"
        if tpu and self.devices and self.devices % tpu.devices_per_chip:
            return f"a {tpu.kind} chip is two devices, so devices_per_worker must be even"
        if self.topology is None:
            return ""
        if tpu and not tpu.legal(self.topology):
            return f"{tpu.kind} has no topology {self.topology}; it has {tpu.shapes_in_words()}"
        if self.kind and not tpu:
            return f"topology is for TPUs ({', '.join(TPUS)}), and {self.kind!r} is not one"
        if not any(other.legal(self.topology) for other in TPUS.values()):
            return f"no TPU has the topology {self.topology}"
        return ""
