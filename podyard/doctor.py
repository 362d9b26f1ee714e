"""The checks of `podyard doctor`. Each does the real thing, as an executor or a job would."""

import asyncio
import json
import os
import secrets
import shutil
import socket
import time
from collections.abc import AsyncIterator
from datetime import datetime
from typing import Literal

import msgspec
from nats.aio.client import Client as Bus

from podyard.client.address import find_url
from podyard.client.connection import Connection
from podyard.errors import PodyardError
from podyard_executor.common import checkpoint_paths
from podyard_executor.hardware import Hardware
from podyard_executor.processes.guarded import job_environment
from podyard_executor.processes.tool_process import NoAnswer, ToolProcess
from podyard_executor.workspace.preparation import gang_variables
from podyard_proto import subjects
from podyard_proto.base import Value
from podyard_proto.host_verbs import HostList, Hosts
from podyard_proto.hosts import Generation, Member, Peer
from podyard_proto.inventory import Geometry, HostInfo, Share
from podyard_proto.job import JobSpec
from podyard_proto.job_verbs import QueueList, Queues
from podyard_proto.layout_verbs import GetMap, MapPage
from podyard_shared import bus
from podyard_shared.bus.login import redact
from podyard_shared.topology.accelerators import CHIP_BOUNDS, TPUS

Verdict = Literal["ok", "warning", "failed", "skipped"]

_ANSWER_S = 3.0
#: Deadlines are each service's own, but the order of a gang's exits and logs is by hosts' clocks.
_SKEW_WARNING_S, _SKEW_FAILURE_S = 0.5, 30.0
_TEST_BYTES = 8 * 2**20
_LITTLE_ROOM = 2**30


class Finding(Value, frozen=True):
    check: str
    status: Verdict
    detail: str


async def examine(
    hardware: Hardware, url: str | None, storage: str, timeout: float
) -> AsyncIterator[Finding]:
    yield devices(hardware)
    for finding in await cluster(url):
        yield finding
    yield await asyncio.to_thread(folder, storage)
    yield await collective(hardware, timeout)


def devices(hardware: Hardware) -> Finding:
    info = hardware.info
    count = info.chips * info.devices_per_chip
    found = f"{count} {info.device_name or info.kind} device{'s' * (count > 1)}"
    found += ", emulated" * info.emulated
    if info.platform != "cpu":
        found += f" of {info.device_memory_gb:g} GiB"
    if info.pod_topology:
        place = f"at {list(info.coordinates)}" if info.coordinates else "not yet measured"
        found += f", in the {info.pod_topology} pod {info.pod}, {place}"
    status: Verdict = "warning" if hardware.warnings else "ok"
    return Finding("devices", status, "\n".join([found, *hardware.warnings]))


async def cluster(url: str | None) -> list[Finding]:
    unasked = Finding("clock", "skipped", "there is no bus to compare it with")
    if (url := find_url(url)) is None:
        return [Finding("bus", "skipped", "no cluster: give --url or PODYARD_URL"), unasked]
    try:
        async with Connection(url, timeout=_ANSWER_S) as connection:
            return [await _services(connection, url), await _clock(await connection.bus())]
    except (PodyardError, *bus.BUS_ERRORS) as error:
        return [Finding("bus", "failed", str(error) or "it stopped answering"), unasked]


async def _services(connection: Connection, url: str) -> Finding:
    client, began = await connection.bus(), time.perf_counter()
    await client.flush(round(_ANSWER_S))
    found = f"{redact(url)} answers in {(time.perf_counter() - began) * 1000:.1f} ms"
    replies = await asyncio.gather(
        connection.request("queue", Queues(), QueueList),
        connection.request("map", GetMap(), MapPage),
        connection.request("hosts", Hosts(), HostList),
        return_exceptions=True,
    )
    if troubles := [str(reply) for reply in replies if isinstance(reply, BaseException)]:
        return Finding("bus", "failed", "\n".join([found, *troubles]))
    return Finding("bus", "ok", f"{found}, and so do all three services")


async def _clock(client: Bus) -> Finding:
    before = time.time()
    try:
        subject = f"$JS.API.STREAM.INFO.{subjects.OUTPUT_STREAM}"
        reply = await client.request(subject, b"", timeout=_ANSWER_S)
        theirs = datetime.fromisoformat(json.loads(reply.data)["ts"]).timestamp()
    except (*bus.BUS_ERRORS, KeyError, ValueError):
        return Finding("clock", "skipped", "the bus does not tell this user its time")
    return compare_clocks(before, theirs, time.time())


def compare_clocks(before: float, theirs: float, after: float) -> Finding:
    """The server read its clock between our two readings; only what lies outside them is sure."""
    skew = max(before - theirs, theirs - after, 0)
    if skew < _SKEW_WARNING_S:
        within = max(after - theirs, theirs - before)
        return Finding("clock", "ok", f"within {within * 1000:.1f} ms of the bus server's")
    side = "ahead of" if theirs < before else "behind"
    status: Verdict = "warning" if skew < _SKEW_FAILURE_S else "failed"
    return Finding("clock", status, f"{skew:.1f} s {side} the bus server's; run NTP on both")


def folder(root: str) -> Finding:
    """Writes, renames and reads a file, which is what a checkpoint takes."""
    data = secrets.token_bytes(_TEST_BYTES)
    try:
        place = checkpoint_paths.locate(root)
        draft, final = (place / f".doctor-{secrets.token_hex(8)}" for _ in range(2))
        place.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(data)
            draft.rename(final)
            is_same = final.read_bytes() == data
        finally:
            draft.unlink(missing_ok=True)
            final.unlink(missing_ok=True)
    except Exception as error:  # Each kind of storage has errors of its own.
        return Finding("storage", "failed", f"cannot use {root}: {error}")
    if not is_same:
        return Finding("storage", "failed", f"{place} gives back other bytes than were written")
    if "://" in root:
        return Finding("storage", "ok", f"{place} takes checkpoints")
    free = shutil.disk_usage(place).free
    status: Verdict = "warning" if free < _LITTLE_ROOM else "ok"
    return Finding("storage", status, f"{place} takes checkpoints; {free / 2**30:,.1f} GiB free")


async def collective(hardware: Hardware, timeout: float) -> Finding:
    info = hardware.info
    share = Share(info.name, tuple(range(info.chips)))
    if holders := await asyncio.to_thread(hardware.holders, share):
        return Finding("collective", "skipped", f"process {holders[0]} is using the chips")
    if hardware.residents:
        return Finding("collective", "skipped", f"process {min(hardware.residents)} is using a GPU")
    try:
        generation = _alone(info, share)
    except OSError as error:
        return Finding("collective", "failed", f"cannot listen on {info.address}: {error.strerror}")
    children = [
        ToolProcess(
            "selftest",
            {"PYTHONPATH": job_environment(os.environ, {})["PYTHONPATH"]}
            | {"PODYARD_ADDRESS": info.address}
            | gang_variables(generation, rank)
            | hardware.environment(generation, rank, JobSpec(program="doctor:collective")),
        )
        for rank in range(len(generation.members))
    ]
    asked = [asyncio.create_task(c.ask(msgspec.to_builtins(generation), timeout)) for c in children]
    try:
        result, *_ = await asyncio.gather(*asked)
    except NoAnswer as error:
        return Finding("collective", "failed", str(error))
    finally:
        await bus.cancel(*asked)
        await asyncio.gather(*(child.close() for child in children))
    among = f"{result['devices']} device{'s' * (result['devices'] > 1)}"
    among += f" of {len(children)} processes" * (len(children) > 1)
    return Finding(
        "collective",
        "ok",
        f"added {result['bytes'] / 2**20:g} MiB over {among}, exactly, "
        f"in {result['seconds'] * 1000:.1f} ms",
    )


def _alone(info: HostInfo, share: Share) -> Generation:
    """This host by itself. A chip has one owner; CPUs get two workers, to try the network too."""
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
