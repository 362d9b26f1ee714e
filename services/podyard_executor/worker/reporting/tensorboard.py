"""A job's metrics as TensorBoard's event files."""

import collections
import contextlib
import io
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO, NamedTuple

from podyard_shared import storage

_BACKLOG_STEPS = 100_000
_LOCAL_EVERY_S = 0.2
#: An object store cannot append, so there each write makes a file.
_REMOTE_EVERY_S = 60.0
_CLOSE_S = 30
#: A path that begins with this and a colon makes tensorboardX open its file with `_EventFiles`.
_SCHEME = "podyard"


class _Step(NamedTuple):
    number: int
    time: float
    metrics: Mapping[str, float | None]


class _EventFiles:
    """A writer factory for tensorboardX, which opens files in the way that checkpoints are.

    Its own would truncate a local file, and would need other libraries and credentials for a URL.
    """

    def open(self, path: str) -> IO[bytes]:
        path = path.removeprefix(f"{_SCHEME}:")
        if storage.is_url(path):
            return _Upload(storage.locate(path))
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        return Path(path).open("ab")


class _Upload(io.BytesIO):
    """A file that is stored as an object when it is closed."""

    def __init__(self, target: storage.Location) -> None:
        super().__init__()
        self._target = target

    def close(self) -> None:
        if not self.closed:
            content = self.getvalue()
            super().close()
            self._target.write(content)


class TensorBoardWriter:
    """Writes each step's metrics to the job's checkpoint folder, from a thread of its own.

    Storage that is slow or fails costs metrics, and never a step.
    """

    def __init__(self, folder: str, generation: int, restored_step: int) -> None:
        self._folder = storage.locate(folder) / "tensorboard"
        self._is_remote = "://" in folder
        self._generation = generation
        #: The generation's first step, until TensorBoard has been told of it.
        self._unannounced_step: int | None = restored_step + 1
        self._file_name = ""
        self._backlog: collections.deque[_Step] = collections.deque(maxlen=_BACKLOG_STEPS)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tensorboard", daemon=True)

    def add(self, step: int, metrics: Mapping[str, float | None]) -> None:
        self._backlog.append(_Step(step, time.time(), metrics))
        if self._thread.ident is None:
            # The thread imports tensorboardX, which must not hold up the first step.
            self._thread.start()

    def close(self) -> None:
        """Write what is left."""
        self._closing.set()
        if self._thread.ident is not None:
            self._thread.join(timeout=_CLOSE_S)

    def _run(self) -> None:
        is_closing, has_warned = False, False
        while not is_closing:
            is_closing = self._closing.wait(_REMOTE_EVERY_S if self._is_remote else _LOCAL_EVERY_S)
            try:
                if self._backlog:
                    self._write_backlog()
            except Exception as error:  # Each kind of storage has errors of its own.
                self._file_name = ""  # The file may end in half a record, so start another.
                if not has_warned:
                    print(f"podyard: cannot write to {self._folder}: {error}", file=sys.stderr)
                has_warned = True

    def _write_backlog(self) -> None:
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.proto.summary_pb2 import Summary
        from tensorboardX.record_writer import RecordWriter, register_writer_factory

        now, events = time.time(), []
        if not self._file_name or self._is_remote:
            events.append(Event(wall_time=now, file_version="brain.Event:2"))
            self._file_name = f"events.out.tfevents.{now:.6f}.generation-{self._generation}"
        if self._unannounced_step is not None:
            # This makes TensorBoard forget the steps from here on, which are being taken again.
            start = SessionLog(status=SessionLog.START)
            events.append(Event(wall_time=now, step=self._unannounced_step, session_log=start))
        for _ in range(len(self._backlog)):
            step = self._backlog.popleft()
            values = [
                Summary.Value(tag=name, simple_value=float("nan") if value is None else value)
                for name, value in step.metrics.items()
            ]
            summary = Summary(value=values)
            events.append(Event(wall_time=step.time, step=step.number, summary=summary))
        register_writer_factory(_SCHEME, _EventFiles())
        path = f"{_SCHEME}:{self._folder / self._file_name}"
        with contextlib.closing(RecordWriter(path)) as records:
            for event in events:
                records.write(event.SerializeToString())
        self._unannounced_step = None
