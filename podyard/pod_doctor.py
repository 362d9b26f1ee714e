"""The checks of `podyard doctor --pod`: ordinary jobs, pinned to one pod, that try its hardware.

All of them train the same small model from the same seed. So each is held against the first, which
runs undisturbed on the whole pod, and must have its metrics to the bit at every step.
"""

import asyncio
import contextlib
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from importlib import resources
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from podyard.client.asynchronous import AsyncClient
from podyard.doctor import Finding
from podyard.errors import PodyardError
from podyard_proto.inventory import HostInfo
from podyard_proto.job_verbs import JobStatus
from podyard_proto.layout_verbs import GetMap, MapPage, MappedHost
from podyard_proto.parsing import InvalidInput, format_duration
from podyard_shared.fleet.host_index import LARGEST_3D_PART_CHIPS
from podyard_shared.topology.accelerators import CHIP_BOUNDS, TPUS, parse_shape
from podyard_shared.wording import counted

RESTARTS = 3
_STEPS, _SHORT_STEPS = 100, 8
#: The least time for a step of the job that is restarted, which must not reach its end.
_SLOW_STEP_S = 0.5
_POLL_S = 0.1

#: The metrics of each step.
History = dict[int, dict[str, float | None]]


class Size(NamedTuple):
    """The whole of a pod or a part of it: its name in the report, and a job's `[resources]`."""

    name: str
    resources: dict[str, Any]


class _Failed(Exception):
    """A check did not pass. The message says why, and names the job."""


async def pods_on_map(client: AsyncClient) -> dict[str, list[MappedHost]]:
    """The hosts of each pod, without those that are lost."""
    pods: dict[str, list[MappedHost]] = {}
    cursor: int | None = 0
    while cursor is not None:
        page = await client.request("map", GetMap(cursor), MapPage)
        cursor = page.cursor
        for host in page.hosts:
            if host.state != "lost":
                pods.setdefault(host.info.pod, []).append(host)
    return pods


def sizes_of(hosts: Sequence[HostInfo]) -> tuple[Size, list[Size]]:
    """The whole pod, and one part of each shape that a job could be given."""
    info, tpu = hosts[0], TPUS.get(hosts[0].kind)
    if not (tpu and info.pod_topology):
        parts = [Size("one host", {"workers": 1})] * (len(hosts) > 1)
        one_chip = {"workers": 1, "devices_per_worker": info.devices_per_chip}
        parts += [Size("one chip", one_chip)] * (info.chips > 1)
        return Size(counted(len(hosts), "host"), {"workers": len(hosts)}), parts
    pod = parse_shape(info.pod_topology)
    shapes = {CHIP_BOUNDS[chips] for chips in tpu.parts} | {
        shape
        for shape in tpu.shapes
        if prod(shape) >= info.chips
        if not tpu.cubes or prod(shape) <= LARGEST_3D_PART_CHIPS
        if all(side <= most for side, most in zip(shape, pod, strict=True))
    }
    names = [tpu.format(shape) for shape in sorted(shapes, key=prod) if prod(shape) < prod(pod)]
    whole = Size(info.pod_topology, {"topology": info.pod_topology})
    return whole, [Size(name, {"topology": name}) for name in names]


def settings_for(info: HostInfo, findings: Sequence[Finding]) -> dict[str, Any] | None:
    """The pod's entry for the topology file; `None` if the checks decide nothing."""
    status = {finding.check: finding.status for finding in findings}
    if info.kind not in TPUS or status.get("parts") not in ("ok", "failed"):
        return None
    return {"name": info.pod, "whole_pod_only": not status["parts"] == status["bits"] == "ok"}


class PodDoctor:
    """Runs the checks on one pod. No wait is longer than `timeout`, and no job outlives them."""

    def __init__(
        self, client: AsyncClient, hosts: Sequence[MappedHost], timeout: float, storage: str | None
    ) -> None:
        self._client, self._hosts, self._timeout, self._storage = client, hosts, timeout, storage
        infos = [host.info for host in hosts]
        self._whole, self._parts = sizes_of(infos)
        devices = sum(info.chips * info.devices_per_chip for info in infos)
        self._partitions = 1 << (devices - 1).bit_length()
        self._workdir = ""
        self._reference: History = {}
        #: The history of each part that has run, by its size and job.
        self._of_parts: dict[str, History] = {}
        #: Every job that was submitted.
        self.jobs: list[str] = []

    async def examine(self) -> AsyncIterator[Finding]:
        """Yields each finding as soon as it is known."""
        checks: dict[str, Callable[[], Coroutine[Any, Any, Finding]]] = {
            "whole": self._check_whole,
            "restarts": self._check_restarts,
            "checkpoint": self._check_checkpoint,
            "parts": self._check_parts,
            "bits": self._check_bits,
        }
        with tempfile.TemporaryDirectory() as self._workdir:
            source = resources.files("podyard_executor").joinpath("tools/pod_trial.py")
            Path(self._workdir, "pod_trial.py").write_bytes(source.read_bytes())
            for name, check in checks.items():
                if name == "whole" or self._reference:
                    yield await self._run(name, check)
                else:
                    yield Finding(name, "skipped", "nothing has run on the whole pod")

    async def _run(self, name: str, check: Callable[[], Coroutine[Any, Any, Finding]]) -> Finding:
        earlier = len(self.jobs)
        try:
            return await check()
        except (_Failed, PodyardError, InvalidInput) as error:
            return Finding(name, "failed", str(error))
        finally:
            for job in self.jobs[earlier:]:
                with contextlib.suppress(PodyardError):  # Most have ended.
                    await self._client.cancel(job)

    async def _check_whole(self) -> Finding:
        if down := [f"{h.info.name}: {h.reason}" for h in self._hosts if not h.usable]:
            raise _Failed("\n".join([f"{counted(len(down), 'host')} can take no job", *down[:5]]))
        job = await self._submit("whole", self._whole, _STEPS)
        history = await self._history_when_done(job, _STEPS)
        first, last = history[min(history)]["loss"], history[max(history)]["loss"]
        if first is None or last is None or not last < first:
            raise _Failed(f"job {job}: the loss went from {first} to {last}, and should fall")
        self._reference = history
        found = f"{_STEPS} steps on {self._whole.name}; the loss fell from {first:.3g}"
        return Finding("whole", "ok", f"{found} to {last:.3g}")

    async def _check_restarts(self) -> Finding:
        """Pauses and resumes a job, and then cancels it, so the next check starts after a kill."""
        partition_s = _SLOW_STEP_S * len(self._hosts) / self._partitions
        job = await self._submit("restarts", self._whole, _STEPS, partition_s=partition_s)
        status, seconds = await self._stepping(job, 0), []
        for _ in range(RESTARTS):
            await self._client.pause(job)
            paused = await self._until(job, "pause", lambda status: status.state == "paused")
            began = time.monotonic()
            await self._client.resume(job)
            status = await self._stepping(job, paused.step)
            seconds.append(time.monotonic() - began)
        await self._client.cancel(job)
        await self._until(job, "end", lambda status: status.ended_at is not None)
        _expect_generations(status, RESTARTS + 1)
        self._compare(f"job {job}", await self._history(job, paused.step + 1))
        found = f"{counted(RESTARTS, 'restart')}, with the same bits"
        took = f"a median of {statistics.median(seconds):.1f} s, and at most {max(seconds):.1f} s"
        return Finding("restarts", "ok", f"{found}; from resume to a step, {took}")

    async def _check_checkpoint(self) -> Finding:
        folder = {"dir": self._storage} if self._storage else {}
        half = _SHORT_STEPS // 2
        writer = await self._submit("save", self._whole, half, folder)
        await self._history_when_done(writer, half)
        if (path := (await self._client.status(writer)).checkpoint) is None:
            raise _Failed(f"job {writer} left no checkpoint")
        reader = await self._submit(
            "restore", self._whole, _SHORT_STEPS, folder | {"resume_from": path}
        )
        self._compare(f"job {reader}", await self._history_when_done(reader, _SHORT_STEPS))
        return Finding("checkpoint", "ok", f"another job went on from {path} with the same bits")

    async def _check_parts(self) -> Finding:
        """Submits all the shapes at once, so that those which fit run side by side."""
        if not self._parts:
            return Finding("parts", "skipped", "the pod has no parts")
        for size in self._parts:
            estimate = await self._client.estimate(self._spec("part", size, _SHORT_STEPS))
            if "can never fit" in estimate.reason:
                return Finding("parts", "skipped", f"{size.name} {estimate.reason}")
        jobs = {size.name: await self._submit("part", size, _SHORT_STEPS) for size in self._parts}
        failures = []
        for name, job in jobs.items():
            try:
                history = await self._history_when_done(job, _SHORT_STEPS)
                self._of_parts[f"{name} (job {job})"] = history
            except _Failed as error:
                failures.append(f"{name}: {error}")
        if failures:
            raise _Failed("\n".join(failures))
        return Finding("parts", "ok", f"a job ran on each of {', '.join(jobs)}")

    async def _check_bits(self) -> Finding:
        if not self._of_parts:
            return Finding("bits", "skipped", "nothing has run at a second size")
        for name, history in self._of_parts.items():
            self._compare(name, history)
        sizes = counted(len(self._of_parts) + 1, "size")
        return Finding("bits", "ok", f"the same for {_SHORT_STEPS} steps at {sizes}")

    def _compare(self, name: str, history: History) -> None:
        for step, metrics in sorted(history.items()):
            if metrics != (expected := self._reference.get(step)):
                raise _Failed(
                    f"{name} has {metrics} at step {step}, and the whole pod had {expected}"
                )

    def _spec(self, name: str, size: Size, steps: int, **params: float) -> dict[str, Any]:
        pod = self._hosts[0].info.pod
        return {
            "name": f"doctor-{name}",
            "program": "pod_trial:program",
            "workdir": self._workdir,
            "steps": steps,
            "params": {"partitions": self._partitions, **params},
            "resources": size.resources | {"pod": pod, "try_parts": size is not self._whole},
        }

    async def _submit(
        self,
        name: str,
        size: Size,
        steps: int,
        checkpoint: dict[str, str] | None = None,
        **params: float,
    ) -> str:
        spec = self._spec(name, size, steps, **params) | {"checkpoint": checkpoint or {}}
        self.jobs.append(job := await self._client.submit(spec))
        return job

    async def _stepping(self, job: str, after: int) -> JobStatus:
        return await self._until(
            job, "take a step", lambda status: status.state == "running" and status.step > after
        )

    async def _history_when_done(self, job: str, steps: int) -> History:
        status = await self._until(job, "complete", lambda status: status.state == "completed")
        _expect_generations(status, 1)
        return await self._history(job, steps)

    async def _history(self, job: str, last_step: int) -> History:
        """The job's history, which may reach the bus a little after its status."""
        deadline = time.monotonic() + self._timeout
        while True:
            history = {row["step"]: row["metrics"] for row in await self._client.history(job)}
            if last_step in history:
                return history
            if time.monotonic() > deadline:
                raise _Failed(f"job {job} reported no metrics for step {last_step}")
            await asyncio.sleep(_POLL_S)

    async def _until(self, job: str, what: str, is_met: Callable[[JobStatus], bool]) -> JobStatus:
        deadline = time.monotonic() + self._timeout
        while not is_met(status := await self._client.status(job)):
            state = ": ".join(filter(None, (status.state, status.reason)))
            if status.ended_at is not None:
                raise _Failed(f"job {job} {state}")
            if time.monotonic() > deadline:
                waited = format_duration(self._timeout)
                raise _Failed(f"job {job} did not {what} in {waited}; it is {state}")
            await asyncio.sleep(_POLL_S)
        return status


def _expect_generations(status: JobStatus, expected: int) -> None:
    """Podyard recovers from a failed start, which would otherwise pass for a good one."""
    if status.generation > expected:
        starts = f"took {status.generation} starts in place of {expected}"
        raise _Failed(f"job {status.job_id} {starts}; see `podyard events {status.job_id}`")
