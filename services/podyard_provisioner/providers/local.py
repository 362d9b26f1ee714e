"""Emulated pods of real executors on this machine.

A pod is a folder with its labels, and a folder in that for each host. Executors outlive the
provisioner, and are found again by the folder on their command lines. A file of pids would miss one
that was started just before the provisioner was killed.
"""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import msgspec
import psutil

from podyard_proto.base import Value
from podyard_proto.inventory import HostInfo
from podyard_provisioner.expected_hosts import hosts_like, promised_host
from podyard_provisioner.joining import JoinDetails
from podyard_provisioner.orders import Create, Delete, ListedPod, ProviderError, Site
from podyard_provisioner.providers.base import price_flags
from podyard_shared import atomic

#: Names the folder that holds the pods.
FOLDER_VARIABLE = "PODYARD_LOCAL_PODS"

_PODYARD = ["-P", "-m", "podyard"]
_LABELS = "pod.json"
_EXIT_S = 10.0
_EXEC_S = 0.1
_COMPLAINT_BYTES = 1024


class _Labels(Value, frozen=True):
    owner: str
    source: str
    zone: str
    #: How many executors were started; 0 until all have been.
    hosts: int = 0


def executors_in(folder: Path) -> dict[str, dict[str, psutil.Process]]:
    """The live executors of the pods in a folder, by pod and host."""
    found: dict[str, dict[str, psutil.Process]] = defaultdict(dict)
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            # An executor's forks have its command line for a moment, but lead no session.
            if os.getsid(pid) == pid:
                words = (process := psutil.Process(pid)).cmdline()
                if words[1:4] == _PODYARD and "--dir" in words[:-1]:
                    own = Path(words[words.index("--dir") + 1])
                    if own.parent.parent == folder:
                        found[own.parent.name][own.name] = process
    return found


class LocalProvider:
    """Starts a process for each host, with CPU devices for its chips."""

    def __init__(self) -> None:
        data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
        self._folder = Path(os.environ.get(FOLDER_VARIABLE) or data / "podyard/pods").absolute()
        self._children: list[subprocess.Popen[bytes]] = []

    async def create(self, order: Create, ticket: JoinDetails) -> None:
        try:
            await asyncio.to_thread(self._create, order, ticket)
        except OSError as error:
            raise ProviderError("refused", str(error)) from None

    async def delete(self, order: Delete) -> None:
        await asyncio.to_thread(self._delete, order.pod)

    async def survey(self, site: Site) -> list[ListedPod]:
        for child in [child for child in self._children if child.poll() is not None]:
            self._children.remove(child)
        return await asyncio.to_thread(self._survey, site)

    def _create(self, order: Create, ticket: JoinDetails) -> None:
        site, folder = order.site, self._folder / order.pod
        labels = _Labels(order.owner, site.source, site.zone)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        atomic.write(folder / _LABELS, msgspec.json.encode(labels))
        running = executors_in(self._folder)[order.pod]
        hosts = hosts_like(promised_host(site.settings), site.settings, order.pod)
        environment = {k: v for k, v in os.environ.items() if k != "PODYARD_CREDS"}
        environment |= {"PODYARD_URL": ticket.url, "PODYARD_TOKEN": ticket.token}
        for host in hosts:
            if host.name not in running:
                join = ["join", "--foreground", "--key-dir", str(folder / f"{host.name}-key")]
                words = [*_PODYARD, *(join if ticket.token else ["executor"])]
                words += ["--dir", str(folder / host.name), *_flags(host)]
                with (folder / f"{host.name}.log").open("ab") as log:
                    child = subprocess.Popen(
                        [sys.executable, *words, *price_flags(site.settings)],
                        env=environment,
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        start_new_session=True,
                    )
                self._children.append(child)
        labels = msgspec.structs.replace(labels, hosts=len(hosts))
        atomic.write(folder / _LABELS, msgspec.json.encode(labels))

    def _delete(self, pod: str) -> None:
        deadline = time.monotonic() + _EXIT_S
        while running := executors_in(self._folder)[pod]:
            if time.monotonic() > deadline:
                raise ProviderError("passing", f"{', '.join(running)} will not end")
            for process in running.values():
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.02)
        # The labels go last, so that a delete that is cut short is made again.
        folder = self._folder / pod
        for path in folder.glob("*/"):
            shutil.rmtree(path, ignore_errors=True)
        shutil.rmtree(folder, ignore_errors=True)

    def _survey(self, site: Site) -> list[ListedPod]:
        # Labels are read first, so that each executor that they count has been started.
        pods = {}
        for path in self._folder.glob(f"*/{_LABELS}"):
            with contextlib.suppress(FileNotFoundError):
                pods[path.parent.name] = msgspec.json.decode(path.read_bytes(), type=_Labels)
        # While `join` turns into an executor, its command line is empty for a moment.
        running = executors_in(self._folder)
        if any(len(running[name]) < labels.hosts for name, labels in pods.items()):
            time.sleep(_EXEC_S)
            running = executors_in(self._folder)
        return [
            _found(self._folder / name, labels, running[name])
            for name, labels in pods.items()
            if labels.zone == site.zone
        ]


def _found(folder: Path, labels: _Labels, running: dict[str, psutil.Process]) -> ListedPod:
    pids = tuple(running[host].pid for host in sorted(running))
    found = ListedPod(folder.name, labels.owner, labels.source, "running", pids=pids)
    if len(pids) < labels.hosts:
        detail = f"{labels.hosts - len(pids)} of its {labels.hosts} executors ended"
        if complaint := _complaint(folder):
            detail += f": {complaint}"
        return msgspec.structs.replace(found, state="dead", detail=detail)
    return found if labels.hosts else msgspec.structs.replace(found, state="waiting")


def _complaint(folder: Path) -> str:
    """The error with which one of a pod's executors exited. Its log is deleted with the pod."""
    for path in sorted(folder.glob("*.log")):
        with contextlib.suppress(OSError), path.open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _COMPLAINT_BYTES))
            last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            if last.startswith("podyard: "):
                return last.removeprefix("podyard: ")
    return ""


def _flags(host: HostInfo) -> list[str]:
    devices = host.chips * host.devices_per_chip
    flags = ["--name", host.name, "--pod", host.pod, "--devices", str(devices)]
    if host.emulated:
        flags += ["--emulate", host.kind]
    if host.pod_topology and host.coordinates:
        flags += ["--pod-topology", host.pod_topology, "--coordinates", *map(str, host.coordinates)]
    return flags
