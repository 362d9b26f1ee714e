"""The checks of `podyard doctor`. Each does the real thing, as an executor or a job would."""

import asyncio
import json
import os
import shutil
import socket
import time
from collections.abc import AsyncIterator
from datetime import datetime
from typing import Literal

from nats.aio.client import Client as Bus

from podyard.client.address import find_url
from podyard.client.connection import Connection
from podyard.errors import PodyardError
from podyard.local.nats_server import MAINTAINED, OLDEST
from podyard_executor.common.tool_messages import SelftestReport
from podyard_executor.hardware import Hardware
from podyard_executor.processes.process_tree import job_environment
from podyard_executor.processes.tool_process import NoAnswer, ToolProcess
from podyard_executor.workspace.job_variables import gang_variables
from podyard_proto import subjects
from podyard_proto.base import Value
from podyard_proto.bundle_reads import ReadBundle
from podyard_proto.host_verbs import HostList, Hosts
from podyard_proto.hosts import Generation, Member, Peer
from podyard_proto.inventory import Geometry, HostInfo, Share
from podyard_proto.job import JobSpec
from podyard_proto.job_verbs import QueueList, Queues
from podyard_proto.layout_verbs import GetMap, MapPage
from podyard_shared import bus, storage
from podyard_shared.bus.login import redact
from podyard_shared.topology.accelerators import CHIP_BOUNDS, TPUS
from podyard_shared.wording import counted

Status = Literal["ok", "warning", "failed", "skipped"]

_BUS_TIMEOUT_S = 3.0
#: No deadline depends on two clocks, but a gang's exits and logs are sorted by their hosts' clocks.
_SKEW_WARNING_S, _SKEW_FAILURE_S = 0.5, 30.0
_STORAGE_TIMEOUT_S = 120.0
_LOW_DISK_BYTES = 2**30


class Finding(Value, frozen=True):
    """The result of one check: a line of the doctor's report."""

    check: str
    status: Status
    detail: str


async def examine(
    hardware: Hardware, url: str | None, folder: str, timeout: float
) -> AsyncIterator[Finding]:
    """Runs every check, and yields each finding as soon as it is known."""
    yield check_devices(hardware)
    for finding in await check_cluster(url):
        yield finding
    yield await check_storage(folder)
    yield await check_collective(hardware, timeout)


def check_devices(hardware: Hardware) -> Finding:
    """Describes the devices that an executor would offer, with its warnings."""
    info = hardware.info
    count = info.chips * info.devices_per_chip
    found = counted(count, f"{info.device_name or info.kind} device")
    found += ", emulated" * info.emulated
    if info.platform != "cpu":
        found += f" of {info.device_memory_gb:g} GiB"
    if info.pod_topology:
        place = f"at {list(info.coordinates)}" if info.coordinates else "not yet measured"
        found += f", in the {info.pod_topology} pod {info.pod}, {place}"
    status: Status = "warning" if hardware.warnings else "ok"
    return Finding("devices", status, "\n".join([found, *hardware.warnings]))


async def check_cluster(url: str | None) -> list[Finding]:
    """Sees that the bus and the control services answer, and compares clocks with the bus."""
    no_clock = Finding("clock", "skipped", "there is no bus to compare it with")
    if (url := find_url(url)) is None:
        return [Finding("bus", "skipped", "no cluster: give --url or PODYARD_URL"), no_clock]
    try:
        async with Connection(url, timeout=_BUS_TIMEOUT_S) as connection:
            version = (await connection.bus()).connected_server_version
            return [
                await _check_services(connection, url),
                check_version(version.major, version.minor, version.patch),
                await _check_clock(await connection.bus()),
            ]
    except (PodyardError, *bus.BUS_ERRORS) as error:
        return [Finding("bus", "failed", str(error) or "it stopped answering"), no_clock]


async def _check_services(connection: Connection, url: str) -> Finding:
    client, began = await connection.bus(), time.perf_counter()
    await client.flush(round(_BUS_TIMEOUT_S))
    found = f"{redact(url)} answers in {(time.perf_counter() - began) * 1000:.1f} ms"
    replies = await asyncio.gather(
        connection.request("queue", Queues(), QueueList),
        connection.request("map", GetMap(), MapPage),
        connection.request("hosts", Hosts(), HostList),
        return_exceptions=True,
    )
    if all(isinstance(reply, PodyardError) and reply.code == "forbidden" for reply in replies):
        return await _check_as_host(client, connection.user, found)
    if troubles := [str(reply) for reply in replies if isinstance(reply, BaseException)]:
        return Finding("bus", "failed", "\n".join([found, *troubles]))
    return Finding("bus", "ok", f"{found}, and so do all three services")


async def _check_as_host(client: Bus, host: str, found: str) -> Finding:
    """A host's key may ask for nothing but a bundle. Any answer shows that membership hears it."""
    request = bus.encode(ReadBundle(host, "0" * 64))
    try:
        await client.request(subjects.bundle(host), request, timeout=_BUS_TIMEOUT_S)
    except bus.BUS_ERRORS:
        cause = f"the membership service is not running, or this is not the key of {host}"
        return Finding("bus", "failed", f"{found}\n{cause}")
    return Finding("bus", "ok", f"{found}, and so does membership, to the key of host {host}")


def check_version(major: int, minor: int, patch: int) -> Finding:
    """Judges the version of the NATS server."""
    found, wanted = f"nats-server {major}.{minor}.{patch}", "{}.{} or newer".format(*MAINTAINED)
    if (major, minor) < OLDEST:
        return Finding("nats", "failed", f"{found} cannot sync each write; upgrade to {wanted}")
    if (major, minor) < MAINTAINED:
        advice = f"is no longer supported by its makers, and gets no fixes; deploy {wanted}"
        return Finding("nats", "warning", f"{found} {advice}")
    return Finding("nats", "ok", found)


async def _check_clock(client: Bus) -> Finding:
    before = time.time()
    try:
        subject = f"$JS.API.STREAM.INFO.{subjects.OUTPUT_STREAM}"
        reply = await client.request(subject, b"", timeout=_BUS_TIMEOUT_S)
        theirs = datetime.fromisoformat(json.loads(reply.data)["ts"]).timestamp()
    except (*bus.BUS_ERRORS, KeyError, ValueError):
        return Finding("clock", "skipped", "the bus does not tell this user its time")
    return compare_clocks(before, theirs, time.time())


def compare_clocks(before: float, theirs: float, after: float) -> Finding:
    """The server read its clock between our two readings, so only a time outside them is skew."""
    skew = max(before - theirs, theirs - after, 0)
    if skew < _SKEW_WARNING_S:
        within = max(after - theirs, theirs - before)
        return Finding("clock", "ok", f"within {within * 1000:.1f} ms of the bus server's")
    side = "ahead of" if theirs < before else "behind"
    status: Status = "warning" if skew < _SKEW_FAILURE_S else "failed"
    return Finding("clock", status, f"{skew:.1f} s {side} the bus server's; run NTP on both")


async def check_storage(root: str) -> Finding:
    """Writes a small checkpoint, reads it back and removes it, as a job does at its start."""
    path = {"PYTHONPATH": job_environment(os.environ, {})["PYTHONPATH"]}
    child = ToolProcess[str]("storage_trial", str, path)
    try:
        failure = await child.ask(root, _STORAGE_TIMEOUT_S)
    except NoAnswer as error:
        failure = str(error)
    finally:
        await child.close()
    if failure:
        return Finding("storage", "failed", f"cannot use {root}: {failure}")
    place = str(storage.locate(root))
    if storage.is_url(root):
        return Finding("storage", "ok", f"{place} takes checkpoints")
    free = shutil.disk_usage(place).free
    status: Status = "warning" if free < _LOW_DISK_BYTES else "ok"
    return Finding("storage", status, f"{place} takes checkpoints; {free / 2**30:,.1f} GiB free")


async def check_collective(hardware: Hardware, timeout: float) -> Finding:
    """Runs the `selftest` tool on all of this host's devices, unless they are in use."""
    info = hardware.info
    share = Share(info.name, tuple(range(info.chips)))
    if holders := await asyncio.to_thread(hardware.holders, share):
        return Finding("collective", "skipped", f"process {holders[0]} is using the chips")
    if hardware.earlier_users:
        return Finding(
            "collective", "skipped", f"process {min(hardware.earlier_users)} is using a GPU"
        )
    try:
        generation = _local_generation(info, share)
    except OSError as error:
        return Finding("collective", "failed", f"cannot listen on {info.address}: {error.strerror}")
    children = [
        ToolProcess[SelftestReport](
            "selftest",
            SelftestReport,
            {"PYTHONPATH": job_environment(os.environ, {})["PYTHONPATH"]}
            | {"PODYARD_ADDRESS": info.address}
            | gang_variables(generation, rank)
            | hardware.environment(generation, rank, JobSpec(program="doctor:collective")),
        )
        for rank in range(len(generation.members))
    ]
    asked = [asyncio.create_task(child.ask(generation, timeout)) for child in children]
    try:
        result, *_ = await asyncio.gather(*asked)
    except NoAnswer as error:
        return Finding("collective", "failed", str(error))
    finally:
        await bus.cancel(*asked)
        await asyncio.gather(*(child.close() for child in children))
    among = counted(result.devices, "device")
    among += f" of {len(children)} processes" * (len(children) > 1)
    return Finding(
        "collective",
        "ok",
        f"added {result.bytes / 2**20:g} MiB over {among}, exactly, "
        f"in {result.seconds * 1000:.1f} ms",
    )


def _local_generation(info: HostInfo, share: Share) -> Generation:
    """A generation on this host alone.

    A chip has one owner, so accelerators get one worker. A CPU gets two, to try the network too.
    """
    family = socket.AF_INET6 if ":" in info.address else socket.AF_INET
    with socket.socket(family) as probe:
        probe.bind((info.address, 0))
        port = probe.getsockname()[1]
    geometry = Geometry()
    if info.platform == "tpu":
        tpu, block = TPUS[info.kind], CHIP_BOUNDS.get(info.chips, (1, info.chips, 1))
        geometry = Geometry(
            "mesh",
            block[: 3 if tpu.cubes else 2],
            slices=1,
            accelerator_type=tpu.accelerator_type(block),
            chip_bounds=block,
        )
    member = Member(share, Peer(info.name, info.address, 0))
    return Generation(1, (member,) * (2 if info.platform == "cpu" else 1), port, geometry)
