"""A worker's life: join, restore, step until the job or the generation ends, leave a snapshot.

Devices must not wait for the host, so the loop launches a step before it reads the result of the
one before. It *settles*, which is to read the newest step too, only where something is to be done
with the state: a stop, a snapshot, an evaluation or a hook. Workers agree by `forms.voting`.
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

import msgspec

from podyard_executor.common.protocol import Context, Launch
from podyard_executor.common.sample_cache import SampleCache
from podyard_executor.worker.data import fingerprint
from podyard_executor.worker.data.streams.agreement import SharedStream
from podyard_executor.worker.data.streams.batches import StreamBatches
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.exit_reasons import WorkerFault, exit_for
from podyard_executor.worker.forms.base import MOST_STEPS, Ballot, Metrics, Plan, StepResult
from podyard_executor.worker.forms.best import BestTracker
from podyard_executor.worker.forms.hooks import Hooks, PendingRows
from podyard_executor.worker.forms.program_import import load_plan
from podyard_executor.worker.forms.registry import datasets_of, evaluated_metrics, make_runner
from podyard_executor.worker.forms.voting import Agenda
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
from podyard_executor.worker.state.arrays import Bookmark, ProgramState
from podyard_proto.hosts import Exit
from podyard_proto.output import Row

_LAST_BARRIER_MS = 30_000
_DATA_POLL_S = 0.002
#: Running ahead saves milliseconds a step, and delays a stop by up to two steps. With steps longer
#: than this the saving is nothing, and the delay could outlast a preemption's notice.
_SLOW_STEP_S = 2.0
#: Steps shorter than this need not each have a vote; see `forms.voting`.
_SHORT_STEP_S = 0.02
#: How long a stop may be held up by a checkpoint that waits for the one before it.
_STOP_PATIENCE_S = 5.0


def load_program(context: Context) -> Plan:
    """Import and trace the job's program. What tracing learns is kept beside its executables."""
    return load_plan(context.spec, Path(context.executables).with_name("shapes"))


def work(context: Context, plan: Plan | None, channel: Channel, launch: Launch) -> bool:
    """Make this process a worker, run it, and tell the executor how it ended.

    With no plan, the program is imported once the gang has formed. Returns whether the worker ended
    in good order, so that its devices can be shut down.
    """
    for name, value in launch.environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    pinned = PinnedSlots(channel, launch.pinned)
    orders = OrderListener(channel, pinned.unpin, pinned.hold)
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
        return False
    progress.end(exit)
    # JAX aborts every worker when rank 0 goes, so all wait until the others have their snapshots.
    # One that is slow to leave is still aborted, with a message that would only alarm the user.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    with contextlib.suppress(WorkerFault):
        gang.barrier("parting", _LAST_BARRIER_MS)
    return True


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
        #: The number of steps finished so far, and at this generation's start.
        self._step = self._restored_step = 0
        self._generation = launch.generation.number
        steps = plan.steps or spec.steps or 0  # A job with a stream need not know.
        self._best = BestTracker(spec.checkpoint.keep_best, evaluated_metrics(plan))
        self._hooks = Hooks(plan, gang, context.job_id, lambda: self.runner.arrays, self._alive)
        self._is_stopped_by_hook = False
        #: When each step began that has been launched, and is not yet finished.
        self._in_flight: collections.deque[float] = collections.deque()
        #: When the last step was finished, and how long it took.
        self._finished_at = self._step_s = 0.0
        self._is_copying = False

        self._datasets = datasets_of(plan)
        fingerprints = {name: batches.fingerprint for name, batches in self._datasets.items()}
        fingerprint.compare_with_rank_0(gang, fingerprints)
        if context.cache:
            plan.use_cache(SampleCache(context.cache, spec.cache.policy))
        self.runner = make_runner(plan, spec, gang, Executables(context, gang))
        self._agenda = Agenda(
            spec.checkpoint,
            steps or MOST_STEPS,
            launch.checkpoint_age_s,
            self.runner.short_step_lead,
        )
        self._stream = None
        if isinstance(plan.batches, StreamBatches):
            self._stream = SharedStream(plan.batches, gang, notice=max(self.runner.lead, 1) + 1)
        source = launch.generation.source
        self._restore_warnings = restore(spec, plan, source, snapshotter, self._start_from)
        if self._stream:
            self._end_stream_at(self._stream.early_end(self._step, self._final_step))

        self._tensorboard = None
        if spec.tensorboard and gang.rank == 0:
            folder = os.environ["PODYARD_CHECKPOINT_DIR"]
            self._tensorboard = TensorBoardWriter(folder, launch.generation.number, self._step)
        workload = Workload(
            steps=steps,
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
        """The live state of a loop that has settled. The next step donates its arrays.

        With a stream, all workers must ask for it together.
        """
        assert not self._in_flight
        positions = self._stream.positions(self._step) if self._stream else ()
        rows = self._hooks.history.encoded
        bookmark = Bookmark(positions, rows, self._is_stopped_by_hook, self._best.score)
        manifest = msgspec.structs.replace(self._plan.manifest, bookmark=bookmark)
        return ProgramState(self._step, manifest, self.runner.arrays)

    @property
    def _final_step(self) -> int:
        return self._agenda.final_step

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
        except WorkerFault as fault:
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
        lead = max(self.runner.lead, self._agenda.stride)
        self._finish(leave=lead)
        counted = self.launched - lead
        decision = self._agenda.decide(self.launched, counted)
        if decision.settle or self._always_settles_at(self.launched):
            return self.settle()
        self._agenda.carried_out(decision, counted)
        return False

    def settle(self) -> bool:
        """Finish the steps in flight, and act on all votes. Returns whether the gang stops here.

        Every worker must settle at the same steps.
        """
        self._finish(leave=0)
        decision = self._agenda.decide(self._step, self._step, is_best=self._best.wants_checkpoint)
        if decision.snapshot:
            self._progress.enter("saving")
            is_writer = decision.checkpoint and self._gang.rank == 0 and self._await_checkpoint()
            self._snapshotter.begin(self.state, checkpoint=is_writer)
            self._is_copying = True
        self._agenda.carried_out(decision, self._step)
        return decision.stop

    def _await_checkpoint(self) -> bool:
        """Wait until the last checkpoint is written. Returns whether another is to follow it.

        A job that must stop skips this one, or slow storage would cost it its last snapshot.
        """
        while not self._snapshotter.wait_until_written(_STOP_PATIENCE_S):
            if self._orders.stop_requested:
                self._say(
                    f"skipped the checkpoint of step {self._step}, since the job must stop and "
                    "the one before is still being written"
                )
                return False
        return True

    def _always_settles_at(self, step: int) -> bool:
        """Whether the loop settles after this many steps, whatever the votes."""
        # A recovery is over at its first step, so that one is reported without delay.
        is_first = step == self._restored_step + 1
        needs_state = self._evaluates(step) or self._hooks.are_due(step)
        return is_first or not self.runner.lead or needs_state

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

        # The runner is about to donate the arrays that a snapshot may still be reading.
        if self._is_copying:
            progress.enter("saving")
        self._snapshotter.wait_until_copied()
        self._is_copying = False
        progress.enter("reducing")
        if step == self._restored_step:
            self._orders.stop_only_by_vote()
            # Gloo would give up after 30 s on a peer that is still compiling or loading.
            with stopwatch.timing("startup"):
                self._gang.barrier("first-step")
        runner.exchange(step, self._own_ballot(step) if self._agenda.has_vote(step) else ())
        self._in_flight.append(began)

    def _finish(self, leave: int) -> None:
        """Read and report the oldest steps in flight, until only `leave` of them are left."""
        runner = self.runner
        while len(self._in_flight) > leave:
            began = self._in_flight.popleft()
            try:
                result = runner.finish(self._step)
            except Exception:
                self._in_flight.clear()  # A step after one that diverged changes nothing.
                raise
            self._step += 1
            now = time.monotonic()
            self._step_s, self._finished_at = now - max(began, self._finished_at), now
            self._agenda.count(self._step - 1, result.ballots)
            if self._stream and result.ballots[:, Ballot._fields.index("dry")].any():
                self._end_stream_at(self._step - 1 + self._stream.notice)
            self._conclude(result)

    def _conclude(self, result: StepResult) -> None:
        """Evaluate the step just finished, call its hooks and report it."""
        step, metrics = self._step, dict(result.metrics)
        result = dataclasses.replace(result, metrics=metrics)
        if is_evaluated := self._evaluates(step):
            metrics |= self._evaluate()
        # A hook may make this the last step, and the last step's row has an evaluation.
        may_grow = not is_evaluated and self.runner.evaluates(step, True)

        def last_metrics() -> Metrics:
            metrics.update(self._evaluate() if may_grow else {})
            return metrics

        if not may_grow:
            self._report(result)
        try:
            row = Row(step, time.time(), self._generation, metrics, result.outcome)
            is_last = step == self._final_step
            if self._hooks.after_step(row, is_last=is_last, last_metrics=last_metrics):
                self._is_stopped_by_hook, self._agenda.final_step = True, step
                self._say(f"a hook stopped the job after step {step}")
        finally:
            if may_grow:
                self._report(result)
        self._best.note(metrics)

    def _evaluates(self, step: int) -> bool:
        return self.runner.evaluates(step, step == self._final_step)

    def _evaluate(self) -> Metrics:
        self._alive()
        return self.runner.evaluate(self._step, self._alive)

    def _alive(self) -> None:
        """Show that the worker is busy between two steps, which may take long, and is not hung."""
        self._progress.enter("evaluating")

    def _end_stream_at(self, step: int) -> None:
        if step < self._final_step:
            self._agenda.final_step = step
            self._say(f"a shard of the stream ends, so step {step} is the job's last")

    def _say(self, news: str) -> None:
        if self._gang.rank == 0:
            print(f"podyard: {news}", file=sys.stderr)

    def _start_from(self, state: ProgramState) -> None:
        self._step = self._restored_step = state.step
        bookmark = state.manifest.bookmark
        self._hooks.history, self._best.score = PendingRows(bookmark.history), bookmark.score
        if bookmark.is_stopped:
            self._is_stopped_by_hook, self._agenda.final_step = True, state.step
        if self._stream:
            self._stream.seek(state.step, bookmark.positions)
        self.runner.start(state.arrays, range(state.step, self._final_step))

    def _with_data_warnings(self, warnings: Mapping[str, str]) -> dict[str, str]:
        of_data = {
            f"{name}/{topic}": f"{name}: {text}"
            for name, batches in self._datasets.items()
            for topic, text in batches.warnings().items()
        }
        return self._restore_warnings | of_data | self._hooks.warnings() | dict(warnings)

    def _own_ballot(self, step: int) -> Ballot:
        """Rank 0 alone asks for checkpoints, since its host writes them."""
        can_checkpoint = self._gang.rank == 0 and not self._snapshotter.is_checkpointing
        return Ballot(
            stop=self._orders.stop_requested,
            checkpoint=self._agenda.is_checkpoint_overdue and can_checkpoint,
            busy=not self._snapshotter.is_due,
            slow=self._step_s > _SLOW_STEP_S,
            dry=bool(self._stream and self._stream.runs_dry(step, self._final_step)),
            every_step=bool(self._stream) or not 0 < self._step_s < _SHORT_STEP_S,
        )

    def _report(self, result: StepResult) -> None:
        all_on_each = [self.runner.partitions] * len(self._gang.devices)
        report = StepReport(
            metrics=result.metrics,
            step_s=self._step_s,
            partition_s=result.own_time(self._step_s),
            outcome=result.outcome,
            partitions_per_device=result.shares or all_on_each,
            warnings=self._with_data_warnings(result.warnings),
        )
        self._progress.stepped(report)
        if self._tensorboard:
            self._tensorboard.add(self._step, result.metrics)
