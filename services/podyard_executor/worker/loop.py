"""A worker's life: join, restore, step until the job or the generation ends, leave a snapshot.

Devices must not wait for the host, so the loop launches a step before it reads the result of the
one before. It *settles*, which is to read the newest step too, only where something is to be done
with the state: a stop, a snapshot or an evaluation. Workers agree on those by `forms.voting`.
"""

import collections
import contextlib
import dataclasses
import faulthandler
import functools
import os
import signal
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from podyard_executor.common.protocol import Context, Launch
from podyard_executor.common.sample_cache import SampleCache
from podyard_executor.worker.data import fingerprint
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.faults import Fault, exit_for
from podyard_executor.worker.forms.base import Ballot, Plan, StepResult
from podyard_executor.worker.forms.loading import load_plan
from podyard_executor.worker.forms.registry import datasets_of, make_runner
from podyard_executor.worker.forms.voting import Agenda
from podyard_executor.worker.reporting.channel import Channel
from podyard_executor.worker.reporting.orders import OrderListener
from podyard_executor.worker.reporting.partitions import device_names
from podyard_executor.worker.reporting.progress import ProgressReporter, StepReport, Workload
from podyard_executor.worker.reporting.tensorboard import TensorBoardWriter
from podyard_executor.worker.restore import restore
from podyard_executor.worker.snapshots.base import Snapshotter
from podyard_executor.worker.snapshots.formats import new_snapshotter
from podyard_executor.worker.snapshots.pinned_slots import PinnedSlots
from podyard_executor.worker.state.arrays import ProgramState
from podyard_proto.hosts import Exit

_LAST_BARRIER_MS = 30_000
_DATA_POLL_S = 0.002
#: Running ahead saves milliseconds a step, and delays a stop by up to two steps. With steps longer
#: than this the saving is nothing, and the delay could outlast a preemption's notice.
_SLOW_STEP_S = 2.0


class _InFlight(NamedTuple):
    """The times of a step that has been launched, and not yet finished."""

    began: float
    computing_s: float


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
        self._agenda = Agenda(spec.checkpoint, self._final_step, launch.checkpoint_age_s)
        self._in_flight: collections.deque[_InFlight] = collections.deque()
        #: When the last step was finished, and how long it took.
        self._finished_at = self._step_s = 0.0
        self._is_copying = False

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
            device_phase=self.runner.device_phase,
        )
        progress.restored(self._step, workload, self._with_data_warnings(self.runner.warnings()))

    @property
    def state(self) -> ProgramState:
        """The live state of a loop that has settled. The next step donates its arrays."""
        assert not self._in_flight
        return ProgramState(self._step, self._plan.manifest, self.runner.arrays)

    @property
    def finished(self) -> int:
        return self._step

    @property
    def launched(self) -> int:
        """The number of steps that are finished or in flight."""
        return self._step + len(self._in_flight)

    def run(self) -> Exit:
        """Take steps until the job is finished or the gang votes to stop, then leave a snapshot."""
        try:
            while self.launched < self._final_step:
                if self.take_step():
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

    def take_step(self) -> bool:
        """Launch a step, and finish the one before. Returns whether the gang stops here."""
        try:
            self._launch()
        except Exception:
            # The step before may well be good, and then it belongs in the job's history.
            with contextlib.suppress(Exception):
                self._finish(leave=0)
            raise
        self._finish(leave=max(self.runner.lead, 1))
        decision = self._agenda.decide(self.launched)
        if decision.settle or self._always_settles_at(self.launched):
            return self.settle()
        self._agenda.carried_out(decision)
        return False

    def settle(self) -> bool:
        """Finish the step in flight, and act on all votes. Returns whether the gang stops here.

        Every worker must settle at the same steps.
        """
        self._finish(leave=0)
        decision = self._agenda.decide(self._step)
        if decision.snapshot:
            self._progress.enter("saving")
            is_writer = decision.checkpoint and self._gang.rank == 0
            self._snapshotter.begin(self.state, checkpoint=is_writer)
            self._is_copying = True
        self._agenda.carried_out(decision)
        return decision.stop

    def _always_settles_at(self, step: int) -> bool:
        """Whether the loop settles after this many steps, whatever the votes."""
        # A recovery is over at its first step, so that one is reported without delay.
        is_first = step == self._restored_step + 1
        return is_first or not self.runner.lead or self.runner.evaluates(step)

    def _launch(self) -> None:
        progress, runner, step = self._progress, self.runner, self.launched
        progress.enter("computing")
        # While the devices are busy, a wait for data costs nothing. Once they are done their step
        # is reported, so that a stuck loader hides no progress. Its votes still count only later.
        while self._in_flight and not runner.has_data(_DATA_POLL_S):
            if runner.has_result(self._step):
                self._finish(leave=len(self._in_flight) - 1)
        began = time.monotonic()
        runner.compute(step)
        computing_s = time.monotonic() - began

        # The runner is about to donate the arrays that a snapshot may still be reading.
        if self._is_copying:
            progress.enter("saving")
        self._snapshotter.wait_until_copied()
        self._is_copying = False
        progress.enter("reducing")
        if step == self._restored_step:
            self._orders.stop_only_by_vote()
            # Gloo would give up after 30 s on a peer that is still compiling or loading.
            self._gang.barrier("first-step")
        runner.exchange(step, self._own_ballot())
        self._in_flight.append(_InFlight(began, computing_s))

    def _finish(self, leave: int) -> None:
        """Read and report the oldest steps in flight, until only `leave` of them are left."""
        progress, runner = self._progress, self.runner
        while len(self._in_flight) > leave:
            times = self._in_flight.popleft()
            try:
                result = runner.finish(self._step)
            except Exception:
                self._in_flight.clear()  # A step after one that diverged changes nothing.
                raise
            self._step += 1
            now = time.monotonic()
            self._step_s, self._finished_at = now - max(times.began, self._finished_at), now
            self._agenda.count(result.ballots)
            if runner.evaluates(self._step):
                progress.enter("evaluating")
                evaluated = runner.evaluate(self._step, lambda: progress.enter("evaluating"))
                result = dataclasses.replace(result, metrics=result.metrics | evaluated)
            self._report(result, self._step_s, times.computing_s)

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
        can_checkpoint = self._gang.rank == 0 and not self._snapshotter.is_checkpointing
        return Ballot(
            stop=self._orders.stop_requested,
            checkpoint=self._agenda.is_checkpoint_overdue and can_checkpoint,
            busy=not self._snapshotter.is_due,
            slow=self._step_s > _SLOW_STEP_S,
        )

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
