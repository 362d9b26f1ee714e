from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from podyard_executor.worker.exit_reasons import WorkerFault, exit_for
from podyard_executor.worker.state.boxes import split
from podyard_proto.limits import REASON_CHARS
from podyard_proto.parsing import InvalidInput


def test_a_diagnosed_error_keeps_its_kind_and_has_no_traceback():
    exit = exit_for(WorkerFault("corrupt", "wrong bits", ("h1",)))
    assert (exit.kind, exit.detail, exit.hosts) == ("corrupt", "wrong bits", ("h1",))
    exit = exit_for(InvalidInput("no steps"))
    assert (exit.kind, exit.detail) == ("fatal", "no steps")


def test_a_traceback_shows_only_the_users_frames():
    def users_shape():
        yield 1 // 0

    with pytest.raises(ZeroDivisionError) as raised:
        split(((0, 4),), users_shape())
    assert any(entry.name == "split" for entry in raised.traceback)
    exit = exit_for(raised.value)
    assert exit.kind == "error" and exit.detail.startswith("ZeroDivisionError: integer division")
    assert "in users_shape" in exit.detail and "boxes.py" not in exit.detail


def test_a_long_error_keeps_its_first_line_and_its_end():
    detail = exit_for(ValueError("\udc80first\n" + "x" * REASON_CHARS + "last")).detail
    assert detail.startswith("ValueError: ?first\n") and detail.endswith("last")
    assert len(detail) == REASON_CHARS


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("UNKNOWN: Gloo all-reduce failed: Connection reset by peer", "collective"),
        ("INTERNAL: Buffer Definition Event: Gloo collective permute failed", "collective"),
        ("INTERNAL: NCCL operation ncclAllReduce(...) failed: remote process exited", "collective"),
        ("UNAVAILABLE: failed to connect to all addresses", "collective"),
        ("INTERNAL: NCCL operation failed: Cuda failure 2 'out of memory'", "error"),
        ("INVALID_ARGUMENT: Executable expected parameter 0 of size 8", "error"),
        ("INTERNAL: CpuCallback error: Traceback\nConnection refused", "error"),
        ("FAILED_PRECONDITION: the matrix is singular", "error"),
        ("my own server says: connection refused", "error"),
    ],
)
def test_only_a_failed_collective_is_blamed_on_peers(text, kind):
    exit = exit_for(RuntimeError(text))
    assert exit.kind == kind and text.split("\n")[0] in exit.detail


def test_a_callbacks_own_error_is_the_headline():
    def refuse(_):
        raise ValueError("a bad row\nand more about it")

    with pytest.raises(Exception, match="a bad row") as raised:
        jax.jit(lambda x: jax.pure_callback(refuse, x, x))(1.0).block_until_ready()
    exit = exit_for(raised.value)
    assert (exit.kind, exit.detail.partition("\n")[0]) == ("error", "ValueError: a bad row")


def test_a_traceback_leaves_out_the_thread_pool_that_carried_it():
    with ThreadPoolExecutor(1) as pool, pytest.raises(ZeroDivisionError) as raised:
        pool.submit(lambda: 1 // 0).result()
    detail = exit_for(raised.value).detail
    assert "<lambda>" in detail
    assert "concurrent" not in detail
