"""A control machine: one folder, from which NATS, its gatekeeper and the services run.

access/         the cluster's keys, as `podyard access` keeps them
cluster.toml    the cluster's settings
logs/, state/   as in a local cluster, whose supervisor it shares
"""

import json
import os
from pathlib import Path

from podyard.access.folder import AccessFolder
from podyard.access.roster import Server
from podyard.local import planning, processes
from podyard.local.cluster import LocalCluster
from podyard.local.folder import FORMAT, LOOPBACK, ClusterPlan, ClusterShape, ProcessSpec
from podyard.local.nats_server import find_nats_server
from podyard.machines import ADMIN_URL_FILE
from podyard_proto import subjects
from podyard_proto.parsing import InvalidInput
from podyard_shared import atomic, storage
from podyard_shared.settings.cluster import load_settings

#: Where each process serves /metrics, counted from `metrics_port`.
_PORT_OFFSETS = {"scheduler": 0, "layout": 1, "membership": 2, "provisioner": 3, "gatekeeper": 4}


class ControlMachine(LocalCluster):
    """Sets up and runs the control plane of a secured cluster on this machine."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.access = AccessFolder(self.folder.path / "access")
        self.config = self.folder.path / "cluster.toml"

    @property
    def is_set_up(self) -> bool:
        return self.config.exists()

    def set_up(self, address: Server | None, checkpoint_dir: str | None) -> None:
        """Make what is missing, and renew the server's certificate. Every key is kept."""
        if checkpoint_dir and not storage.is_url(checkpoint_dir):
            checkpoint_dir = os.path.abspath(os.path.expanduser(checkpoint_dir))
        if not self.is_set_up and not (address and checkpoint_dir):
            raise InvalidInput(
                "a new control machine needs its address, and --checkpoint-dir: a bucket, or a "
                "folder that all hosts share"
            )
        if checkpoint_dir:
            storage.locate(checkpoint_dir)
        if self.is_set_up and checkpoint_dir not in (
            None,
            load_settings(self.config).checkpoint_dir,
        ):
            raise InvalidInput(f"to move the checkpoints, change checkpoint_dir in {self.config}")
        self.folder.create()
        self.access.init([address] if address else [], _listen_at(address), [])
        if not self.is_set_up:
            line = f"checkpoint_dir = {json.dumps(checkpoint_dir, ensure_ascii=False)}\n"
            atomic.write(self.config, line.encode(), mode=0o600)
        url = self.access.url("admin", subjects.ADMIN)
        atomic.write(self.folder.path / ADMIN_URL_FILE, url.encode(), mode=0o600)
        # The service cannot fetch the server, since it may write only to this folder.
        find_nats_server(load_settings(self.config).nats_server)

    def start(self, http_host: str, metrics_port: int) -> None:
        """Start everything, and wait until it answers. It ends with this process."""
        with self.folder.locked():
            plan = self._plan(http_host, metrics_port)
            self.folder.write_plan(plan)
            self.folder.stopping.unlink(missing_ok=True)
            stale = set(processes.recorded(self.folder).values())
            self._start_supervisor(detach=False)
            self._wait_until_ready(plan, stale)

    def wait(self) -> None:
        """Return once the machine has been stopped."""
        assert self._supervisor
        self._supervisor.wait()

    def _plan(self, http_host: str, metrics_port: int) -> ClusterPlan:
        settings, home = load_settings(self.config), self.access.server(0)
        # The machine may not reach itself by the name that others use, as behind NAT.
        here = Server(LOOPBACK, self.access.read().servers[0].port)
        server = str(find_nats_server(settings.nats_server))
        # The paths in the server's configuration are relative to its folder.
        nats = ("/bin/sh", "-c", 'cd "$0" && exec "$1" -c nats.conf', str(home), server)
        commands = {"gatekeeper": ["access", "serve", str(home), "--address", here.address()]}
        for service in subjects.ALL_SERVICES if settings.provision else subjects.SERVICES:
            url = self.access.url("service", service, here)
            commands[service] = ["serve", service, "--config", str(self.config), "--url", url]
        programs = {"nats": ProcessSpec(nats, here.port)}
        for name, words in commands.items():
            port = metrics_port + _PORT_OFFSETS[name]
            http = f"{http_host}:{port}"
            programs[name] = ProcessSpec((*planning.PODYARD, *words, "--http", http), port)
        return ClusterPlan(FORMAT, "", ClusterShape(hosts=0), programs, {})


def _listen_at(address: Server | None) -> str | None:
    if address is None:
        return None
    if address.host in (LOOPBACK, "localhost"):
        return LOOPBACK
    return "::" if ":" in address.host else "0.0.0.0"
