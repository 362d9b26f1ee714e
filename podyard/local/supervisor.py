"""The parent of a local cluster's processes.

It starts NATS and the control services again whenever they die. It starts executors only when it
starts itself and on SIGUSR1, because killing one is how a user tries a host failure.
"""

import contextlib
import math
import os
import select
import shutil
import signal
import sys
import time
from pathlib import Path

import psutil

from podyard.local import processes
from podyard.local.folder import ClusterFolder, ClusterPlan
from podyard_executor.processes import warden

TICK_S = 0.25
MAX_BACKOFF_S = 5.0
LOG_BYTES = 16 * 2**20


class Supervisor:
    """Keeps the processes of a local cluster's plan running, until it is told to stop."""

    def __init__(self, folder: ClusterFolder, owner: str) -> None:
        """If the process `owner` dies, as a foreground `up` may, the cluster stops."""
        self._folder = folder
        self._owner = owner
        self._signals = {signal.SIGUSR1.value}
        self._running = processes.running(folder)
        self._started: dict[str, float] = {}
        self._backoff: dict[str, float] = {}

    def run(self) -> None:
        warden.adopt_orphans()
        wakeup = warden.watch_children()
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: self._signals.add(number))
        processes.record(self._folder, processes.SUPERVISOR, os.getpid())
        plan = None
        while not self._should_stop():
            warden.reap()
            if everything := signal.SIGUSR1 in self._signals:
                self._signals.discard(signal.SIGUSR1)
                self._backoff.clear()
                plan = self._folder.read_plan()
            if plan and not self._folder.stopping.exists():
                self._start_missing(plan, everything)
                self._trim_logs(plan)
            if select.select([wakeup], [], [], TICK_S)[0]:
                os.read(wakeup, 4096)
        if self._folder.state.exists():
            processes.stop_all(self._folder)
        else:  # Its folder was removed, so nobody else could ever find these.
            processes.send(self._running.values(), signal.SIGKILL)
        warden.reap()

    def _should_stop(self) -> bool:
        return bool(
            self._signals & {signal.SIGTERM, signal.SIGINT}
            or (self._owner and not processes.find(self._owner))
            or not self._folder.state.exists()
        )

    def _start_missing(self, plan: ClusterPlan, everything: bool) -> None:
        for name, program in plan.programs.items():
            if name in self._running and processes.is_alive(self._running[name]):
                continue
            lived = time.monotonic() - self._started.get(name, -math.inf)
            backoff = self._backoff.get(name, 0)
            if (program.is_host and not everything) or lived < backoff:
                continue
            # Restarts back off exponentially, until the process stays up.
            lasted = lived > 2 * MAX_BACKOFF_S
            self._backoff[name] = 0 if lasted else min(2 * backoff or TICK_S, MAX_BACKOFF_S)
            self._started[name] = time.monotonic()
            try:
                self._start(name, plan)
            except OSError as error:
                _log(f"cannot start {name}: {error}")

    def _start(self, name: str, plan: ClusterPlan) -> None:
        command = plan.programs[name].command
        appending = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        pid = os.posix_spawn(
            command[0],
            command,
            os.environ | plan.environment | {"PODYARD_URL": plan.url},
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 1, str(self._folder.log(name)), appending, 0o600),
                (os.POSIX_SPAWN_DUP2, 1, 2),
            ],
            # Each has its own session, so killing one's process group kills no other.
            setsid=True,
        )
        self._running[name] = psutil.Process(pid)
        processes.record(self._folder, name, pid)
        _log(f"started {name} as pid {pid}")

    def _trim_logs(self, plan: ClusterPlan) -> None:
        for path in map(self._folder.log, (*plan.programs, processes.SUPERVISOR)):
            with contextlib.suppress(OSError):
                if path.stat().st_size > LOG_BYTES:
                    shutil.copyfile(path, path.with_suffix(".log.1"))
                    os.truncate(path, 0)


def _log(text: str) -> None:
    with contextlib.suppress(OSError):  # A full disk must not end the supervisor too.
        print(time.strftime("%F %T"), text, flush=True)


if __name__ == "__main__":
    path, owner, temporary = sys.argv[1:]
    Supervisor(ClusterFolder(Path(path)), owner).run()
    if temporary:
        shutil.rmtree(path, ignore_errors=True)
