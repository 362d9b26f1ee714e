"""The real shell around a small core, in the test's own event loop."""

import asyncio
import contextlib
import urllib.request

import msgspec

from podyard_proto import subjects
from podyard_proto.job_verbs import Accepted, Scale, Status
from podyard_proto.layout import Released
from podyard_proto.scheduler import Advised, Scaled
from podyard_shared import bus
from podyard_shared.shell.core import Command, Turn
from podyard_shared.shell.main import Shell
from podyard_shared.shell.service import Service
from support.ports import free_port
from support.waiting import eventually


class Tally(msgspec.Struct):
    numbers: list[int] = []
    #: The jobs named by the events that it has heard from layout.
    heard: list[str] = []


class TallyCore:
    """`scale` stores a number, and `status` answers with how many there are."""

    def __init__(self, state):
        self.state = state or Tally()
        self.replayed = 0

    def apply(self, event):
        self.replayed += 1
        self._apply(event)

    def _apply(self, event):
        if isinstance(event, Scaled):
            self.state.numbers.append(event.workers)
        else:
            self.state.heard.append(event.job_id)

    def decide(self, messages, now):
        turn = Turn()
        for message in messages:
            match message:
                case Command(request=Scale(job_id, number)):
                    turn.events.append(Scaled(job_id, number))
                    self._apply(turn.events[-1])
                case Released(job_id):
                    turn.events.append(Advised(job_id, ""))
                    self._apply(turn.events[-1])
            if isinstance(message, Command):
                turn.reply(message, Accepted(str(len(self.state.numbers))))
        return turn


def tally(state=None):
    core = TallyCore(state)
    verbs = {"scale": Scale, "status": Status}
    return Service(
        "scheduler",
        core,
        ("layout",),
        verbs,
        state=lambda: core.state,
        rebuild=tally,
        refuses_unknown_verbs=True,
        adjusts_streams=True,
    )


class Running:
    def __init__(self, url, service, config):
        self.shell, self.port = Shell(service, config), free_port()
        self.task = asyncio.create_task(self.shell.serve(url, f"127.0.0.1:{self.port}"))

    @property
    def core(self):
        return self.shell.service.core

    async def until(self, condition):
        await eventually(lambda: (self.task.done() and self.task.result()) or condition())

    async def scrape(self):
        return await asyncio.to_thread(scrape, self.port)

    async def stop(self):
        await bus.cancel(self.task)


def scrape(port, path="/metrics"):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}{path}", timeout=10) as reply:
        return reply.read().decode()


@contextlib.asynccontextmanager
async def running(url, service=None, config=None):
    """Entered once it leads or stands by."""
    one = Running(url, service or tally(), config)
    try:
        await one.until(lambda: not one.shell.trouble())
        yield one
    finally:
        await one.stop()


async def ask(client, verb, message, timeout=30):
    reply = await client.request(subjects.command("ada", verb), bus.encode(message), timeout)
    return msgspec.json.decode(reply.data)
