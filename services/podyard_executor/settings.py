"""An executor's settings. Each is a flag of `podyard executor`."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class ExecutorSettings:
    """What an operator tells one executor. A field's docstring is its flag's help."""

    url: str = field(repr=False)
    name: str
    """The host's name in the cluster."""
    dir: Path
    """A folder of its own, for bundles and jobs' working files."""
    address: str = "127.0.0.1"
    """Where the other hosts reach this one."""
    http: str = "127.0.0.1:0"
    """Where to serve /metrics and /healthz."""
    devices: int | None = None
    """Offer this many CPU devices, in place of the accelerators that it finds."""
    emulate: str | None = None
    """Let the CPU devices stand in for chips of this kind, such as v5e."""
    pod: str | None = None
    """The pod that the host belongs to; on a TPU, by default the TPU's name."""
    pod_topology: str | None = None
    """The shape of its TPU pod, in chips, such as 4x4; by default what the cloud says."""
    coordinates: tuple[int, int, int] | None = None
    """Its place in that pod's grid of hosts, as X Y Z; by default measured."""
    rack: str | None = None
    """Its rack."""
    zone: str | None = None
    """Its thermal zone."""
    price_per_hour: float | None = None
    """What the host costs, for the `cost` policy."""
    cpu_cores: float | None = None
    """The cores to offer; by default all."""
    memory_gb: float | None = None
    """The memory to offer; by default all."""
    drain_grace: float = 25.0
    """Seconds from SIGTERM until the executor exits, drained or not."""
    worker_user: str | None = None
    """Run jobs as this OS user, who cannot read the executor's credentials. Start it as root."""
    sysroot: Path = Path("/")
    """Where to look for sys/ and dev/."""
    metadata_address: str | None = None
    """The cloud's metadata service, which only TPU hosts ask, or `off`; by default
    GCE_METADATA_IP, else metadata.google.internal."""
    probe_timeout: float = 120.0
    """Seconds that a TPU pod's hosts may take to measure their coordinates; 0 measures nothing."""
    tpu_metrics_port: int = 8431
    """The first of the ports, one for each chip, at which libtpu serves a worker's readings."""
