"""A worker's life: join, restore, step until the job or the generation ends, leave a snapshot.

Workers must stop, snapshot and checkpoint at the same steps, and must do so with the bus down.
So they vote: each adds its `Ballot` to the step's reduction, and a single yes decides.
"""

import contextlib
import dataclasses
import faulthandler
import functools
import math
import os
import signal
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from podyard_executor.common.protocol import Context, Launch
from podyard_executor.common.sample_cache import SampleCache
from podyard_executor.worker.data import fingerprint
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.faults import Fault, exit_for
from podyard_executor.worker.forms.base import Ballot, Plan, StepResult
from podyard_executor.worker.forms.loading import load_plan
from podyard_executor.worker.forms.registry import datasets_of, make_runner
from podyard_executor.worker.reporting.channel import Channel
from podyard_executor.worker.reporting.orders import OrderListener
from podyard_executor.worker.reporting.partitions import device_names
from podyard_executor.worker.reporting.progress import ProgressReporter, StepReport, Workload
from podyard_executor.worker.reporting.stopwatch import stopwatch
from podyard_executor.worker.reporting.tensorboard import TensorBoardWriter
from podyard_executor.worker.restore import restore
from podyard_executor.worker.snapshots.base import Snapshotter
from podyard_executor.worker.snapshots.formats import new_snapshotter
from podyard_executor.worker.snapshots.pinned_slots import PinnedSlots
from podyard_executor.worker.state.arrays import ProgramState
from podyard_proto.hosts import Exit
from podyard_proto.job import DEFAULT_CHECKPOINT_S

_LAST_BARRIER_MS = 30_000


def load_program(context: Context) -> Plan:
    """Import and trace the job's program. What tracing learns is kept beside its executables."""
    return load_plan(context.spec, Path(context.executables).with_name("shapes"))


def work(context: Context, plan: Plan | None, channel: Channel, launch: Launch) -> None:
    """Make this process a worker, run it, and tell the executor how it ended.

    With no plan, the program is imported once the gang has formed.
    """
    for name, value in launch.environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    pinned = PinnedSlots(channel, launch.pinned)
    orders = OrderListener(channel, pinned.unpin)
    progress = ProgressReporter(channel, launch)
    orders.start()
    progress.start()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # The executor asks a hung worker for its stacks.
    signal.signal(signal.SIGTERM, lambda *_: orders.request_stop())
    try:
        gang = Gang(launch.generation, launch.rank)
        plan = plan or load_program(context)
        snapshotter = new_snapshotter(
            context, gang, launch.generation, pinned, sharded=plan.sharded
        )
        exit = WorkerLoop(context, plan, gang, launch, snapshotter, orders, progress).run()
    except BaseException as error:
        exit = exit_for(error)
        _log_failure(exit)
        progress.end(exit)
        return
    progress.end(exit)
    # JAX aborts every worker when rank 0 goes, so all wait until the others have their snapshots.
    # One that is slow to leave is still aborted, with a message that would only alarm the user.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    with contextlib.suppress(Fault):
        gang.barrier("parting", _LAST_BARRIER_MS)


def _log_failure(exit: Exit) -> None:
    """Write the cause to the job's log. A failed collective is a peer's failure, not a cause."""
    if exit.kind == "error":
        # The first line only repeats the end of the traceback.
        print(exit.detail.split("\n", 1)[-1], file=sys.stderr)
    elif exit.kind != "collective":
        print(exit.detail, file=sys.stderr)


class WorkerLoop:
    """Takes one worker's steps in one generation, for any form of program.

    Making it compiles the program and restores the state. The runner computes; the loop adds the
    votes, snapshots, checkpoints and progress reports.
    """

    def __init__(
        self,
        context: Context,
        plan: Plan,
        gang: Gang,
        launch: Launch,
        snapshotter: Snapshotter,
        orders: OrderListener,
        progress: ProgressReporter,
    ) -> None:
        spec = context.spec
        self._plan, self._gang = plan, gang
        self._snapshotter, self._orders, self._progress = snapshotter, orders, progress
        #: The number of steps finished so far, at this generation's start, and at the job's end.
        self._step = self._restored_step = 0
        self._final_step = plan.steps or spec.steps or 0
        self._checkpoint_every_steps = spec.checkpoint.every_steps
        default_s = math.inf if spec.checkpoint.every_steps else DEFAULT_CHECKPOINT_S
        self._checkpoint_every_s = spec.checkpoint.every or default_s
        self._checkpointed_at = time.monotonic() - launch.checkpoint_age_s

        self._datasets = datasets_of(plan)
        fingerprints = {name: batches.fingerprint for name, batches in self._datasets.items()}
        fingerprint.compare_with_rank_0(gang, fingerprints)
        if context.cache:
            plan.use_cache(SampleCache(context.cache, spec.cache.policy))
        self.runner = make_runner(plan, spec, gang, Executables(context, gang))
        source = launch.generation.source
        self._restore_warnings = restore(spec, plan, source, snapshotter, self._start_from)

        self._tensorboard = None
        if spec.tensorboard and gang.rank == 0:
            folder = os.environ["PODYARD_CHECKPOINT_DIR"]
            self._tensorboard = TensorBoardWriter(folder, launch.generation.number, self._step)
        workload = Workload(
            steps=self._final_step,
            partitions=self.runner.partitions,
            batch_size=plan.manifest.recipe.get("batch_size", 0),
            device_names=device_names(gang.devices, gang.peers),
            step_flops=functools.cache(plan.step_flops),
            tracker=self.runner.tracker,
        )
        progress.restored(self._step, workload, self._with_data_warnings(self.runner.warnings()))

    @property
    def state(self) -> ProgramState:
        """The live state. The next step donates its arrays."""
        return ProgramState(self._step, self._plan.manifest, self.runner.arrays)

    def run(self) -> Exit:
        """Take steps until the job is finished or the gang votes to stop, then leave a snapshot."""
        try:
            while self._step < self._final_step:
                if self.take_step().stop:
                    break
            is_finished = self._step >= self._final_step
            exit = Exit("finished" if is_finished else "stopped", time=time.time())
        except Fault as fault:
            if fault.kind not in ("diverged", "corrupt"):
                raise
            # All workers meet these at the same step, and still have the good state before it.
            exit = exit_for(fault)
        self._progress.enter("saving")
        self._snapshotter.ensure(self.state)
        if self._tensorboard:
            self._tensorboard.close()
        return exit

    def take_step(self) -> Ballot:
        """Take one step, report it, and begin any snapshot. Returns the result of its vote."""
        progress, runner, began = self._progress, self.runner, time.monotonic()
        progress.enter("computing")
        runner.compute(self._step)
        computing_s = time.monotonic() - began

        progress.enter("reducing")
        if self._step == self._restored_step:
            self._orders.stop_only_by_vote()
            # Gloo would give up after 30 s on a peer that is still compiling or loading.
            self._gang.barrier("first-step")
        if runner.donates_early:
            self._wait_for_snapshot_copy()
        ballots = runner.exchange(self._step, self._own_ballot())
        votes = Ballot(*ballots.max(axis=0).astype(bool))

        progress.enter("computing")
        self._wait_for_snapshot_copy()
        result = runner.update(self._step)
        self._step += 1
        step_s = time.monotonic() - began

        if runner.evaluates(self._step):
            progress.enter("evaluating")
            evaluated = runner.evaluate(self._step, lambda: progress.enter("evaluating"))
            result = dataclasses.replace(result, metrics=result.metrics | evaluated)
        self._report(result, step_s, computing_s)
        self._save(votes)
        return votes

    def _start_from(self, state: ProgramState) -> None:
        self._step = self._restored_step = state.step
        self.runner.start(state.arrays, range(state.step, self._final_step))

    def _with_data_warnings(self, warnings: Mapping[str, str]) -> dict[str, str]:
        of_data = {
            f"{name}/{topic}": f"{name}: {text}"
            for name, batches in self._datasets.items()
            for topic, text in batches.warnings().items()
        }
        return self._restore_warnings | of_data | dict(warnings)

    def _own_ballot(self) -> Ballot:
        """Rank 0 alone asks for checkpoints, since its host writes them."""
        is_overdue = time.monotonic() - self._checkpointed_at >= self._checkpoint_every_s
        can_checkpoint = self._gang.rank == 0 and not self._snapshotter.is_checkpointing
        return Ballot(
            stop=self._orders.stop_requested,
            checkpoint=is_overdue and can_checkpoint,
            busy=not self._snapshotter.is_due,
        )

    def _wait_for_snapshot_copy(self) -> None:
        """The runner is about to donate the arrays that a snapshot may still be reading."""
        with stopwatch.timing("saving"):
            self._snapshotter.wait_until_copied()

    def _report(self, result: StepResult, step_s: float, computing_s: float) -> None:
        all_on_each = [self.runner.partitions] * len(self._gang.devices)
        report = StepReport(
            metrics=result.metrics,
            step_s=step_s,
            partition_s=computing_s if result.partition_s is None else result.partition_s,
            outcome=result.outcome,
            partitions_per_device=result.shares or all_on_each,
            warnings=self._with_data_warnings(result.warnings),
        )
        self._progress.stepped(report)
        if self._tensorboard:
            self._tensorboard.add(self._step, result.metrics)

    def _save(self, votes: Ballot) -> None:
        """Begin a snapshot, unless a worker has vetoed it and no checkpoint is due."""
        every = self._checkpoint_every_steps
        is_scheduled = every is not None and self._step % every == 0
        # The final checkpoint is not left for membership to order, since the bus may be down.
        checkpoint = votes.checkpoint or is_scheduled or self._step == self._final_step
        if checkpoint or not votes.busy:
            self._progress.enter("saving")
            self._snapshotter.begin(self.state, checkpoint=checkpoint and self._gang.rank == 0)
        if checkpoint:
            self._checkpointed_at = time.monotonic()
