import numpy as np
import pytest

from podyard_executor.common.snapshot_slots import Damaged
from podyard_executor.worker.state import boxes
from podyard_executor.worker.state.arrays import Leaf
from podyard_executor.worker.state.lazy_arrays import Chunk, LazyArray

VALUES = np.arange(35, dtype=np.int32).reshape(5, 7)
CHUNKS = list(boxes.split(boxes.covering(VALUES.shape), (2, 4)))


def stored_as(regions, reads):
    def chunk(box):
        return Chunk(box, lambda: reads.append(box) or VALUES[boxes.to_slices(box)])

    return LazyArray(Leaf(("w",), "int32", VALUES.shape), lambda: map(chunk, regions))


def test_only_the_chunks_that_overlap_are_read_and_each_once():
    reads = []
    array = stored_as([box for box in CHUNKS for _ in range(2)], reads)
    np.testing.assert_array_equal(array[1:3, 5:], VALUES[1:3, 5:])
    assert reads == [((0, 2), (4, 7)), ((2, 4), (4, 7))]
    np.testing.assert_array_equal(np.asarray(array), VALUES)


def test_a_missing_chunk_is_damage():
    with pytest.raises(Damaged, match="some of w is missing"):
        np.asarray(stored_as(CHUNKS[1:], []))
