"""A job's executables in durable storage, so that it compiles nothing again on new hosts."""

import contextlib
import functools
import hashlib
import hmac
import sys
import time
from pathlib import Path

import tensorstore as ts

from podyard_shared import storage

#: Under the job's checkpoint folder.
FOLDER = ".executables"
#: Storage that takes longer than this over one executable is no faster than the compiler.
_TIMEOUT_S = 60.0
_SIGNATURE_BYTES = hashlib.sha256().digest_size


class ExecutableStore:
    """Reads and writes one job's executables beside its checkpoints.

    Loading an executable runs code, and others may be able to write to the folder. So each file
    starts with a signature by the job's token, and any other file counts as missing. Storage that
    fails costs only compiling: the failure is logged once, and the store does nothing after it.
    """

    def __init__(self, checkpoint_folder: str, token: str, receipts: Path) -> None:
        """`receipts` is a folder on this host that records which executables are in storage."""
        self._folder = storage.locate(checkpoint_folder) / FOLDER
        self._token, self._receipts = token.encode(), receipts
        self._writes: dict[str, ts.Future[ts.KvStore.TimestampedStorageGeneration]] = {}
        self._has_failed = False

    def read(self, key: str) -> bytes | None:
        if self._has_failed:
            return None
        try:
            stored = self._storage.read(self._name(key)).result(_TIMEOUT_S).value
        except (ValueError, OSError) as error:
            self._fail(error)
            return None
        signature, data = stored[:_SIGNATURE_BYTES], stored[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._sign(key, data)):
            return None
        self._leave_receipt(key)
        return data

    def write(self, key: str, data: bytes) -> None:
        """Start to write an executable in the background, unless it is known to be there."""
        if self._has_failed or key in self._writes or (self._receipts / key).exists():
            return
        try:
            write = self._storage.write(self._name(key), self._sign(key, data) + data)
        except (ValueError, OSError) as error:
            self._fail(error)
            return
        self._writes[key] = write
        write.add_done_callback(lambda _: self._note_written(key))

    def wait_until_written(self) -> None:
        deadline = time.time() + _TIMEOUT_S
        for key, write in self._writes.items():
            with contextlib.suppress(TimeoutError):
                write.exception(deadline=deadline)
                self._note_written(key)

    @functools.cached_property
    def _storage(self) -> ts.KvStore:
        # TensorStore would take an s3:// URL to Amazon, whatever server the job names.
        spec, context = self._folder.tensorstore_spec(), ts.Context(storage.tensorstore_settings())
        return ts.KvStore.open(spec, context=context).result(_TIMEOUT_S)

    def _name(self, key: str) -> str:
        """Jobs that share a folder have the same keys, but each has names of its own."""
        return hmac.new(self._token, f"name {key}".encode(), "sha256").hexdigest()[:32]

    def _sign(self, key: str, data: bytes) -> bytes:
        signature = hmac.new(self._token, f"data {key}".encode(), "sha256")
        signature.update(data)
        return signature.digest()

    def _note_written(self, key: str) -> None:
        if error := self._writes[key].exception():
            self._fail(error)
        else:
            self._leave_receipt(key)

    def _leave_receipt(self, key: str) -> None:
        with contextlib.suppress(OSError):  # With no receipt, it is only written once more.
            self._receipts.mkdir(exist_ok=True)
            (self._receipts / key).touch()

    def _fail(self, error: object) -> None:
        if not self._has_failed:
            cause = str(error).partition("\n")[0][:300]
            print(f"podyard: cannot keep executables in {self._folder}: {cause}", file=sys.stderr)
        self._has_failed = True
