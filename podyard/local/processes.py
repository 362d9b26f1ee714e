"""Finding a local cluster's processes again, and ending them."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from podyard.local.folder import ClusterFolder
from podyard_shared import atomic

SUPERVISOR = "supervisor"
#: How long hosts have to save their jobs, and then how long any process has to exit.
DRAIN_S = 15.0
EXIT_S = 5.0


def identity(process: psutil.Process) -> str:
    """Text that names one process for good: its pid, which may be reused, and when it started."""
    if sys.platform != "linux":
        return f"{process.pid} {process.create_time()}"
    # psutil's creation time moves when the clock is set; the ticks since boot do not.
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    ticks = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()[19]
    return f"{process.pid} {boot} {int(ticks)}"


def find(known_as: str) -> psutil.Process | None:
    """The live process that has this `identity`, if there is one."""
    with contextlib.suppress(psutil.Error, OSError, ValueError):
        process = psutil.Process(int(known_as.partition(" ")[0]))
        if identity(process) == known_as and is_alive(process):
            return process
    return None


def is_alive(process: psutil.Process) -> bool:
    try:
        # A killed process is a zombie before its last thread has let go of its ports.
        ended = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not ended
    except psutil.Error:
        return False


def record(folder: ClusterFolder, name: str, pid: int) -> None:
    atomic.write(folder.state / f"{name}.pid", identity(psutil.Process(pid)).encode(), mode=0o600)


def recorded(folder: ClusterFolder) -> dict[str, str]:
    """The identity of each program's latest process, alive or not."""
    found = {}
    for path in folder.state.glob("*.pid"):
        with contextlib.suppress(FileNotFoundError):
            found[path.stem] = path.read_text()
    return found


def running(folder: ClusterFolder) -> dict[str, psutil.Process]:
    found = {name: find(known_as) for name, known_as in recorded(folder).items()}
    return {name: process for name, process in found.items() if process}


def stop_all(folder: ClusterFolder, grace: float = DRAIN_S) -> list[str]:
    """End every process of the cluster but the caller, and return their programs' names."""
    plan = folder.read_plan()
    before = running(folder)
    family = _with_descendants(before.values())
    send(family, signal.SIGCONT)
    # The provisioner would replace the hosts as they end, and the supervisor a dead provisioner.
    provisioner = [before["provisioner"]] if "provisioner" in before else []
    send(provisioner, signal.SIGSTOP)
    provisioned = _provisioned_hosts(folder)
    family |= _with_descendants(provisioned)

    # Hosts go first: they need the control plane to record their jobs' last checkpoints.
    hosts = provisioned + [
        before[name]
        for name, program in (plan.programs.items() if plan else ())
        if program.is_host and name in before
    ]
    if grace and ("nats" in before or SUPERVISOR in before):
        _end(hosts, signal.SIGTERM, grace)
    _end(hosts, signal.SIGINT, EXIT_S)

    folder.stopping.touch()
    _end(provisioner, signal.SIGKILL, EXIT_S)
    rest = running(folder)
    supervisor = rest.pop(SUPERVISOR, None)
    bus = [rest.pop("nats")] if "nats" in rest else []
    _end(rest.values(), signal.SIGTERM, EXIT_S)
    _end(bus, signal.SIGTERM, EXIT_S)

    # The supervisor goes last, since it reaps the others.
    family = _with_descendants([*family, *running(folder).values()])
    _end(family - {supervisor}, signal.SIGKILL, EXIT_S)
    if supervisor and supervisor.pid != os.getpid():
        _end([supervisor], signal.SIGTERM, EXIT_S)
        _end([supervisor], signal.SIGKILL, EXIT_S)
    return sorted(before.keys() - {SUPERVISOR})


def _provisioned_hosts(folder: ClusterFolder) -> list[psutil.Process]:
    if not folder.pods.exists():
        return []
    from podyard_provisioner.providers.local import executors_in

    return [host for pod in executors_in(folder.pods).values() for host in pod.values()]


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _end(processes: Iterable[psutil.Process], number: int, timeout: float) -> None:
    left = [process for process in processes if is_alive(process)]
    send(left, number)
    deadline = time.monotonic() + timeout
    while (left := list(filter(is_alive, left))) and time.monotonic() < deadline:
        time.sleep(0.02)


def _with_descendants(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    family: set[psutil.Process] = set()
    for process in processes:
        if process not in family and is_alive(process):
            with contextlib.suppress(psutil.Error):
                family |= {process, *process.children(recursive=True)}
    return family - {psutil.Process()}
