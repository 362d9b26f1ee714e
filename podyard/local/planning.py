"""From what was asked of `podyard up` to the programs that make the cluster."""

import json
import random
import secrets
import socket
import sys
from collections.abc import Collection
from pathlib import Path

from podyard.local.folder import (
    FORMAT,
    LOOPBACK,
    USER,
    ClusterFolder,
    ClusterPlan,
    ClusterShape,
    ProcessSpec,
)
from podyard.local.nats_server import find_nats_server
from podyard_proto.parsing import InvalidInput
from podyard_proto.subjects import ALL_SERVICES, SERVICES
from podyard_shared.settings.cluster import load_settings

#: Each host is a process, and each of its workers another.
MAX_HOSTS = 64
MAX_DEVICES_PER_HOST = 256
#: These ports are below those that the kernel hands out, so no outgoing connection takes one during
#: a restart.
PORTS = range(20000, 32000)
#: With -P, a `podyard` or `json.py` in the current folder is not mistaken for the real one.
PODYARD = (sys.executable, "-P", "-m", "podyard")

Flags = dict[str, object]


def make_plan(
    folder: ClusterFolder,
    shape: ClusterShape,
    previous: ClusterPlan | None,
    running: Collection[str],
    checkpoints: Path,
) -> ClusterPlan:
    """The plan for a shape. It keeps the previous password and ports, and whatever is running."""
    settings = load_settings(Path(shape.config) if shape.config else None)
    hosts = _hosts(shape)
    before = previous.programs if previous else {}
    # A provisioner that ran before stays, since it may have pods to give back.
    services = ALL_SERVICES if settings.provision or "provisioner" in before else SERVICES
    if previous and running:
        _refuse_changes(previous.shape, shape, running)
    taken = {program.port for program in before.values()}

    def port_of(name: str) -> int:
        if name in before and _is_free(before[name].port):
            return before[name].port
        if name == "nats" and name in before:
            raise InvalidInput(
                f"another program has this cluster's port, {before[name].port}; "
                "stop that program, or use another --dir"
            )
        ports = (port for port in random.sample(PORTS, len(PORTS)) if port not in taken)
        taken.add(port := next(filter(_is_free, ports)))
        return port

    def program(name: str) -> ProcessSpec:
        port = port_of(name)
        if name == "nats":
            server = find_nats_server(settings.nats_server)
            return ProcessSpec((str(server), "-c", str(folder.nats_config)), port)
        http: Flags = {"http": f"{LOOPBACK}:{port}"}
        if name in ALL_SERVICES:
            return ProcessSpec(
                (*PODYARD, "serve", name, *as_words(http | {"config": shape.config})), port
            )
        flags = hosts[name] | http | {"name": name, "dir": folder.hosts / name}
        return ProcessSpec((*PODYARD, "executor", *as_words(flags)), port, is_host=True)

    return ClusterPlan(
        format=FORMAT,
        password=previous.password if previous else secrets.token_hex(16),
        shape=shape,
        programs={
            name: before[name] if name in running else program(name)
            for name in ("nats", *services, *hosts)
        },
        environment={
            "PODYARD_CHECKPOINT_ROOT": str(checkpoints),
            "PODYARD_LOCAL_PODS": str(folder.pods),
        },
    )


def nats_config(folder: ClusterFolder, plan: ClusterPlan) -> bytes:
    config = {
        "listen": f"{LOOPBACK}:{plan.programs['nats'].port}",
        "authorization": {"user": USER, "password": plan.password},
        "jetstream": {"store_dir": str(folder.state), "sync_interval": "always"},
    }
    return json.dumps(config, indent=2, ensure_ascii=False).encode()


def _hosts(shape: ClusterShape) -> dict[str, Flags]:
    if shape.pod is None:
        if not 0 <= shape.hosts <= MAX_HOSTS:
            raise InvalidInput(f"a local cluster has at most {MAX_HOSTS} hosts, not {shape.hosts}")
        if shape.devices_per_host not in (None, *range(1, MAX_DEVICES_PER_HOST + 1)):
            raise InvalidInput(f"a local host has 1 to {MAX_DEVICES_PER_HOST} devices")
        return {f"host-{n}": {"devices": shape.devices_per_host} for n in range(shape.hosts)}

    from podyard_layout.emulation import emulate

    hosts = emulate(shape.pod)
    if len(hosts) > MAX_HOSTS:
        raise InvalidInput(
            f"a {shape.pod} has {len(hosts)} hosts, and a local cluster at most {MAX_HOSTS}; "
            "`podyard simulate` takes pods of any size"
        )
    return {
        host.name: {
            "emulate": host.kind,
            "devices": host.chips * host.devices_per_chip,
            "pod": host.pod,
            "rack": host.rack,
            "zone": host.zone,
            "pod-topology": host.pod_topology,
            "coordinates": host.coordinates,
        }
        for host in hosts
    }


def _refuse_changes(old: ClusterShape, new: ClusterShape, running: Collection[str]) -> None:
    if new.config != old.config and any(service in running for service in SERVICES):
        change = f"the config {old.config}" if old.config else "no config file"
    elif any(
        name in running and _hosts(new).get(name) != flags for name, flags in _hosts(old).items()
    ):
        change = old.describe()
    else:
        return
    raise InvalidInput(f"the cluster is running with {change}; run `podyard down` to change that")


def as_words(flags: Flags) -> list[str]:
    words = []
    for flag, value in flags.items():
        if value is not None:
            words += [f"--{flag}", *map(str, value if isinstance(value, tuple) else [value])]
    return words


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True
