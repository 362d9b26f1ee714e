"""Hosts, and the parts of them that jobs hold."""

from typing import Literal

from podyard_proto.base import Count, Gigabytes, Name, Positive, Value

Platform = Literal["cpu", "gpu", "tpu"]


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
    shape: tuple[int, ...] = ()
    hop_cost: float = 0
