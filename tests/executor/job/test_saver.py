"""The saver, with real slots and real writers. The test plays the worker and membership."""

import asyncio
import os
import signal

import numpy as np
import psutil
import pytest

from podyard_executor.common.protocol import Context
from podyard_executor.common.snapshot_slots import Slot
from podyard_executor.job import saver as saver_module
from podyard_executor.job.saver import Saver
from podyard_executor.processes.process_tree import ProcessSetup
from podyard_executor.processes.templates import Template
from podyard_executor.worker.checkpoints.reading import read_checkpoint
from podyard_executor.worker.snapshots.replicated_format import pack
from podyard_executor.worker.state import arrays
from podyard_proto.hosts import Checkpoint, Save
from podyard_proto.job import JobSpec
from podyard_shared import bus
from support import eventually


class Host:
    """What a saver has around it. No template starts until `can_fork` is set."""

    def __init__(self, folder):
        self.folder, self.slots = folder, [Slot.create() for _ in range(2)]
        self.log, self.unpinned = [], []
        self.can_fork, self.template = False, None
        self.saver = Saver(
            str(folder),
            {},
            "a",
            self.slots,
            lambda text, _: self.log.append(text),
            self._template,
            lambda: None,
            lambda slot, is_pinned: is_pinned or self.unpinned.append(slot),
        )

    async def _template(self):
        if not self.can_fork:
            raise OSError("out of processes")
        if self.template is None:
            fds = tuple(slot.fd for slot in self.slots)
            context = Context("j", JobSpec(program="a:b"), "a", "token", fds, str(self.folder))
            setup = ProcessSetup(self.folder, dict(os.environ))
            self.template = await Template.start(context, setup, print, program=False)
        return self.template

    def snapshot(self, slot, step):
        tree = {"state": np.full(3, step, np.float32)}
        manifest = arrays.Manifest(arrays.describe(tree), {})
        state = arrays.ProgramState(step, manifest, list(tree.values()))
        self.slots[slot].seal(step, self.slots[slot].fill(pack(state)))


@pytest.fixture
async def host(tmp_path, monkeypatch):
    monkeypatch.setattr(saver_module, "_RETRY_S", 0.01)
    host = Host(tmp_path)
    running = asyncio.create_task(host.saver.run())
    yield host
    await bus.cancel(running)
    if host.template:
        await host.template.close()
    for slot in host.slots:
        os.close(slot.fd)


async def test_a_real_writer_saves_once_refuses_damage_and_is_timed_out(host, monkeypatch):
    """One test has all three, since a template takes seconds to start."""
    saver, host.can_fork = host.saver, True
    host.slots[0].seal(6, host.slots[0].fill([b"damaged"]), checksum=1)
    saver.pin(0, generation=2)
    await eventually(lambda: host.unpinned == [0])
    assert "step 6 fails its checksum" in saver.error and not saver.written

    host.snapshot(1, step=7)
    saver.follow(Save(7, 2), ())
    assert saver.pinned == {1: Save(7, 2)}
    await eventually(lambda: host.unpinned == [0, 1])
    path = str(host.folder / "step-00000007-g2-a")
    assert (list(saver.written), saver.error) == ([Checkpoint(7, 2, path)], "")
    assert read_checkpoint(path).arrays[0].tolist() == [7, 7, 7]

    saver.follow(None, ())
    saver.follow(Save(7, 2), ())
    assert saver.pinned == {}, "what is written is not written again"

    # A writer that is stopped as it starts is as silent as one whose disk has hung.
    async def fork_and_stop(pipes, fork=host.template.fork):
        children.append(child := await fork(pipes))
        child.send = lambda order: child.signal(signal.SIGSTOP)
        return child

    children = []
    saver.follow(None, ())
    monkeypatch.setattr(host.template, "fork", fork_and_stop)
    monkeypatch.setattr(saver_module, "_SILENCE_S", 0.3)
    saver.pin(1, generation=3)
    await eventually(lambda: host.unpinned == [0, 1, 1])
    assert "step 7 on a: its writer hung, and was timed out" in saver.error
    await eventually(lambda: not psutil.pid_exists(children[0].pid))


async def test_an_order_for_a_step_that_no_slot_holds_pins_nothing(host):
    host.snapshot(0, step=7)
    host.saver.follow(Save(8, 1), ())
    assert host.saver.pinned == {}


async def test_a_periodic_checkpoint_that_fails_is_given_up_and_leaves_nothing(host):
    (host.folder / "step-00000007-g1-a.orbax-checkpoint-tmp").mkdir()
    host.snapshot(0, step=7)
    host.saver.pin(0, generation=1)
    await eventually(lambda: host.unpinned == [0])
    error = "cannot write the checkpoint of step 7 on a: out of processes"
    assert (host.saver.error, host.log) == (error, [error])
    assert not host.saver.written and os.listdir(host.folder) == []


async def test_an_ordered_checkpoint_is_retried_until_the_order_is_withdrawn(host):
    host.snapshot(0, step=7)
    host.saver.follow(Save(7, 1), ())
    await eventually(lambda: len(host.log) >= 3)
    assert (list(host.saver.pinned), host.unpinned) == ([0], [])
    host.saver.follow(None, ())
    await eventually(lambda: host.unpinned == [0])
    assert host.saver.pinned == {}


async def test_checkpoints_that_are_no_longer_kept_are_pruned(host):
    names = [f"step-0000000{step}-g1-a" for step in (1, 2, 3)]
    for name in names:
        (host.folder / name).mkdir()
    kept = [Checkpoint(step, 1, str(host.folder / names[step - 1])) for step in (2, 3)]
    host.saver.follow(None, kept)
    await eventually(lambda: host.saver.pruned == kept[-1].path)
    assert sorted(os.listdir(host.folder)) == names[1:]
