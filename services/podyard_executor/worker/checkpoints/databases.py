"""TensorStore: opening a checkpoint's databases and arrays, and what its errors mean.

Storage that fails raises `StorageError`, and may work again. Only what is wrong with the stored
bytes themselves, or their absence, raises `Damaged`.
"""

import contextlib
import errno
import json
import os
import re
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import tensorstore

from podyard_executor.common.snapshot_slots import Damaged
from podyard_proto.parsing import InvalidInput
from podyard_shared.storage import Location, tensorstore_settings

T = TypeVar("T")

MANIFEST_FILE = "manifest.ocdbt"
#: Each file is one request, and the files of one commit are sent at the same time.
_FILE_BYTES = 2**27
#: Orbax's own settings: a small value is kept with its key, and all keys fit in one node.
_CONFIG = {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 100_000_000}
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 30.0
_CAUSE_CHARS = 300
_STATUS = re.compile(r"[A-Z_]{4,}(?=: )")
_DAMAGE = {"DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE", "INVALID_ARGUMENT", "FAILED_PRECONDITION"}


class StorageError(OSError):
    """Storage failed or refused, which says nothing of what is in it."""


class StorageDenied(StorageError, PermissionError):
    """Storage refused the credentials, so trying again at once is of no use."""


def new_context() -> tensorstore.Context:
    """What the databases of one checkpoint share: threads, and a cache of their keys."""
    return tensorstore.Context(
        tensorstore_settings()
        | {
            "file_io_concurrency": {"limit": 32},
            "cache_pool#keys": {"total_bytes_limit": 100_000_000},
        }
    )


def _open(
    folder: Location, context: tensorstore.Context, manifest: bytes | None, **options: object
) -> tuple[tensorstore.KvStore, tensorstore.KvStore]:
    """A database whose files are in `folder`, and the memory that holds its manifest."""
    in_memory = {"driver": "memory", "path": f"{secrets.token_hex(8)}/"}
    memory = tensorstore.KvStore.open(in_memory, context=context).result()
    if manifest is not None:
        memory.write(MANIFEST_FILE, manifest).result()
    spec = {"driver": "ocdbt", "base": folder.tensorstore_spec(), "manifest": in_memory}
    spec["cache_pool"] = "cache_pool#keys"
    return tensorstore.KvStore.open(spec | options, context=context).result(), memory


def open_database(
    folder: Location, context: tensorstore.Context, manifest: bytes | None = None
) -> tensorstore.KvStore:
    """A database to read. Its manifest is read only once, or is that of a `NewDatabase`."""
    return _open(folder, context, manifest or (folder / MANIFEST_FILE).read())[0]


class NewDatabase:
    """A database that is being written. Others can open it once it is published.

    Every commit replaces a database's manifest, and Google Cloud Storage allows one update of an
    object a second. So the manifest stays in memory, and is stored once.
    """

    def __init__(self, folder: Location, context: tensorstore.Context) -> None:
        self._folder = folder
        self.store, self._memory = _open(
            folder, context, None, config=_CONFIG, target_data_file_size=_FILE_BYTES
        )

    @contextlib.contextmanager
    def commit(self) -> Iterator[tensorstore.KvStore]:
        """A view whose writes are held in memory, and stored together when the block ends."""
        with tensorstore.Transaction(atomic=True) as transaction:
            yield self.store.with_transaction(transaction)

    @property
    def manifest(self) -> bytes:
        """What leads to all the commits so far. It is empty before the first."""
        manifest: bytes = self._memory.read(MANIFEST_FILE).result().value
        return manifest

    def publish(self) -> None:
        if manifest := self.manifest:
            (self._folder / MANIFEST_FILE).write(manifest)


def open_array(
    store: tensorstore.KvStore, name: str, *, zarr3: bool = False, has_gaps: bool = False
) -> tensorstore.TensorStore:
    """One array, with none of its values read. Unless it `has_gaps`, a lost chunk is an error."""
    spec = {"driver": "zarr3" if zarr3 else "zarr", "fill_missing_data_reads": has_gaps}
    return tensorstore.open(spec, kvstore=_within(store, name), open=True, read=True).result()


def open_to_write(commit: tensorstore.KvStore, name: str, header: bytes) -> tensorstore.TensorStore:
    """One array of a commit, whose header the caller stores."""
    spec = {"driver": "zarr", "metadata": json.loads(header)}
    return tensorstore.open(
        spec | {"store_data_equal_to_fill_value": True},
        kvstore=_within(commit, name),
        transaction=commit.transaction,
        open=True,
        assume_metadata=True,
    ).result()


def _within(store: tensorstore.KvStore, name: str) -> tensorstore.KvStore:
    within = store.copy()
    within.path += f"{name.removesuffix('/')}/"
    return within


@contextlib.contextmanager
def plain_errors(doing: str) -> Iterator[None]:
    """Raise any error as `Damaged` or `StorageError`, in one line that starts with `doing`."""
    try:
        yield
    except (InvalidInput, Damaged, MemoryError):
        raise
    except (FileNotFoundError, NotADirectoryError) as error:
        raise Damaged(f"{doing}: {error}") from error
    except OSError as error:
        raise _os_error(
            error.errno, f"{doing}: {error}", isinstance(error, PermissionError)
        ) from error
    except Exception as error:
        raise _translate(str(error), doing) from error


def _translate(text: str, doing: str) -> Exception:
    """TensorStore raises `ValueError` for everything. Its text starts with a status."""
    status = found[0] if (found := _STATUS.match(text)) else "DATA_LOSS"
    http = re.search(r"http_response_code='(\d+)'", text)
    system = re.search(r"os_error_code='(\d+)'", text)
    number = int(system[1]) if system else None
    cause = os.strerror(number) if number else _short(text)
    is_refused = http and http[1] not in ("404", "416")
    if status in _DAMAGE and not is_refused and number in (None, errno.ENOENT, errno.ENOTDIR):
        return Damaged(f"{doing}: {cause}")
    cause += f" (HTTP {http[1]})" if http else ""
    return _os_error(
        number, f"{doing}: {cause}", status in ("PERMISSION_DENIED", "UNAUTHENTICATED")
    )


def _short(text: str) -> str:
    """TensorStore puts the cause last, and follows it with a page of notes in brackets."""
    line = re.split(r" \[[\w ]+='|\n", text)[0]
    return line if len(line) <= _CAUSE_CHARS else f"...{line[-_CAUSE_CHARS:]}"


def _os_error(number: int | None, text: str, is_denied: bool) -> OSError:
    error = StorageDenied(text) if is_denied else StorageError(text)
    error.errno = number
    return error


def patiently(attempt: Callable[[], T], patience_s: float) -> T:
    """Call `attempt` again, with longer and longer pauses, while storage fails."""
    deadline, pause_s = time.monotonic() + patience_s, _FIRST_PAUSE_S
    while True:
        try:
            return attempt()
        except OSError as error:
            if isinstance(error, PermissionError) or time.monotonic() + pause_s > deadline:
                raise
            print(f"podyard: {error}; trying again in {pause_s:g} s", file=sys.stderr)
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


def read_patiently(attempt: Callable[[], T], path: str, patience_s: float) -> T:
    """As `patiently`, with plain errors that name the checkpoint at `path`."""
    return patiently(plain_errors(f"cannot read the checkpoint {path}")(attempt), patience_s)
