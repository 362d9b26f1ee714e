"""Recording JAX's trace of some steps, from a thread of its own, while the worker steps on."""

import atexit
import shutil
import sys
import threading
from pathlib import Path

import msgspec

from podyard_executor.common.protocol import RECORDED_FILE, Recorded, RecordProfile

#: A trace grows in memory, so a recording ends after this long, with the steps that it has.
_LONGEST_S = 600.0


class Profiler:
    """Counts the worker's finished steps, and records one profile at a time."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._step: int | None = None
        #: A script's steps are counted late, once their metrics are read. This is where it is.
        self.reported_step = 0
        #: The newest order. A recording whose order this no longer is gives up.
        self._order: RecordProfile | None = None
        self._thread: threading.Thread | None = None

    def note_step(self, step: int) -> None:
        self._step = step
        if self._order:
            with self._changed:
                self._changed.notify_all()

    def record(self, order: RecordProfile) -> None:
        if self._thread is None:
            # A thread that is inside JAX as Python shuts down would abort the process.
            atexit.register(self._close)
        self._replace(order)
        self._thread = threading.Thread(
            target=self._run, args=(order, self._thread), name="profile", daemon=True
        )
        self._thread.start()

    def _replace(self, order: RecordProfile | None) -> None:
        with self._changed:
            self._order = order
            self._changed.notify_all()

    def _close(self) -> None:
        self._replace(None)
        if self._thread:
            self._thread.join()

    def _run(self, order: RecordProfile, before: threading.Thread | None) -> None:
        if before:
            before.join()
        try:
            result = self._record(order)
        except Exception as error:
            result = Recorded(error=f"JAX's profiler failed: {error}"[:500])
        with self._changed:
            if self._order is order:
                self._order = None
        try:
            Path(order.folder, RECORDED_FILE).write_bytes(msgspec.json.encode(result))
        except OSError as error:
            print(f"podyard: cannot keep a profile: {error}", file=sys.stderr)

    def _record(self, order: RecordProfile) -> Recorded:
        # Starting the profiler opens the devices, which is for the job's own code to do first.
        if self._wait_for(order, 0) is None:
            return Recorded(error="it has not finished a step")
        if (jax := sys.modules.get("jax")) is None:
            return Recorded(error="the process that reports has not imported JAX")
        raw, options = Path(order.folder, "raw"), {}
        if hasattr(jax.profiler, "ProfileOptions"):
            options["profiler_options"] = chosen = jax.profiler.ProfileOptions()
            # Tracing each Python call would slow the steps that are being measured.
            chosen.python_tracer_level = 0
        jax.profiler.start_trace(str(raw), **options)
        try:
            # The step that is under way now is only partly in the trace.
            partial = self._wait_for(order, max(self._step or 0, self.reported_step) + 1) or 0
            self._wait_for(order, partial + order.steps)
            last = self._step or 0
        finally:
            jax.profiler.stop_trace()
        if not partial or last <= partial:
            shutil.rmtree(raw, ignore_errors=True)
            return Recorded(error="it finished no whole step while it was being recorded")
        # Viewers show the files of one folder as the hosts of one run.
        run = Path(order.folder, "trace", "plugins", "profile", order.run)
        run.mkdir(parents=True)
        for suffix in (".xplane.pb", ".trace.json.gz"):
            for file in raw.rglob(f"*{suffix}"):
                file.rename(run / f"{order.name}{suffix}")
        shutil.rmtree(raw, ignore_errors=True)
        return Recorded(partial + 1, last)

    def _wait_for(self, order: RecordProfile, step: int) -> int | None:
        """The newest step, once that is at least `step`. `None` if the recording must end first."""

        def has_come() -> bool:
            return self._step is not None and self._step >= step

        with self._changed:
            self._changed.wait_for(lambda: has_come() or self._order is not order, _LONGEST_S)
            return self._step if has_come() else None


#: JAX has one profiler for each process.
profiler = Profiler()
