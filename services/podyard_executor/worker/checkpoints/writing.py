"""Writing a state as a checkpoint: each host's share, and then the lead's commit."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import psutil
import tensorstore

from podyard_executor.common import checkpoint_paths
from podyard_executor.common.snapshot_slots import Damaged
from podyard_executor.common.threads import map_in_threads, map_requests
from podyard_executor.worker.checkpoints import (
    databases,
    frozen,
    metadata,
    orbax_files,
    reading,
    shares,
)
from podyard_executor.worker.checkpoints.databases import NewDatabase
from podyard_executor.worker.checkpoints.metadata import Metadata
from podyard_executor.worker.checkpoints.reading import StoredArrays
from podyard_executor.worker.checkpoints.shares import Piece
from podyard_executor.worker.state import boxes
from podyard_executor.worker.state.arrays import HostArray, ProgramState
from podyard_executor.worker.state.lazy_arrays import LazyArray
from podyard_shared import storage
from podyard_shared.storage import Location

#: A commit is held in memory until it is stored, so this bounds what a writer needs.
_COMMIT_BYTES = 2**29
_LEAST_COMMIT_BYTES = 2**25
#: A large share takes at least this many, so that most of it is read back during the writing.
_LEAST_COMMITS = 4
#: In a share's folder: the checksum of each chunk, by its key. It is the share's last file.
_CHECKSUMS_FILE = "checksums.json"


def write_checkpoint(path: str, state: ProgramState) -> None:
    """Write all of a checkpoint from this process. Raises `OSError` or `Damaged`."""
    CheckpointWriter(path, store_frozen(path, state)).write_alone()


def store_frozen(
    path: str, state: ProgramState, on_transfer: Callable[[int], None] = lambda _: None
) -> ProgramState:
    """Store any frozen arrays, unless storage has them. Returns what is left for `path` itself."""
    own, once = frozen.split(state)
    if once and not frozen.find(checkpoint := storage.locate(path), own):
        place = str(frozen.new_place(checkpoint, own))
        writer = CheckpointWriter(place, once, on_transfer=on_transfer)
        try:
            writer.write_alone()
        except OSError:
            writer.clear()  # Pruning knows only the steps' own checkpoints.
            raise
    return own


class CheckpointWriter:
    """One host's hand in one checkpoint. Its methods raise `OSError` or `Damaged`."""

    def __init__(
        self,
        path: str,
        state: ProgramState,
        hosts: Sequence[str] = ("",),
        on_transfer: Callable[[int], None] = lambda _: None,
    ) -> None:
        """Each of `hosts` has a share. `on_transfer` is told how many bytes are about to move."""
        self._checkpoint, self._state, self._on_transfer = storage.locate(path), state, on_transfer
        self._draft = checkpoint_paths.draft_of(self._checkpoint)
        self._division = shares.divide(state, hosts)
        self._context = databases.new_context()
        self._errors = functools.partial(databases.plain_errors, f"cannot write {path}")

    def write_alone(self) -> None:
        self.clear()
        self.write_share(0)
        self.commit([0])

    def clear(self) -> None:
        """Remove what an earlier attempt left. The lead does this before any share is written."""
        with self._errors():
            checkpoint_paths.discard(self._checkpoint)

    def write_share(self, index: int, folder: int | None = None) -> None:
        """Write a share, and read all of it back. Its folder's number is by default its index."""
        place = self._folder(index if folder is None else folder)
        checksums: dict[str, str] = {}
        with self._errors(), ThreadPoolExecutor(1, "proof") as prover:
            database = NewDatabase(place, self._context)
            # Each commit is read back while the next is written, since a link carries both ways.
            proof, unproved_bytes = prover.submit(lambda: None), 0
            for batch in _batches(self._division.shares[index]):
                nbytes = sum(piece.nbytes for piece in batch)
                self._on_transfer(nbytes + unproved_bytes)
                checksums |= self._write_batch(database, batch, nbytes)
                proof.result()
                stored = StoredArrays(place, str(self._checkpoint), manifest=database.manifest)
                proof, unproved_bytes = prover.submit(self._prove, stored, batch, checksums), nbytes
            self._on_transfer(unproved_bytes)
            database.publish()
            proof.result()
            (place / _CHECKSUMS_FILE).write(msgspec.json.encode(checksums))

    def has_share(self, folder: int) -> bool:
        """Whether this host can see a finished share. It cannot if hosts have separate disks."""
        with self._errors():
            return (self._folder(folder) / _CHECKSUMS_FILE).is_file()

    def commit(self, folders: Sequence[int]) -> None:
        """Join the shares in these folders, prove the result readable, and make it count."""
        self._on_transfer(0)
        with self._errors():
            checksums = self._join([self._folder(number) for number in folders])
            described = self._describe(checksums)
            tree = orbax_files.encode_tree(described.manifest.leaves)
            (self._draft / orbax_files.TREE_FILE).write(tree)
            encoded = orbax_files.encode_checkpoint({metadata.KEY: described})
            (self._draft / orbax_files.CHECKPOINT_FILE).write(encoded)
            # Every chunk has been read back from its share. This reads through what joins them.
            if reading.read_metadata(self._draft) != described:
                raise Damaged(f"the metadata of {self._draft} reads back wrongly")
            samples = [min(s, key=lambda piece: piece.nbytes) for s in self._division.shares if s]
            self._on_transfer(sum(piece.nbytes for piece in samples))
            self._prove(StoredArrays(self._draft, str(self._checkpoint)), samples, checksums)
            checkpoint_paths.commit(self._checkpoint)

    def _folder(self, number: int) -> Location:
        return self._draft / orbax_files.share_folder(number)

    def _header(self, index: int) -> tuple[str, bytes]:
        leaf, shape = self._state.manifest.leaves[index], self._division.chunk_shapes[index]
        header = orbax_files.array_header(leaf, shape, self._state.arrays[index].dtype)
        return orbax_files.header_key(self._division.names[index]), header

    def _write_batch(
        self, database: NewDatabase, batch: Sequence[Piece], nbytes: int
    ) -> dict[str, str]:
        """Store chunks in one commit. Returns their checksums, by key."""
        with database.commit() as store:
            for leaf in {piece.leaf for piece in batch}:
                store.write(*self._header(leaf)).result()
            found = map_in_threads(functools.partial(self._put, store), batch, nbytes)
        return {piece.key: checksum for piece, checksum in zip(batch, found, strict=True)}

    def _put(self, store: tensorstore.KvStore, piece: Piece) -> str:
        """Add a chunk to a commit, and return its checksum."""
        name, (chunk, checksum) = self._division.names[piece.leaf], self._values(piece)
        target = databases.open_to_write(store, name, self._header(piece.leaf)[1])
        values = np.frombuffer(metadata.stored_bytes(chunk), target.dtype.numpy_dtype)
        # TensorStore makes no copy. If the values changed before the commit, the proof would fail.
        target[boxes.to_slices(piece.box)].write(
            values.reshape(chunk.shape), can_reference_source_data_indefinitely=True
        ).result()
        return checksum

    def _values(self, piece: Piece) -> tuple[HostArray, str]:
        """A chunk's values, with no copy where that can be, and their checksum."""
        array = self._state.arrays[piece.leaf]
        if not isinstance(array, LazyArray):
            values = np.asarray(array)[boxes.to_slices(piece.box)]
        elif (chunk := array.chunk_at(piece.box)) and metadata.is_stored_as_it_is(array.dtype):
            values = chunk.read()
            if chunk.checksum is not None:
                # The proof then compares storage with the snapshot as it was sealed.
                return values, metadata.as_text(chunk.checksum)
        else:
            values = array.read(piece.box)
        return values, metadata.checksum(values)

    def _prove(
        self, stored: StoredArrays, pieces: Sequence[Piece], checksums: dict[str, str]
    ) -> None:
        """Read chunks from storage as a restore would, with nothing cached from the write."""
        leaves, names = self._state.manifest.leaves, self._division.names

        def read(piece: Piece) -> None:
            stored.read(names[piece.leaf], leaves[piece.leaf], piece.box, checksums[piece.key])

        map_requests(read, pieces)

    def _join(self, folders: Sequence[Location]) -> dict[str, str]:
        """Make the database that points into the shares. Returns all their checksums, by key."""

        def open_share(folder: Location) -> tuple[dict[str, str], tensorstore.KvStore | None]:
            own = msgspec.json.decode((folder / _CHECKSUMS_FILE).read(), type=dict[str, str])
            return own, databases.open_database(folder, self._context) if own else None

        checksums: dict[str, str] = {}
        opened = map_requests(open_share, folders)
        joined = NewDatabase(self._draft, self._context)
        with joined.commit() as store:
            copies = [
                share.experimental_copy_range_to(store) for _, share in opened if share is not None
            ]
            for copy in copies:
                copy.result()
        joined.publish()
        for own, _ in opened:
            checksums |= own
        listed = {key.decode() for key in joined.store.list().result()}
        for share in self._division.shares:
            for piece in share:
                if piece.key not in listed or piece.key not in checksums:
                    raise Damaged(f"no host wrote {piece.key} in {self._draft}")
        return checksums

    def _describe(self, checksums: dict[str, str]) -> Metadata:
        state, shapes = self._state, self._division.chunk_shapes
        by_leaf: list[list[str]] = [[] for _ in shapes]
        for piece in sorted(piece for share in self._division.shares for piece in share):
            by_leaf[piece.leaf].append(checksums[piece.key])
        return Metadata(metadata.FORMAT, state.step, state.manifest, shapes, by_leaf)


def _batches(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    even_part = sum(piece.nbytes for piece in pieces) // _LEAST_COMMITS
    room = psutil.virtual_memory().available // 16
    most = min(_COMMIT_BYTES, max(_LEAST_COMMIT_BYTES, min(even_part, room)))
    batch, nbytes = list[Piece](), 0
    for piece in pieces:
        if batch and nbytes + piece.nbytes > most:
            yield batch
            batch, nbytes = [], 0
        batch.append(piece)
        nbytes += piece.nbytes
    if batch:
        yield batch
