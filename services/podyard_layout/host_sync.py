"""Keeps the map's hosts in step with membership, the topology file and the zones."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from podyard_layout.inventory import Inventory, MembershipView, zone_of
from podyard_layout.ledger import Ledger
from podyard_proto import layout, membership
from podyard_proto.inventory import HostInfo
from podyard_shared.fleet.host_index import grid_shape
from podyard_shared.settings.topology import Topology
from podyard_shared.topology.accelerators import Sides


class _Place(NamedTuple):
    """One position on one pod's grid. Only one host can have it."""

    pod: str
    kind: str
    pod_shape: Sides
    coordinates: Sides


class Mapper:
    """Turns changes to hosts, zones and the topology file into the map's `HostMapped` events.

    Changes gather until `flush`, so a host that joins drained is never shown as usable.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._inventory = Inventory(Topology())
        self._changed: dict[str, MembershipView] = {}
        #: The hosts in each zone, and those that claim each place. `configure` first fills these.
        self.zones: dict[str, set[str]] = {}
        self._claims: dict[_Place, list[str]] = {}
        self._indexed: dict[str, HostInfo] = {}

    def configure(self, topology: Topology) -> None:
        self._inventory = Inventory(topology)
        for name in self._ledger.state.hosts:
            self._touch(name)

    def joined(self, event: membership.HostJoined) -> None:
        name = event.info.name
        cordon = self._touch(name).cordon if self._knows(name) else ""
        self._changed[name] = MembershipView(event.info, "ready", "", cordon)

    def changed(self, event: membership.HostChanged) -> None:
        if self._knows(event.host):
            view = self._touch(event.host)
            self._changed[event.host] = view._replace(state=event.state, reason=event.reason)

    def cordoned(self, event: membership.HostCordoned) -> None:
        if self._knows(event.host):
            self._changed[event.host] = self._touch(event.host)._replace(cordon=event.reason)

    def forget(self, host: str, emit: Callable[[layout.Event], None]) -> None:
        self.flush(emit)
        if host in self._ledger.state.hosts:
            for rival in self._unindex(host):
                self._touch(rival)
            emit(layout.HostUnmapped(host))

    def zone_changed(self, zone: str) -> None:
        for name in sorted(self.zones.get(zone, ())):
            self._touch(name)

    def flush(self, emit: Callable[[layout.Event], None]) -> None:
        """Emit an event for each host whose entry has changed since the last flush."""
        if not self._changed:
            return
        state = self._ledger.state
        for view in list(self._changed.values()):
            for rival in self._index(self._inventory.amend(view.reported)):
                self._touch(rival)
        entries = [self._entry(name, view) for name, view in self._changed.items()]
        self._changed.clear()
        entries = [entry for entry in entries if entry != state.hosts.get(entry.info.name)]
        # A host leaves its place before another takes it, even where two swap.
        for entry in entries:
            old = state.hosts.get(entry.info.name)
            if old and _place(old.info) not in (None, _place(entry.info)):
                emit(structs.replace(entry, info=structs.replace(entry.info, coordinates=None)))
        for entry in entries:
            if entry != state.hosts.get(entry.info.name):
                emit(entry)

    def _knows(self, name: str) -> bool:
        return name in self._changed or name in self._ledger.state.hosts

    def _touch(self, name: str) -> MembershipView:
        """Mark a host's entry to be made anew at the next flush."""
        if name not in self._changed:
            self._changed[name] = MembershipView.of(self._ledger.state.hosts[name])
        return self._changed[name]

    def _index(self, info: HostInfo) -> list[str]:
        """Record a host's zone and place, and return the others that claim its old or new place."""
        rivals = self._unindex(info.name)
        self._indexed[info.name] = info
        self.zones.setdefault(zone_of(info), set()).add(info.name)
        if place := _place(info):
            rivals += self._claims.setdefault(place, [])
            self._claims[place].append(info.name)
        return rivals

    def _unindex(self, name: str) -> list[str]:
        old = self._indexed.pop(name, None)
        if old is None:
            return []
        self.zones[zone_of(old)].remove(name)
        if not self.zones[zone_of(old)]:
            del self.zones[zone_of(old)]
        place = _place(old)
        rivals = [other for other in self._claims.pop(place) if other != name] if place else []
        if place and rivals:
            self._claims[place] = rivals.copy()
        return rivals

    def _entry(self, name: str, view: MembershipView) -> layout.HostMapped:
        info, note = self._indexed[name], ""
        place = _place(info)
        if place and (owner := min(self._claims[place], key=self._claim_order)) != name:
            note = f"its coordinates {list(place.coordinates)} are {owner}'s"
            note += ", so it joins no larger slice"
        elif info.coordinates and any(info.coordinates) and not place:
            note = f"its coordinates {list(info.coordinates)} are not on its pod's grid"
        if note:
            info = structs.replace(info, coordinates=None)
        zone = self._ledger.state.zones.get(zone_of(info))
        return self._inventory.entry(view, info, zone, note)

    def _claim_order(self, name: str) -> tuple[bool, bool, str]:
        """A sort key for hosts that claim one place. Whoever has it keeps it, unless it is lost."""
        mapped = self._ledger.state.hosts.get(name)
        has_it = mapped is not None and _place(mapped.info) == _place(self._indexed[name])
        return self._changed[name].state == "lost", not has_it, name


def _place(info: HostInfo) -> _Place | None:
    shape = grid_shape(info)
    return (
        _Place(info.pod, info.kind, shape, info.coordinates) if shape and info.coordinates else None
    )
