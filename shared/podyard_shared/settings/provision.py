"""The provisioner's part of the cluster's config file."""

from functools import lru_cache
from math import prod
from typing import Annotated, Literal

from msgspec import Meta

from podyard_proto.base import Digest, Name, Path, Positive, PositiveSeconds, Seconds, Value
from podyard_proto.job import Amount, Text
from podyard_proto.parsing import suggest
from podyard_shared.topology.accelerators import GPUS, TPUS, Sides, Tpu, canonical_kind, parse_slice

#: Each host of a local pod is a process.
MAX_LOCAL_HOSTS = 64

_Pods = Annotated[int, Meta(ge=0, le=1000)]
_Program = tuple[Text, ...]
_NO_GRID = ("cpu", "gpu", *GPUS)
#: The settings that mean something to only one provider.
_ONLY_FOR = {
    "tpu": (
        "reserved", "reservation", "project", "runtime_version", "network", "subnetwork",
        "service_account", "endpoint",
    ),
    "command": ("create", "delete", "list"),
}  # fmt: skip


@lru_cache(maxsize=256)
def _tpu_named(name: str) -> tuple[Tpu, Sides] | None:
    """It is cached because each turn of the provisioner asks several times for every pod."""
    return None if canonical_kind(name) in _NO_GRID else parse_slice(name)


class PodSource(Value, frozen=True, omit_defaults=True):
    """One `[provision.NAME]` table: a kind of pod, where to get it, and how many to keep."""

    provider: Literal["tpu", "command", "local"] | None = None
    #: A TPU such as "v5e-16"; or "cpu" or a GPU's kind, with `hosts` and `devices_per_host`.
    accelerator: str | None = None
    hosts: Annotated[int, Meta(ge=1, le=1024)] | None = None
    devices_per_host: Annotated[int, Meta(ge=1, le=256)] | None = None
    zones: Annotated[tuple[Name, ...], Meta(max_length=64)] = ()
    spot: bool = False
    min_pods: _Pods = 0
    max_pods: _Pods = 1
    idle_for: Seconds = 600.0
    #: Of one whole pod.
    price_per_hour: Amount | None = None
    #: How long a pod may wait for capacity, and then how long its hosts may take to join.
    start_timeout: PositiveSeconds = 1800.0
    #: How long a host may be lost or quarantined before its pod is replaced.
    broken_after: Seconds = 120.0
    #: How long a zone that refused a pod is left alone.
    retry_after: PositiveSeconds = 300.0
    #: What new hosts install.
    release: Path | None = None
    release_sha256: Digest | None = None

    project: Path | None = None
    queued: bool = True
    reserved: bool = False
    reservation: Path | None = None
    runtime_version: Path | None = None
    network: Path | None = None
    subnetwork: Path | None = None
    external_ips: bool = False
    service_account: Path | None = None
    endpoint: Path | None = None

    create: _Program = ()
    delete: _Program = ()
    list: _Program = ()

    def __post_init__(self) -> None:
        if self.provider is None:
            raise ValueError('a source needs a provider: "tpu", "command" or "local"')
        if self.min_pods > self.max_pods:
            raise ValueError(f"min_pods ({self.min_pods}) is above max_pods ({self.max_pods})")
        if len(set(self.zones)) < len(self.zones):
            raise ValueError("a zone is listed twice")
        for provider, names in _ONLY_FOR.items():
            for name in names if provider != self.provider else ():
                if getattr(self, name):
                    raise ValueError(f'{name} is only for provider = "{provider}"')
        if bool(self.release) != bool(self.release_sha256):
            raise ValueError("give release and release_sha256 together")
        self._check_accelerator()
        if self.provider == "tpu":
            self._check_tpu()
        elif self.provider == "command" and not (self.create and self.delete and self.list):
            raise ValueError('provider = "command" needs the programs create, delete and list')
        elif self.provider == "local" and self.host_count > MAX_LOCAL_HOSTS:
            raise ValueError(f"a local pod has at most {MAX_LOCAL_HOSTS} hosts")

    def _check_accelerator(self) -> None:
        if self.accelerator is None:
            raise ValueError('a source needs an accelerator, such as "v5e-16", "h100" or "cpu"')
        kind = canonical_kind(self.accelerator)
        if kind in TPUS:
            raise ValueError(f'give the pod\'s size with its accelerator, as in "{kind}-16"')
        if kind not in _NO_GRID and kind.isalnum():
            raise ValueError(f"unknown accelerator {kind[:80]!r}; {suggest(kind, _NO_GRID)}")
        if self.tpu and (self.hosts or self.devices_per_host):
            raise ValueError("a TPU's name gives its size, so leave out hosts and devices_per_host")

    def _check_tpu(self) -> None:
        if self.tpu is None or self.tpu[0].kind == "v7x":
            raise ValueError(
                f'the Cloud TPU API has no {self.accelerator}; use provider = "command" for it'
            )
        if not self.zones:
            raise ValueError('provider = "tpu" needs zones, such as ["us-west4-a"]')
        if self.spot and (self.reserved or self.reservation):
            raise ValueError("a pod is spot or reserved, not both")
        if self.reservation and not self.queued:
            raise ValueError("only a queued resource can name a reservation")

    @property
    def tpu(self) -> tuple[Tpu, Sides] | None:
        """The TPU and its shape; `None` for hosts with no grid."""
        return _tpu_named(self.accelerator or "")

    @property
    def chips_per_host(self) -> Positive:
        if found := self.tpu:
            tpu, shape = found
            return prod(shape) if prod(shape) in tpu.host_chips else 4
        return self.devices_per_host or 1

    @property
    def host_count(self) -> Positive:
        found = self.tpu
        return prod(found[1]) // self.chips_per_host if found else self.hosts or 1

    @property
    def devices(self) -> Positive:
        """Of one pod."""
        found = self.tpu
        return self.host_count * self.chips_per_host * (found[0].devices_per_chip if found else 1)
