"""One job on one host, with real processes and a real bus. The test plays membership."""

import asyncio
import dataclasses
import os
import sys
from types import SimpleNamespace

import msgspec
import psutil
import pytest
from msgspec.structs import replace

from podyard_executor import hardware
from podyard_executor.job import memory
from podyard_executor.job.hosted import HostedJob, HostResources
from podyard_executor.job.outcome_store import Outcomes
from podyard_executor.settings import ExecutorSettings
from podyard_proto import subjects
from podyard_proto.hosts import Assignment, Generation, Member, Peer
from podyard_proto.inventory import Share
from podyard_proto.job import JobSpec, Resources
from podyard_proto.output import Lines
from podyard_shared import bus
from podyard_shared.bus import streams
from support import eventually, is_gone

SHARE = Share("a", (0,))


@pytest.fixture
async def host(nats_server, tmp_path):
    client = await bus.connect(nats_server.url, name="a")
    await streams.ensure_streams(client.jetstream())
    root, jobs = tmp_path / "host", []
    found = hardware.discover(ExecutorSettings(nats_server.url, "a", root, devices=2))
    outcomes = Outcomes(root / "outcomes")
    resources = HostResources(client, found, root, lambda: None, lambda: asyncio.sleep(0), outcomes)

    async def prepare(script, **fields):
        spec = JobSpec(command=("sh", "-c", script), **fields)
        folder = str(tmp_path / "checkpoints")
        job = HostedJob(resources, Assignment("j-1", "ann", spec, 1, folder, "token", SHARE))
        jobs.append(job)
        await eventually(lambda: job.report().port)
        return job

    async def log():
        stored = streams.scan(client, subjects.OUTPUT_STREAM, 0)
        batches = [msgspec.json.decode(m.data, type=Lines) async for some in stored for m in some]
        return [line.text for batch in batches for line in batch.lines]

    yield SimpleNamespace(root=root, prepare=prepare, log=log)
    for job in jobs:
        job.close()
        await job.task
    await bus.close(client)


def assign(job, **changes):
    job.follow(replace(job.assignment, **changes))


def start(job, number=1):
    members = (Member(SHARE, Peer("a", "127.0.0.1", 0)),)
    assign(job, generation=Generation(number, members, job.report().port), ending=None)


def worker_has(job, field, number=1):
    def value():
        worker = job.report().worker
        return worker and worker.generation == number and getattr(worker, field)

    return eventually(value)


async def test_a_prepared_job_runs_once_it_has_a_generation(host):
    job = await host.prepare("echo $PODYARD_JOB_ID $PODYARD_GENERATION $PODYARD_RANK")
    assert (job.report().worker, job.report().allocation) == (None, 1)
    start(job)
    assert (await worker_has(job, "exit")).kind == "finished"
    assert await host.log() == ["j-1 1 0"], "the log is whole before the exit is reported"


async def test_an_error_is_reported_with_its_output_and_kept_for_the_next_executor(host):
    job = await host.prepare("echo bad $KEY >&2; exit 3", env={"KEY": "a-long-secret"})
    start(job)
    exit = await worker_has(job, "exit")
    assert (exit.kind, exit.detail) == ("error", "exited with code 3\nbad $KEY")
    (kept,) = Outcomes(host.root / "outcomes").complete([])
    assert kept.worker.exit == exit


async def test_a_job_that_cannot_be_prepared_says_why_in_its_exit(host, tmp_path):
    job = await host.prepare("true", workdir=str(tmp_path / "missing"))
    start(job)
    exit = await worker_has(job, "exit")
    assert exit.kind == "fatal" and "missing is not a folder on this host" in exit.detail


async def test_a_stopped_worker_keeps_its_old_allocation_until_it_is_gone(host):
    job = await host.prepare("sleep 600")
    start(job)
    pid = await worker_has(job, "pid")
    assign(job, allocation=2, share=Share("a", (1,)), ending="stop")
    assert job.report().allocation == 1
    assert (await worker_has(job, "exit")).kind == "stopped"
    assert is_gone(pid) and job.report().allocation == 2
    assert Outcomes(host.root / "outcomes").complete([]) == (), "a stop is no outcome"


async def test_a_new_generation_replaces_the_worker_and_a_repeated_one_does_not(host):
    job = await host.prepare("sleep 600")
    start(job)
    first = await worker_has(job, "pid")
    assign(job)
    assert job.worker.ending is None
    start(job, 2)
    assert await worker_has(job, "pid", 2) != first
    assert is_gone(first)


async def test_a_closed_job_leaves_no_process_and_no_files(host):
    job = await host.prepare("setsid sleep 600 & echo $!; wait")
    start(job)
    pid = await worker_has(job, "pid")
    (escaped,) = await eventually(host.log)
    job.close()
    assert job.report().port is None
    await job.task
    assert is_gone(pid) and is_gone(int(escaped))
    assert os.listdir(host.root / "jobs") == []


@pytest.mark.parametrize(("which", "is_frozen"), [(0, False), (1, False), (1, True)])
async def test_no_daemon_outlives_either_process_of_a_warden(host, which, is_frozen):
    job = await host.prepare("env -i setsid sh -c 'echo $$; exec sleep 600' & wait")
    start(job)
    pid = await worker_has(job, "pid")
    (daemon,) = await eventually(host.log)
    wardens = psutil.Process(pid).parents()
    if is_frozen:
        wardens[0].suspend()
        await eventually(lambda: wardens[0].status() == psutil.STATUS_STOPPED)
    wardens[which].kill()
    assert (await worker_has(job, "exit")).kind == "killed"
    assert is_gone(int(daemon))


async def test_a_job_that_is_closed_as_it_starts_does_not_wait_for_itself(host):
    job, others_left = await host.prepare("sleep 600"), asyncio.Event()
    job._host = dataclasses.replace(job._host, wait_for_closing_workers=others_left.wait)
    start(job)
    await eventually(lambda: job.working)
    job.close()
    holds_chips = job.holds_chips
    others_left.set()
    assert not holds_chips


async def test_a_job_over_its_memory_is_warned_and_then_stopped_when_the_host_is_short(host):
    code = "import time; held = b'x' * 2**27; print('full'); time.sleep(600)"
    job = await host.prepare(f'{sys.executable} -c "{code}"', resources=Resources(memory_gb=0.05))
    start(job)
    await eventually(host.log)
    await memory.check([job], offered_gb=1)
    assert "used 0.13 GB, and asked for memory_gb = 0.05" in job.report().warnings["memory"]
    assert job.worker.ending is None
    await memory.check([job], offered_gb=0.1)
    exit = await worker_has(job, "exit")
    assert exit.kind == "error" and "its host ran short of memory: it used 0.13 GB" in exit.detail


async def test_a_job_that_removes_its_own_folder_is_not_the_hosts_fault(host):
    job = await host.prepare('rmdir "$PWD"; exit 1')
    start(job)
    await worker_has(job, "exit")
    start(job, 2)
    assert (await worker_has(job, "exit", 2)).kind == "fatal"
