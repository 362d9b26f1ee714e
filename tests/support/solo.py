"""A program's real plan and runner, as one worker on CPU devices of the test's own process."""

import contextlib
import os
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from podyard_executor.common.protocol import Context
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.forms import registry
from podyard_executor.worker.forms.base import VOTES
from podyard_executor.worker.state import checkpoints
from podyard_executor.worker.state.arrays import ProgramState, pack, unpack
from podyard_proto.hosts import Peer
from podyard_proto.job import JobSpec

with contextlib.suppress(RuntimeError):  # Tests are imported before any of them opens the backend.
    jax.config.update("jax_num_cpu_devices", 4)


def plan_of(program, seed=0):
    return registry.make_plan(program, seed)


class Solo:
    def __init__(self, program, folder, steps=None, devices=1, **spec):
        self.plan = plan_of(program)
        self.steps = self.plan.steps or steps
        self.spec = JobSpec(program="solo:program", steps=steps, **spec)
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        (self.folder / "executables").mkdir()
        self.history, self.outcomes = [], []
        variables = {"PODYARD_CHECKPOINT_DIR": str(self.folder), "PODYARD_JOB_ID": "j-solo"}
        with mock.patch.dict(os.environ, variables):
            self._start(devices, self.plan.initial())

    @property
    def state(self):
        arrays = [np.array(array) for array in self.runner.arrays]
        return ProgramState(len(self.history), self.plan.manifest, arrays)

    @property
    def bits(self):
        return [array.tobytes() for array in self.state.arrays]

    def run(self, until=None):
        runner = self.runner
        for step in range(len(self.history), until or self.steps):
            runner.compute(step)
            runner.exchange(step, [0] * VOTES)
            self.result = runner.update(step)
            metrics = dict(self.result.metrics)
            if runner.evaluates(step + 1):
                metrics |= runner.evaluate(step + 1, lambda: None)
            self.history.append(metrics)
            self.outcomes.append(self.result.outcome)
        return self

    def recover(self, devices, state=None):
        """Go on from a snapshot, as a new generation does."""
        state = state or self.state
        del self.history[state.step :], self.outcomes[state.step :]
        self._start(devices, unpack(state.step, memoryview(b"".join(pack(state)))).arrays)
        return self

    def save(self):
        path = self.folder / f"step-{len(self.history):08d}-g1-solo"
        checkpoints.write(str(path), self.state)
        return path

    def _start(self, devices, arrays):
        gang = Gang.__new__(Gang)
        gang.rank, gang.size, gang.peers = 0, 1, [Peer("solo", "127.0.0.1", 0)]
        gang.members = ()
        gang.devices = gang.local = jax.devices()[:devices]
        assert len(gang.devices) == devices
        context = Context("j-solo", self.spec, "solo", "", (), str(self.folder / "executables"))
        self.runner = registry.make_runner(self.plan, self.spec, gang, Executables(context, gang))
        self.runner.start(arrays, range(len(self.history), self.steps))
