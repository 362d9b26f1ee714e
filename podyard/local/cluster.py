"""Bringing a local cluster up and down."""

import contextlib
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec
import psutil

from podyard.errors import PodyardError
from podyard.local import planning, processes
from podyard.local.folder import (
    LOOPBACK,
    USER,
    ClusterFolder,
    ClusterPlan,
    ClusterShape,
    data_home,
    listens,
)
from podyard.local.processes import SUPERVISOR
from podyard_proto.base import Value
from podyard_proto.parsing import InvalidInput
from podyard_shared import atomic

READY_TIMEOUT_S = 120.0
#: How often a program that is restarted may die before `up` gives up on it.
STARTS = 3


class Ready(Value, frozen=True):
    """A cluster that is up: how to connect, each process's pid, and the URLs of its metrics."""

    url: str
    user: str
    processes: dict[str, int]
    metrics: list[str]


class LocalCluster:
    """Starts and stops the cluster in one folder, even one that another process started."""

    def __init__(self, path: Path | None = None, *, temporary: bool = False) -> None:
        """A temporary cluster's folder goes with it, so its checkpoints are kept elsewhere."""
        self.folder = ClusterFolder(path)
        self._temporary = temporary
        self._supervisor: subprocess.Popen[bytes] | None = None

    @classmethod
    @contextlib.contextmanager
    def temporary(cls, shape: ClusterShape) -> Iterator[Ready]:
        path = Path(tempfile.mkdtemp(prefix="podyard-"))
        cluster = cls(path, temporary=True)
        try:
            yield cluster._start(msgspec.structs.asdict(shape), detach=False)
        finally:
            cluster.down(grace=0)
            shutil.rmtree(path, ignore_errors=True)

    def is_running(self) -> bool:
        return bool(processes.running(self.folder))

    def up(
        self,
        *,
        hosts: int | None = None,
        devices_per_host: int | None = None,
        pod: str | None = None,
        config: Path | None = None,
        detach: bool = False,
    ) -> Ready:
        """Start whatever is missing, and wait until it all answers.

        What is not given stays as it was. Unless detached, a new cluster ends with this process.
        """
        if pod and (hosts, devices_per_host) != (None, None):
            raise InvalidInput("give --pod, or --hosts and --devices-per-host, not both")
        asked = {"hosts": hosts, "devices_per_host": devices_per_host, "pod": pod}
        changes: dict[str, object] = {k: v for k, v in asked.items() if v is not None}
        if changes:
            changes["pod"] = pod
        if config:
            changes["config"] = str(config.expanduser().absolute())
        return self._start(changes, detach)

    def _start(self, changes: dict[str, object], detach: bool) -> Ready:
        folder = self.folder
        folder.create()
        with folder.locked():
            before, previous = processes.running(folder), folder.read_plan()
            shape = msgspec.structs.replace(
                previous.shape if previous else ClusterShape(), **changes
            )
            checkpoints = data_home() / "checkpoints" if self._temporary else folder.checkpoints
            plan = planning.make_plan(folder, shape, previous, before, checkpoints)
            atomic.write(folder.nats_config, planning.nats_config(folder, plan), mode=0o600)
            folder.write_plan(plan)
            folder.stopping.unlink(missing_ok=True)
            stale = set(processes.recorded(folder).values())
            try:
                if SUPERVISOR in before:
                    processes.send([before[SUPERVISOR]], signal.SIGCONT)
                    processes.send([before[SUPERVISOR]], signal.SIGUSR1)
                else:
                    self._start_supervisor(detach or bool(before))
                return self._wait_until_ready(plan, stale)
            except BaseException:
                if not before:
                    self._stop(grace=0)
                raise

    def down(self, grace: float = processes.DRAIN_S) -> list[str]:
        """Stop everything, and keep the folder. Returns the names of what was running."""
        try:
            with self.folder.locked():
                return self._stop(grace)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _stop(self, grace: float) -> list[str]:
        stopped = processes.stop_all(self.folder, grace)
        if self._supervisor:
            self._supervisor.kill()  # In case it had not yet recorded itself.
            self._supervisor.wait()
        return stopped

    def _start_supervisor(self, detach: bool) -> None:
        owner = "" if detach else processes.identity(psutil.Process())
        arguments = (self.folder.path, owner, "temporary" if self._temporary else "")
        with self.folder.log(SUPERVISOR).open("ab") as log:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-P", "-m", "podyard.local.supervisor", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _wait_until_ready(self, plan: ClusterPlan, stale: set[str]) -> Ready:
        deadline = time.monotonic() + READY_TIMEOUT_S
        deaths: defaultdict[str, set[str]] = defaultdict(set)
        asked = time.monotonic()
        while True:
            if self._supervisor and self._supervisor.poll() not in (None, 0):
                raise self._failure(SUPERVISOR, "exited")
            recorded = processes.recorded(self.folder)
            pids = {}
            for name, program in plan.programs.items():
                known_as = recorded.get(name, "")
                if process := processes.find(known_as):
                    pids[name] = process.pid
                elif known_as and known_as not in stale:
                    deaths[name].add(known_as)
                    if program.is_host or len(deaths[name]) >= STARTS:
                        raise self._failure(name, "exited")
            late = next((name for name in plan.programs if not _answers(plan, name, pids)), None)
            if late is None:
                ports = [program.port for program in plan.programs.values()][1:]
                metrics = [f"http://{LOOPBACK}:{port}/metrics" for port in ports]
                return Ready(plan.url, USER, pids, metrics)
            if time.monotonic() > deadline:
                raise self._failure(late, f"was not ready in {READY_TIMEOUT_S:g} s")
            # A host that was still dying when we first asked is missing only now.
            if late not in pids and time.monotonic() > asked + 1:
                asked = time.monotonic()
                if supervisor := processes.find(recorded.get(SUPERVISOR, "")):
                    processes.send([supervisor], signal.SIGUSR1)
            time.sleep(0.05)

    def _failure(self, name: str, what: str) -> PodyardError:
        log = self.folder.log(name)
        tail = log.read_text(errors="replace").splitlines()[-5:] if log.exists() else []
        return PodyardError("\n  ".join([f"{name} {what}; the end of {log}:", *tail]))


def _answers(plan: ClusterPlan, name: str, pids: dict[str, int]) -> bool:
    port = plan.programs[name].port
    if name not in pids or name == "nats":
        return name in pids and listens(port)
    try:
        with socket.create_connection((LOOPBACK, port), timeout=2) as connection:
            connection.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
            with connection.makefile("rb") as reply:
                return reply.read().split()[1:2] == [b"200"]
    except OSError:
        return False
