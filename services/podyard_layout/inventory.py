"""A host's entry on the map: what its executor reports, amended by the topology file and zone."""

from typing import NamedTuple

from msgspec import structs

from podyard_proto.inventory import HostInfo
from podyard_proto.layout import HostMapped, ZoneChanged
from podyard_proto.states import HostState
from podyard_shared.settings.topology import PodEntry, Topology
from podyard_shared.topology.accelerators import GPUS, TPUS, canonical_kind, parse_shape


class MembershipView(NamedTuple):
    """What membership last said of a host."""

    reported: HostInfo
    state: HostState
    reason: str
    cordon: str

    @classmethod
    def of(cls, mapped: HostMapped) -> "MembershipView":
        reason = "" if mapped.state == "ready" else mapped.reason
        return cls(mapped.reported or mapped.info, mapped.state, reason, mapped.cordon)


def zone_of(info: HostInfo) -> str:
    """A host's thermal zone. A host that was given none is a zone by itself."""
    return info.zone or info.name


class Inventory:
    """The topology file, indexed by host and pod, to apply to what executors report."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._pods = {pod.name: pod for pod in topology.pods}
        self._hosts = {host.name: (pod, host) for pod in topology.pods for host in pod.hosts}
        self._groups: dict[str, set[str]] = {}
        for group, members in topology.groups.items():
            for member in members:
                self._groups.setdefault(member, set()).add(group)

    def amend(self, reported: HostInfo) -> HostInfo:
        """The report, filled in from the accelerator table and corrected by the file."""
        given: dict[str, object] = {"kind": canonical_kind(reported.kind), **_from_table(reported)}
        if reported.name in self._hosts:
            pod, host = self._hosts[reported.name]
            named = structs.asdict(host) | {"coordinates": host.place, "pod": pod.name}
            given |= {field: value for field, value in named.items() if value is not None}
        info = structs.replace(reported, **given)
        groups = set(info.groups)
        for member in (info.name, info.rack or "", info.pod):
            groups |= self._groups.get(member, set())
        topology = info.pod_topology or _topology(self._pods.get(info.pod))
        return structs.replace(info, groups=tuple(sorted(groups)), pod_topology=topology)

    def entry(
        self, view: MembershipView, info: HostInfo, zone: ZoneChanged | None, note: str
    ) -> HostMapped:
        """The host as the map shows it. `note` is given as the reason if the host is usable."""
        pod = self._pods.get(info.pod) or PodEntry(info.pod)
        if view.state != "ready":
            usable, reason = False, view.reason
        elif mismatch := _mismatch(pod, info):
            usable, reason = False, mismatch
        elif zone and zone.heat == "critical":
            usable, reason = False, zone.reason
        else:
            usable, reason = True, note
        whole_pod_only, parts_untested = self._topology.rule_for_parts(info, pod)
        return HostMapped(
            info,
            usable and not view.cordon,
            (view.cordon or reason) if usable else reason,
            view.state,
            reported=None if info == view.reported else view.reported,
            heat=zone.heat if zone else "unknown",
            celsius=zone.celsius if zone else None,
            aligned=pod.aligned,
            whole_pod_only=whole_pod_only,
            cordon=view.cordon,
            keeps_jobs=usable and bool(view.cordon),
            parts_untested=parts_untested,
        )


def _from_table(reported: HostInfo) -> dict[str, object]:
    kind = canonical_kind(reported.kind)
    known: dict[str, object] = {}
    if tpu := TPUS.get(kind):
        known = {
            "device_name": tpu.device_names[0],
            "tflops": tpu.tflops / reported.devices_per_chip,
            "device_memory_gb": tpu.memory_gb / reported.devices_per_chip,
            "link_gbps": tpu.link_gbps,
        }
    elif gpu := GPUS.get(kind):
        known = {"tflops": gpu.tflops, "link_gbps": gpu.link_gbps}
    return {field: value for field, value in known.items() if not getattr(reported, field)}


def _topology(pod: PodEntry | None) -> str | None:
    if pod is None or pod.topology is None:
        return None
    tpu = TPUS[canonical_kind(pod.kind or "")]
    return tpu.format(tpu.legal(pod.topology) or parse_shape(pod.topology))


def _mismatch(pod: PodEntry, info: HostInfo) -> str:
    for given, reported in (
        (pod.kind and canonical_kind(pod.kind), info.kind),
        (_topology(pod), info.pod_topology),
    ):
        if given and given != reported:
            return f"the topology file says pod {pod.name} is {given}, but the host says {reported}"
    return ""
