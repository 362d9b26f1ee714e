"""A job's metrics as TensorBoard's event files, written beside the steps."""

import collections
import struct
import sys
import threading
import time

from podyard_executor.common import checkpoint_paths
from podyard_executor.worker.forms.base import Metrics

_BACKLOG_STEPS = 100_000
_LOCAL_EVERY_S = 0.2
#: An object store cannot append, so there each write makes a file.
_REMOTE_EVERY_S = 60.0


class TensorBoardWriter:
    def __init__(self, folder: str, generation: int, restored: int) -> None:
        self._folder = checkpoint_paths.locate(folder) / "tensorboard"
        self._remote = "://" in folder
        self._generation, self._restored = generation, restored
        self._name = ""
        self._steps: collections.deque[tuple[int, float, Metrics]]
        self._steps = collections.deque(maxlen=_BACKLOG_STEPS)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tensorboard", daemon=True)

    def add(self, step: int, metrics: Metrics) -> None:
        self._steps.append((step, time.time(), metrics))
        if self._thread.ident is None:
            self._thread.start()  # Its imports would hold up the first step.

    def close(self) -> None:
        self._closing.set()
        if self._thread.ident is not None:
            self._thread.join(timeout=30)

    def _run(self) -> None:
        closing, told = False, False
        while not closing:
            closing = self._closing.wait(_REMOTE_EVERY_S if self._remote else _LOCAL_EVERY_S)
            try:
                if self._steps:
                    self._write()
            except Exception as error:  # Each kind of storage has errors of its own.
                self._name = ""  # The file may end in half a record.
                if not told:
                    print(f"podyard: cannot write to {self._folder}: {error}", file=sys.stderr)
                told = True

    def _write(self) -> None:
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.proto.summary_pb2 import Summary
        from tensorboardX.record_writer import masked_crc32c

        now, events = time.time(), []
        if not self._name or self._remote:
            events.append(Event(wall_time=now, file_version="brain.Event:2"))
            self._name = f"events.out.tfevents.{now:.6f}.generation-{self._generation}"
            self._folder.mkdir(parents=True, exist_ok=True)
        if self._restored >= 0:
            # TensorBoard forgets the steps from here on, which this generation runs again.
            start = SessionLog(status=SessionLog.START)
            events.append(Event(wall_time=now, step=self._restored + 1, session_log=start))
        for _ in range(len(self._steps)):
            step, at, metrics = self._steps.popleft()
            values = [
                Summary.Value(tag=name, simple_value=float("nan") if value is None else value)
                for name, value in metrics.items()
            ]
            events.append(Event(wall_time=at, step=step, summary=Summary(value=values)))
        records = bytearray()
        for event in events:
            data = event.SerializeToString()
            for part in (struct.pack("<Q", len(data)), data):
                records += part + struct.pack("<I", masked_crc32c(part))
        with (self._folder / self._name).open("wb" if self._remote else "ab") as file:
            file.write(bytes(records))
        self._restored = -1
