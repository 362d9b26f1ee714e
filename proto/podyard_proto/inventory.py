"""Hosts, and the parts of them that jobs hold."""

from typing import Literal

from podyard_proto.base import Count, Gigabytes, Name, Positive, Value
from podyard_proto.job import Shape

Platform = Literal["cpu", "gpu", "tpu"]
#: A zone with no fresh reading is `unknown`, which is never taken for `cool`.
Heat = Literal["unknown", "cool", "warm", "critical"]


class Software(Value, frozen=True, cache_hash=True):
    """What an executor runs. All the workers of a generation have the same."""

    podyard: str
    jax: str
    #: The job fields and other `features` that it knows, beyond those of the first release.
    features: tuple[str, ...] = ()


class HostInfo(Value, frozen=True, omit_defaults=True):
    """What an executor says of its host."""

    name: Name
    chips: Positive
    #: Where the job's other hosts reach this one.
    address: str = "127.0.0.1"
    #: The JAX backend that its workers open.
    platform: Platform = "cpu"
    #: What jobs ask for as `accelerator`: "cpu", "v5e", "h100".
    kind: str = "cpu"
    #: True where CPU devices stand in for chips of that kind.
    emulated: bool = False
    devices_per_chip: Positive = 1
    device_memory_gb: Gigabytes = 0
    cpu_cores: float = 0
    memory_gb: Gigabytes = 0
    pod: Name = "default"
    rack: Name | None = None
    zone: Name | None = None
    price_per_hour: float | None = None
    #: The maker's name for its chips: "TPU v5 lite", "NVIDIA H100 80GB HBM3".
    device_name: str = ""
    #: Of one device, in bf16; and of one link, one way, in gigabits a second. 0 is unknown.
    tflops: float = 0
    link_gbps: float = 0
    groups: tuple[Name, ...] = ()
    #: The shape of its TPU pod, in chips.
    pod_topology: Shape | None = None
    #: Its place in the pod's grid of hosts, as x, y and z: measured or given, never guessed.
    coordinates: tuple[Count, Count, Count] | None = None
    #: An executor of the first release reports none.
    software: Software | None = None


class Share(Value, frozen=True, omit_defaults=True):
    """What one worker holds of one host."""

    host: Name
    chips: tuple[Count, ...]
    #: Of each chip.
    percent: int = 100
    cpu_cores: float = 0
    memory_gb: Gigabytes = 0
    #: No other job may sit on the host.
    exclusive: bool = False
    #: Which of the job's slices it belongs to.
    slice: Count = 0


class Geometry(Value, frozen=True, omit_defaults=True):
    """How a placement's workers are joined."""

    mesh: Literal["ring", "mesh", "torus"] = "ring"
    #: A ring's workers, or one slice's chips along each axis.
    shape: tuple[int, ...] = ()
    #: The mean number of hops between two members of the ring, or two chips of a slice.
    hop_cost: float = 0
    #: The rest describes TPU slices, which all have one shape. Ranks count slice by slice, and
    #: within a slice x fastest, then y, then z.
    slices: Count = 0
    #: One slice's own name: "v5litepod-16".
    accelerator_type: str = ""
    #: The grid of a slice's hosts, and of each worker's chips. Multiplied, they give `shape`.
    host_bounds: tuple[int, int, int] = (1, 1, 1)
    chip_bounds: tuple[int, int, int] = (1, 1, 1)
    wrap: tuple[bool, bool, bool] = (False, False, False)
