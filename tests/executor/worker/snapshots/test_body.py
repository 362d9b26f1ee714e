import jax
import jax.numpy as jnp
import numpy as np
import pytest

from podyard_executor.worker.snapshots import body
from podyard_executor.worker.snapshots.body import Body, copy_pieces


@pytest.mark.parametrize(
    ("on_accelerator", "order"), [(False, ["target", "copied"]), (True, ["copied", "target"])]
)
def test_arrays_are_released_as_early_as_they_can_be(monkeypatch, on_accelerator, order):
    monkeypatch.setattr(
        body, "is_on_accelerator", lambda array: on_accelerator and isinstance(array, jax.Array)
    )
    arrays = [jnp.arange(5, dtype=jnp.bfloat16), np.arange(6).reshape(2, 3).T, jnp.zeros((0, 2))]
    expected = b"".join(np.asarray(array).tobytes() for array in arrays)
    packed, calls = Body.of(arrays), []

    def target():
        calls.append("target")
        return memoryview(bytearray(packed.size))

    def on_copied():
        calls.append("copied")
        arrays[1][...] = -1

    assert copy_pieces(packed.pieces, target, on_copied) == expected
    assert calls == order


def test_an_array_can_be_donated_once_it_is_copied(monkeypatch):
    monkeypatch.setattr(body, "_BLOCK_BYTES", 2**20)
    array, reused = jnp.arange(2**22), []
    expected, address = np.array(array).tobytes(), array.unsafe_buffer_pointer()

    def on_copied():
        reused.append(jax.jit(jnp.negative, donate_argnums=0)(array).unsafe_buffer_pointer())

    buffer = memoryview(bytearray(array.nbytes))
    assert copy_pieces(Body.of([array]).pieces, lambda: buffer, on_copied) == expected
    assert reused == [address]
