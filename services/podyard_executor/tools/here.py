"""For `podyard run --here`: a program's whole run in this process, with the workers' own loop.

    python -m podyard_executor.tools.here FD

FD is a file with a `RunHere`. Unlike the other tools, this one keeps the terminal, for a debugger.
"""

import bdb
import importlib.util
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import jax
import msgspec

from podyard_executor.common import checkpoint_paths
from podyard_executor.common.protocol import Context, Launch, Pinned, Stepped
from podyard_executor.common.snapshot_slots import SLOTS, Slot
from podyard_executor.common.tool_messages import RunHere
from podyard_executor.hardware.gpu import EXACT_FLAGS, PROGRAM_FLAG
from podyard_executor.worker.checkpoints.writing import write_checkpoint
from podyard_executor.worker.devices import jax_internals
from podyard_executor.worker.devices.gang import SingleProcessGang
from podyard_executor.worker.exit_reasons import WorkerFault, exit_for
from podyard_executor.worker.forms.base import Plan
from podyard_executor.worker.forms.program_import import load_plan
from podyard_executor.worker.loop import WorkerLoop
from podyard_executor.worker.reporting.channel import Channel
from podyard_executor.worker.reporting.orders import OrderListener
from podyard_executor.worker.reporting.progress import ProgressReporter
from podyard_executor.worker.snapshots.formats import new_snapshotter
from podyard_executor.worker.snapshots.pinned_slots import PinnedSlots
from podyard_proto.base import Message
from podyard_proto.hosts import Exit, Generation, Member, Peer, Save
from podyard_proto.inventory import Share
from podyard_proto.parsing import InvalidInput

_HOST = "here"
_SHOW_EVERY_S = 1.0


class _Terminal(Channel):
    """Stands in for the executor: it shows the steps, and writes no checkpoint but the last."""

    def __init__(self) -> None:
        self.unpin: Callable[[int], None] = lambda _: None
        self.step = self.steps = 0
        self.metrics: dict[str, float | None] = {}
        self._shown_at = 0.0

    def send(self, message: Message) -> None:
        if isinstance(message, Pinned):
            self.unpin(message.slot)
        elif isinstance(message, Stepped):
            for row in message.rows:
                self.step, self.metrics = row.step, self.metrics | row.metrics
            if time.monotonic() - self._shown_at > _SHOW_EVERY_S:
                self._shown_at = time.monotonic()
                total = f"/{self.steps}" if self.steps else ""
                print(f"step {self.step}{total}  {self.figures}", file=sys.stderr)

    @property
    def figures(self) -> str:
        return "  ".join(
            f"{name} {'not finite' if value is None else f'{value:.4g}'}"
            for name, value in self.metrics.items()
        )


def run(order: RunHere) -> int:
    """Run the program from the current folder, say how that went, and return an exit code."""
    terminal, checkpoint, results = _Terminal(), None, sys.stdout
    if order.json:
        results = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
    try:
        with tempfile.TemporaryDirectory(prefix="podyard-") as scratch:
            exit, checkpoint = _train(order, terminal, Path(scratch, "executables"))
    except (KeyboardInterrupt, bdb.BdbQuit):
        return 130
    except (WorkerFault, InvalidInput) as error:
        exit = exit_for(error)
    except Exception as error:
        if sys.gettrace():
            raise  # The debugger may want to look at it.
        traceback.print_exc()
        exit = Exit("error", exit_for(error).detail.partition("\n")[0])
    state = "completed" if exit.kind == "finished" else "failed"
    if order.json:
        outcome = {"job_id": order.job_id, "state": state, "reason": exit.detail}
        outcome_too = {"step": terminal.step, "metrics": terminal.metrics, "checkpoint": checkpoint}
        print(msgspec.json.encode(outcome | outcome_too).decode(), file=results, flush=True)
    elif state == "completed":
        print(f"{order.spec.name} completed at step {terminal.step}: {terminal.figures}")
    else:
        print(f"{order.spec.name} failed at step {terminal.step}: {exit.detail}", file=sys.stderr)
    if checkpoint and not order.json:
        print(f"checkpoint: {checkpoint}")
    return int(state != "completed")


def _train(order: RunHere, terminal: _Terminal, executables: Path) -> tuple[Exit, str]:
    spec = order.spec
    executables.mkdir()
    os.environ.setdefault("PJRT_NPROC", str(os.cpu_count()))
    jax.config.update("jax_enable_compilation_cache", False)
    _emulate(order.devices)
    plan = load_plan(spec)
    gang = _open_devices(plan, order.devices)
    terminal.steps = plan.steps or spec.steps or 0
    slots = tuple(Slot.create().fd for _ in range(SLOTS))
    context = Context(order.job_id, spec, _HOST, order.job_id, slots, str(executables))
    generation = Generation(1, gang.members, 0)
    launch = Launch(generation, 0, {}, (), 0)
    pinned = PinnedSlots(terminal)
    terminal.unpin = pinned.unpin
    orders, progress = OrderListener(terminal, pinned.unpin), ProgressReporter(terminal, launch)
    snapshotter = new_snapshotter(context, gang, generation, pinned, sharded=plan.sharded)
    loop = WorkerLoop(context, plan, gang, launch, snapshotter, orders, progress)
    progress.start()
    try:
        exit = loop.run()
    finally:
        progress.send()
    state = loop.state
    terminal.step = state.step
    name = checkpoint_paths.checkpoint_name(Save(state.step, 1), _HOST)
    path = f"{os.environ['PODYARD_CHECKPOINT_DIR']}/{name}"
    write_checkpoint(path, state)
    return exit, path


def _emulate(devices: int) -> None:
    """Have the CPU count as this many devices, unless it is too late or the user has chosen."""
    if not (jax_internals.backend_is_open() or "JAX_NUM_CPU_DEVICES" in os.environ):
        jax.config.update("jax_num_cpu_devices", devices)


def _open_devices(plan: Plan, wanted: int) -> SingleProcessGang:
    """A gang of as many of this machine's devices as the program can use."""
    _emulate(min(plan.device_counts, key=lambda count: abs(count - wanted), default=wanted))
    if importlib.util.find_spec("jax_plugins"):
        flags = *(EXACT_FLAGS if plan.exact else ()), PROGRAM_FLAG, os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = " ".join(flags).strip()
    gang = SingleProcessGang()
    most = min(len(gang.devices), plan.max_devices or len(gang.devices))
    count = max((count for count in plan.device_counts if count <= most), default=most)
    plan.check_devices(count)
    gang.devices = gang.local = gang.devices[:count]
    gang.peers = [Peer(_HOST, "127.0.0.1", 0)]
    gang.members = (Member(Share(_HOST, tuple(range(count))), gang.peers[0]),)
    return gang


if __name__ == "__main__":
    with open(int(sys.argv[1]), "rb") as file:
        given = msgspec.json.decode(file.read(), type=RunHere)
    sys.exit(run(given))
