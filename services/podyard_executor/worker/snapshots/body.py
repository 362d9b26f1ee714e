"""A snapshot's body before it is written, and its way from the devices into a slot."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from podyard_executor.common.threads import map_in_threads
from podyard_executor.worker.state.arrays import StateArray, raw_bytes

#: A large array is copied in blocks of this size, so that several threads can share it.
_BLOCK_BYTES = 2**26


class PlacedArray(NamedTuple):
    """An array that is all on one device or in host memory, and where it goes in a body."""

    start: int
    array: StateArray

    @property
    def stop(self) -> int:
        return self.start + int(self.array.nbytes)


@dataclass(frozen=True)
class Body:
    """What a format puts in a slot: pieces, one after another with no gap, and then an ending."""

    pieces: list[PlacedArray]
    #: Makes the ending from the bytes of all the pieces.
    ending: Callable[[memoryview], bytes] = lambda _: b""

    @classmethod
    def of(cls, arrays: Sequence[StateArray]) -> "Body":
        starts = itertools.accumulate((int(array.nbytes) for array in arrays), initial=0)
        return cls(
            [PlacedArray(start, array) for start, array in zip(starts, arrays, strict=False)]
        )

    @property
    def size(self) -> int:
        """The bytes of the pieces, without the ending."""
        return self.pieces[-1].stop if self.pieces else 0

    def __iter__(self) -> Iterator[bytes | memoryview]:
        """The whole body, for `Slot.fill`. This makes a copy of it, so it suits only small ones."""
        data = memoryview(bytearray(self.size))
        copy_pieces(self.pieces, lambda: data, lambda: None)
        return iter((data, self.ending(data)))


def copy_pieces(
    pieces: Sequence[PlacedArray], target: Callable[[], memoryview], on_copied: Callable[[], None]
) -> memoryview:
    """Copy pieces to their places in the buffer that `target` gives, and return that buffer.

    `on_copied` is called as soon as the arrays may be donated or changed. For an accelerator's,
    that is once they are in host memory, before the buffer is even asked for. Any other array is in
    host memory already, and is free only when the buffer has it.
    """
    remote = [piece for piece in pieces if is_on_accelerator(piece.array)]
    local = [piece for piece in pieces if not is_on_accelerator(piece.array)]
    for piece in remote:
        piece.array.copy_to_host_async()  # All devices send at once.
    if remote:
        # Beside an accelerator's arrays, the others are few and small.
        arrived = [PlacedArray(piece.start, np.array(piece.array)) for piece in local]
        arrived += [PlacedArray(piece.start, np.asarray(piece.array)) for piece in remote]
        on_copied()
        _write(arrived, buffer := target())
    else:
        _write(local, buffer := target())
        on_copied()
    return buffer


def is_on_accelerator(array: StateArray) -> bool:
    return isinstance(array, jax.Array) and next(iter(array.devices())).platform != "cpu"


def _write(pieces: Sequence[PlacedArray], buffer: memoryview) -> None:
    """No view of an array outlives this call, since JAX cannot donate an array that has one."""
    target = np.frombuffer(buffer, np.uint8)
    blocks: list[tuple[NDArray[np.uint8], NDArray[np.uint8]]] = []
    for piece in pieces:
        source = np.frombuffer(raw_bytes(piece.array), np.uint8)
        place = target[piece.start : piece.start + len(source)]
        for at in range(0, len(source), _BLOCK_BYTES):
            blocks.append((place[at : at + _BLOCK_BYTES], source[at : at + _BLOCK_BYTES]))
    nbytes = sum(len(place) for place, _ in blocks)
    map_in_threads(lambda block: np.copyto(*block), blocks, nbytes)
