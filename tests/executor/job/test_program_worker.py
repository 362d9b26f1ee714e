"""How a worker's end is told, when an order and a death cross."""

import asyncio
import os
import signal

import pytest

from podyard_executor.common.protocol import Context, Launch
from podyard_executor.job.commands.command_worker import CommandWorker, ScriptServices
from podyard_executor.job.commands.fast_restart import ScriptTemplate
from podyard_executor.job.program_worker import ProgramWorker
from podyard_executor.processes.process_tree import ProcessSetup
from podyard_executor.processes.templates import Template
from podyard_proto.hosts import Generation, Member, Peer, WorkerReport
from podyard_proto.inventory import Share
from podyard_proto.job import JobSpec
from support import eventually, free_port, is_gone, wait_until


class Unread:
    def line(self, *_):
        pass

    def store_spare_rows(self):
        pass


@pytest.fixture(params=["command", "program"])
async def running(request, tmp_path):
    """Rank 1 of two, which waits for a rank 0 that never comes, and the task of its exit."""
    members = tuple(Member(Share(host, (0,)), Peer(host, "127.0.0.1", 0)) for host in "ab")
    generation = Generation(1, members, free_port())
    setup, template = ProcessSetup(tmp_path, dict(os.environ)), None
    if request.param == "command":
        spec = JobSpec(command=("sleep", "600"))
        worker = CommandWorker(spec, generation, 1, Unread(), lambda: None)
        context = Context("j", spec, "b", "token", (), str(tmp_path))
        services = ScriptServices(lambda: context, print, print, print)
        run = worker.run(setup, {}, services, ScriptTemplate(spec.command, tmp_path), context)
    else:
        spec = JobSpec(program="never:imported", steps=1)
        context = Context("j", spec, "b", "token", (), str(tmp_path))
        template = await Template.start(context, setup, Unread().line, program=False)
        worker = ProgramWorker(spec, generation, 1, Unread(), lambda: None)
        run = worker.run(template, lambda: Launch(generation, 1, {}, (), 0), print, print)
    task = asyncio.create_task(run)
    await eventually(lambda: worker.report().pid)
    yield worker, task
    worker.kill()
    worker.finish(await task)
    if template:
        await template.close()


async def test_a_worker_that_is_killed_by_order_was_stopped(running):
    worker, exit = running
    worker.end("kill")
    assert (await exit).kind == "stopped"


async def test_a_worker_that_was_dead_before_the_order_was_killed(running):
    worker, exit = running
    os.kill(pid := worker.report().pid, signal.SIGKILL)
    wait_until(lambda: is_gone(pid))  # This holds up the event loop, so the exit is still unread.
    worker.end("kill")
    assert (await exit).kind == "killed"


@pytest.mark.parametrize("running", ["program"], indirect=True)
async def test_a_worker_outlasts_its_grace_only_while_it_is_saving(running, monkeypatch):
    worker, exit = running
    looks = []

    def report():
        looks.append("saving" if len(looks) < 2 else "computing")
        return WorkerReport(1, phase=looks[-1])

    monkeypatch.setattr(ProgramWorker, "_grace_s", 0)
    monkeypatch.setattr(worker, "report", report)
    monkeypatch.setattr(worker._child, "send", lambda _: None)  # It would obey at once.
    worker.end("stop")
    assert (await exit).kind == "stopped"
    assert looks == ["saving", "saving", "computing"]
