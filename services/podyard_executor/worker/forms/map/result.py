"""A `Map` job's result so far, as part of its state; and what `podyard.load` makes of it.

The result is in the snapshot with the step that it belongs to, so no sample is counted twice or
missed. Gathered rows fill a buffer there. Rank 0 writes a full buffer as a shard at the start of
the next step. No worker can finish that step without rank 0, so no snapshot holds a buffer that was
reused before its rows were written.
"""

import os
import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from podyard_executor.common import checkpoint_paths
from podyard_executor.worker.exit_reasons import WorkerFault
from podyard_executor.worker.forms.map import aggregates, row_files
from podyard_executor.worker.state.arrays import (
    HostArray,
    KeyPath,
    Leaf,
    ProgramState,
    PyTree,
    StateArray,
    describe,
)
from podyard_proto.output import Outcome
from podyard_shared import storage

SHARD_BYTES = 2**24
#: The top-level names in a `Map`'s stored state, apart from "params". "result" has the aggregates
#: and any gathered rows that fit in one shard; "last_shard" has the buffers of those that do not;
#: "tally" has the bookkeeping: skipped samples, the shards' folder and the running totals.
PARTS = "result", "last_shard", "tally"

_MOST_SKIPS = 2**14
_PATH_BYTES = 4200


class MapResult:
    """The totals, the buffers of gathered rows and the skipped samples of a `Map` job."""

    def __init__(
        self, outputs: PyTree, columns: Sequence[aggregates.Column], length: int, batch_size: int
    ) -> None:
        self._columns, self._batch_size = columns, batch_size
        gathered = {i: column for i, column in enumerate(columns) if column.kind == "gather"}
        batch_bytes = batch_size * sum(column.row_bytes for column in gathered.values())
        self._shard_rows = min(length, batch_size * max(1, SHARD_BYTES // max(batch_bytes, 1)))
        self._writes_shards = bool(gathered) and self._shard_rows < length
        self.totals = aggregates.Totals(columns)
        self._buffers = {
            i: np.zeros((self._shard_rows, *c.shape), c.dtype) for i, c in gathered.items()
        }
        #: Each row is the start and the stop of a range of skipped samples. Unused rows are zeros.
        self._skips = np.zeros((min(length, _MOST_SKIPS), 2), np.int64)
        #: The path of the shards' folder, as bytes, since the state holds only arrays.
        self._folder = np.zeros(_PATH_BYTES * self._writes_shards, np.uint8)

        scalars = jax.tree.map(lambda _: 0, outputs, is_leaf=aggregates.is_mean)
        paths = [leaf.path for leaf in describe(scalars)]
        roots = [
            "last_shard" if self._writes_shards and i in gathered else "result"
            for i in range(len(paths))
        ]
        stored_paths = [(root, *path) for root, path in zip(roots, paths, strict=True)]
        stored_paths += [("tally", "skips"), ("tally", "folder")]
        stored_paths += [("tally", "totals", i) for i in range(len(self.totals.arrays))]
        #: The names and shapes of `arrays`.
        self.leaves = tuple(
            Leaf(path, array.dtype.name, array.shape)
            for path, array in zip(stored_paths, self.arrays, strict=True)
        )

    @property
    def arrays(self) -> list[HostArray]:
        found = dict(zip(self.totals.columns, self.totals.results(), strict=True)) | self._buffers
        return [*(found[i] for i in sorted(found)), self._skips, self._folder, *self.totals.arrays]

    def initial(self, folder: str) -> list[HostArray]:
        """The arrays of an empty result.

        Shards will go to `folder`, even if another job goes on from this one's checkpoint.
        """
        if self._writes_shards:
            self._folder = np.frombuffer(os.fsencode(folder).ljust(_PATH_BYTES, b"\0"), np.uint8)
        return self.arrays

    def restore(self, arrays: Sequence[StateArray]) -> None:
        self._buffers = {index: np.asarray(arrays[index]).copy() for index in self._buffers}
        self._skips, self._folder, *totals = (
            np.asarray(a).copy() for a in arrays[len(self._columns) :]
        )
        self.totals = aggregates.Totals(self._columns, totals)

    def is_full_after(self, steps: int) -> bool:
        """Whether `write_if_full` may have something to write after this many batches."""
        return self._writes_shards and steps * self._batch_size % self._shard_rows == 0

    def write_if_full(self) -> None:
        """Write each buffer as a shard, if the last batch filled it."""
        done = self.totals.succeeded + self.totals.skipped
        if self._writes_shards and done and done % self._shard_rows == 0:
            for index, buffer in self._buffers.items():
                row_files.write(
                    storage.locate(_decode_path(self._folder)),
                    index,
                    done - self._shard_rows,
                    buffer,
                )

    def add(self, records: HostArray) -> Outcome:
        """Add the records of the next batch. Returns whether all, some or none succeeded."""
        for record in records:
            first, count = self.totals.succeeded + self.totals.skipped, int(record["rows"])
            for index, buffer in self._buffers.items():
                rows = buffer[first % self._shard_rows :][:count]
                if record["failed"]:
                    rows[...] = np.nan if jnp.issubdtype(rows.dtype, jnp.inexact) else 0
                else:
                    raw = record[str(index)][:count].reshape(-1)
                    rows[...] = raw.view(rows.dtype).reshape(rows.shape)
            if record["failed"]:
                self._skip(first, first + count)
            self.totals.add(record)
        failed = records["failed"][records["rows"] > 0]
        return "failed" if failed.all() else "partial_success" if failed.any() else "success"

    def _skip(self, start: int, stop: int) -> None:
        used = int(np.count_nonzero(self._skips[:, 1]))
        if used and self._skips[used - 1, 1] == start:
            self._skips[used - 1, 1] = stop
        elif used < len(self._skips):
            self._skips[used] = start, stop
        else:
            raise WorkerFault("fatal", f"more than {used:,} partitions failed; the log says why")


def present(state: ProgramState, path: str) -> list[tuple[Leaf, StateArray]]:
    """Turn the `PARTS` of a `Map`'s checkpoint into the leaves that `podyard.load` returns."""
    leaves = state.manifest.leaves
    tally = {
        leaf.path[1:]: a
        for leaf, a in zip(leaves, state.arrays, strict=True)
        if leaf.path[0] == "tally"
    }
    done, length = int(tally["totals", 0].sum()), state.manifest.recipe["samples"]
    skipped = np.concatenate([np.arange(*skip) for skip in tally[("skips",)]])
    root = "result" if done == length else "partial_result"
    found: list[tuple[KeyPath, StateArray]] = []
    for index, (leaf, array) in enumerate(zip(leaves, state.arrays, strict=True)):
        if leaf.path[0] == "last_shard":
            folder = storage.locate(_decode_path(tally[("folder",)]))
            # The job's folder may have been moved since.
            checkpoint = checkpoint_paths.find_checkpoint(path)
            fetched = checkpoint / folder.name
            beside = fetched if fetched.children() else checkpoint.parent / folder.name
            array = row_files.RowFiles(beside if beside.children() else folder, index, done, array)
        elif leaf.path[0] == "result" and state.manifest.recipe.get(f"gathers_{index}"):
            array = array[:done]
        if leaf.path[0] != "tally":
            found.append(((root, *leaf.path[1:]), array))
    outcome = "unfinished" if done < length else "partial_success" if skipped.size else "success"
    if skipped.size:
        warnings.warn(
            f"{path} holds a partial result: {skipped.size:,} of {length:,} samples were skipped; "
            'see "failed_samples"',
            stacklevel=3,
        )
    found += [(("outcome",), outcome), (("failed_samples",), skipped)]
    return [(Leaf(key_path, "", ()), value) for key_path, value in found]


def _decode_path(array: HostArray) -> str:
    return os.fsdecode(array.tobytes().rstrip(b"\0"))
