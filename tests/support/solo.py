"""The real worker loop, as a gang of one on CPU devices of the test's own process."""

import contextlib
import os
import tempfile
import weakref
from pathlib import Path
from unittest import mock

import jax
import msgspec
import numpy as np

from podyard_executor.common.protocol import Context, Launch, Pinned, Unpin, WorkerProgress
from podyard_executor.common.snapshot_slots import SLOTS, Slot, holding
from podyard_executor.worker.checkpoints.writing import write_checkpoint
from podyard_executor.worker.devices.gang import SingleProcessGang
from podyard_executor.worker.forms import registry
from podyard_executor.worker.loop import WorkerLoop
from podyard_executor.worker.reporting.orders import OrderListener
from podyard_executor.worker.reporting.progress import ProgressReporter
from podyard_executor.worker.snapshots.formats import new_snapshotter
from podyard_executor.worker.snapshots.pinned_slots import PinnedSlots
from podyard_executor.worker.state.arrays import ProgramState
from podyard_proto.hosts import Cut, Generation, Member, Peer, Source
from podyard_proto.inventory import Share
from podyard_proto.job import JobSpec

with contextlib.suppress(RuntimeError):  # Tests are imported before any of them opens the backend.
    jax.config.update("jax_num_cpu_devices", 4)

PEER = Peer("solo", "127.0.0.1", 0)
MEMBERS = (Member(Share("solo", (0,)), PEER),)


def plan_of(program, seed=0):
    return registry.make_plan(program, seed)


class SoloGang(SingleProcessGang):
    """One worker, with only the first few of this process's devices."""

    def __init__(self, devices=1):
        super().__init__()
        self.peers = [PEER]
        self.devices = self.local = self.devices[:devices]
        assert len(self.devices) == devices


class Inbox:
    """Stands in for a worker's `Channel`, and keeps what the executor would have received."""

    def __init__(self, on_pinned=lambda slot: None):
        self.messages, self._on_pinned = [], on_pinned

    def send(self, message):
        self.messages.append(msgspec.json.decode(msgspec.json.encode(message), type=type(message)))
        if isinstance(message, Pinned):
            self._on_pinned(message.slot)

    def of(self, kind):
        return [message for message in self.messages if isinstance(message, kind)]


class Solo:
    """A job with one worker. The test plays its executor and membership."""

    def __init__(self, program, folder, steps=None, devices=1, **spec):
        self.plan = plan_of(program)
        self.steps = self.plan.steps or steps
        self.spec = JobSpec(program="solo:program", steps=steps, **{"tensorboard": False} | spec)
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        executables = self.folder / "executables"
        executables.mkdir()
        self.slots = [Slot.create() for _ in range(SLOTS)]
        fds = tuple(slot.fd for slot in self.slots)
        self.context = Context("j-solo", self.spec, "solo", "token", fds, str(executables))
        self.inbox = Inbox(self._on_pinned)
        #: The step of each checkpoint that the worker has asked for.
        self.checkpoints = []
        #: Unless a test sets this, each checkpoint counts as written at once.
        self.storage_is_stuck = False
        self.generation = 0
        weakref.finalize(self, _close, fds)
        self.launch(devices)

    @property
    def runner(self):
        return self.loop.runner

    @property
    def state(self):
        """A copy of the live state."""
        live = self.loop.state
        return ProgramState(live.step, live.manifest, [np.array(array) for array in live.arrays])

    @property
    def bits(self):
        return [array.tobytes() for array in self.state.arrays]

    @property
    def report(self):
        """A progress report as of now."""
        self.progress.send()
        return self.inbox.of(WorkerProgress)[-1]

    @property
    def history(self):
        return [row.metrics for row in self._rows()]

    @property
    def outcomes(self):
        return [row.outcome for row in self._rows()]

    def run(self, until=None):
        """Take steps, and leave the generation running. `loop.run()` would also end it."""
        for _ in range(self.loop.state.step, until or self.steps):
            self.loop.take_step()
        if self.loop.launched > self.loop.finished:
            self.loop.settle()
        self.snapshotter.wait_until_sealed()
        return self

    def recover(self, devices, state=None):
        """Start a new generation from a snapshot: of `state`, or else of the live state."""
        state = state or self.loop.state
        self.snapshotter.ensure(state)
        part = self.slots[holding(self.slots, state.step)].part
        cut = part and Cut(part.generation, ((PEER,),))
        return self.launch(devices, Source(state.step, () if cut else (PEER,), cut=cut))

    def save(self):
        path = self.folder / f"step-{self.loop.state.step:08d}-g1-solo"
        write_checkpoint(str(path), self.state)
        return path

    def launch(self, devices=1, source=None, checkpoint_age_s=0):
        """Start the next generation, with no thread that could end the test's process."""
        if self.generation:
            self.snapshotter.wait_until_sealed()
            self.progress.send()
        self.generation += 1
        generation = Generation(self.generation, MEMBERS, 0, source=source)
        launch, gang = Launch(generation, 0, {}, (), checkpoint_age_s), SoloGang(devices)
        pinned = PinnedSlots(self.inbox)
        self.orders = OrderListener(self.inbox, pinned.unpin)
        self.progress = ProgressReporter(self.inbox, launch)
        self.snapshotter = new_snapshotter(
            self.context, gang, generation, pinned, sharded=self.plan.sharded
        )
        variables = {"PODYARD_CHECKPOINT_DIR": str(self.folder), "PODYARD_JOB_ID": "j-solo"}
        with mock.patch.dict(os.environ, variables):
            self.loop = WorkerLoop(
                self.context, self.plan, gang, launch, self.snapshotter, self.orders, self.progress
            )
        self.runner.finish = self._keeping_result(self.runner.finish)
        return self

    def _keeping_result(self, finish):
        def finish_and_keep(step):
            self.result = finish(step)
            return self.result

        return finish_and_keep

    def _on_pinned(self, slot):
        self.checkpoints.append(self.slots[slot].step)
        if not self.storage_is_stuck:
            self.orders.obey(Unpin(slot))

    def _rows(self):
        """The newest row of each step so far."""
        step = self.report.step
        rows = {row.step: row for report in self.inbox.of(WorkerProgress) for row in report.rows}
        return [rows[number] for number in sorted(rows) if number <= step]


def _close(fds):
    for fd in fds:
        os.close(fd)
