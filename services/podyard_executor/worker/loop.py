"""A worker's life: join, restore, step until the job or the generation ends, leave a snapshot.

Workers must stop, snapshot and checkpoint at the same steps, and must do so with the bus down.
So they vote, inside each step's reduction.
"""

import contextlib
import dataclasses
import faulthandler
import functools
import os
import signal
import sys
import time
from pathlib import Path

from podyard_executor.common.protocol import Context, Launch
from podyard_executor.common.sample_cache import SampleCache
from podyard_executor.common.slots import Slot
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.faults import Fault, exit_for
from podyard_executor.worker.forms.base import Ballot, Plan, StepResult
from podyard_executor.worker.forms.loading import load_plan
from podyard_executor.worker.forms.registry import make_runner
from podyard_executor.worker.reporting.link import Channel, Link
from podyard_executor.worker.reporting.partitions import device_names
from podyard_executor.worker.reporting.stopwatch import stopwatch
from podyard_executor.worker.reporting.tensorboard import TensorBoardWriter
from podyard_executor.worker.restore import Restorer
from podyard_executor.worker.snapshots.replicated import Snapshotter
from podyard_executor.worker.snapshots.sharded import ShardedSnapshotter
from podyard_executor.worker.state.arrays import ProgramState
from podyard_proto.hosts import Exit
from podyard_proto.job import DEFAULT_CHECKPOINT_S

_PARTING_MS = 30_000


def work(context: Context, plan: Plan | None, channel: Channel, launch: Launch) -> None:
    """With no plan, the program is imported once the gang has formed."""
    for name, value in launch.environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    link = Link(channel, launch)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    signal.signal(signal.SIGTERM, lambda *_: setattr(link, "stop_wanted", True))
    try:
        gang = Gang(launch.generation, launch.rank)
        plan = plan or load_plan(context.spec, Path(context.executables).with_name("shapes"))
        exit = WorkerLoop(context, plan, gang, link, launch).run()
    except BaseException as error:
        exit = exit_for(error)
        if exit.kind != "collective":
            print(exit.detail.split("\n", exit.kind == "error")[-1], file=sys.stderr)
        link.end(exit)
        return
    link.end(exit)
    # JAX aborts every worker when rank 0 goes, so it waits until all have their snapshots. One
    # that is slow to leave is still aborted, with alarming words that the job's log can do without.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    with contextlib.suppress(Fault):
        gang.barrier("parting", _PARTING_MS)


class WorkerLoop:
    def __init__(
        self, context: Context, plan: Plan, gang: Gang, link: Link, launch: Launch
    ) -> None:
        self._plan, self._gang, self._link = plan, gang, link
        self._steps = plan.steps or context.spec.steps or 0
        settings = context.spec.checkpoint
        self._every_steps = settings.every_steps
        default_s = float("inf") if settings.every_steps else DEFAULT_CHECKPOINT_S
        self._every_s = settings.every or default_s
        self._checkpointed_at = time.monotonic() - launch.checkpoint_age_s
        self._snapshotter = (
            ShardedSnapshotter(context, gang, link, launch.generation)
            if plan.sharded
            else Snapshotter([Slot(fd) for fd in context.slots], link)
        )

        if context.cache:
            plan.use_cache(SampleCache(context.cache, context.spec.cache.policy))
        executables = Executables(context, gang)
        self._runner = make_runner(plan, context.spec, gang, executables)
        Restorer(context, gang, plan, self._snapshotter).restore(
            launch.generation.source, self._start
        )
        link.devices = device_names(gang.devices, gang.peers)
        self._board = None
        if context.spec.tensorboard and gang.rank == 0:
            folder = os.environ["PODYARD_CHECKPOINT_DIR"]
            self._board = TensorBoardWriter(folder, launch.generation.number, self._step)
        link.partitions, link.steps = self._runner.partitions, self._steps
        link.tracker, link.warnings = self._runner.tracker, self._runner.warnings()
        link.batch_size = plan.manifest.recipe.get("batch_size", 0)
        link.step_flops = functools.cache(plan.step_flops)
        link.restored(self._step)

    def _start(self, state: ProgramState) -> None:
        self._step: int = state.step
        self._first = state.step
        self._runner.start(state.arrays, range(state.step, self._steps))

    def run(self) -> Exit:
        try:
            while self._step < self._steps and self._take_step():
                pass
            exit = Exit("finished" if self._step >= self._steps else "stopped", time=time.time())
        except Fault as fault:
            if fault.kind not in ("diverged", "corrupt"):
                raise
            exit = exit_for(fault)  # All workers see these alike, and the state is still good.
        self._link.enter("saving")
        self._snapshotter.ensure(self._state())
        if self._board:
            self._board.close()
        return exit

    def _take_step(self) -> bool:
        """Returns whether to go on."""
        link, runner, began = self._link, self._runner, time.monotonic()
        link.enter("computing")
        runner.compute(self._step)
        computed = time.monotonic()
        link.enter("reducing")
        if self._step == self._first:
            # Gloo gives up on a peer that is still compiling or loading after 30 s.
            link.commit()
            self._gang.barrier("first-step")
        if runner.donates_early:
            with stopwatch.timing("saving"):
                self._snapshotter.release()
        votes = Ballot(*runner.exchange(self._step, self._ballot()).max(axis=0).astype(bool))
        link.enter("computing")
        with stopwatch.timing("saving"):
            self._snapshotter.release()
        result = runner.update(self._step)
        self._step += 1
        step_s = time.monotonic() - began
        if runner.evaluates(self._step):
            link.enter("evaluating")
            evaluated = runner.evaluate(self._step, lambda: link.enter("evaluating"))
            result = dataclasses.replace(result, metrics=result.metrics | evaluated)
        self._report(result, step_s, computed - began)

        counted = self._every_steps is not None and self._step % self._every_steps == 0
        # The last one is not left for membership to order, since the bus may be down.
        checkpoint = votes.checkpoint or counted or self._step == self._steps
        if checkpoint or not votes.busy:
            link.enter("saving")
            self._snapshotter.begin(self._state(), checkpoint=checkpoint and self._gang.rank == 0)
        if checkpoint:
            self._checkpointed_at = time.monotonic()
        return not votes.stop

    def _report(self, result: StepResult, step_s: float, computing_s: float) -> None:
        shares = result.shares or [self._runner.partitions] * len(self._link.devices)
        partition_s = computing_s if result.partition_s is None else result.partition_s
        self._link.warnings = result.warnings
        self._link.stepped(result.metrics, step_s, partition_s, result.outcome, shares)
        if self._board:
            self._board.add(self._step, result.metrics)

    def _ballot(self) -> Ballot:
        overdue = time.monotonic() - self._checkpointed_at >= self._every_s
        return Ballot(
            stop=self._link.stop_wanted,
            checkpoint=overdue and self._gang.rank == 0 and not self._link.pinned,
            busy=not self._snapshotter.due,
        )

    def _state(self) -> ProgramState:
        return ProgramState(self._step, self._plan.manifest, self._runner.arrays)
