from types import SimpleNamespace

import jax
import numpy as np
import pytest

from podyard_executor.common import peers
from podyard_executor.common.protocol import Context
from podyard_executor.worker.devices import executables as module
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import SingleProcessGang
from podyard_proto.hosts import Peer


def test_every_rank_runs_the_copy_of_rank_0_even_if_it_has_its_own(tmp_path, monkeypatch):
    keys, hosts = {}, [Peer(host, "127.0.0.1", 0) for host in "ab"]

    def obtain(host, gang, factor):
        (tmp_path / host).mkdir(exist_ok=True)
        context = Context("j-1", None, host, "", (), str(tmp_path / host))
        traced = jax.jit(lambda x: factor * x).trace(1.0)
        return float(Executables(context, gang).for_each_device("scale", traced)[0](1.0))

    def member(rank):
        store = {"set_key": keys.__setitem__, "wait_for_key": keys.__getitem__}
        return SimpleNamespace(rank=rank, peers=hosts, local=jax.devices()[:1], **store)

    assert (obtain("a", SingleProcessGang(), 2), obtain("b", SingleProcessGang(), 3)) == (2, 3)
    monkeypatch.setattr(
        peers, "fetch_executable", lambda _, peer, key: (tmp_path / peer.host / key).read_bytes()
    )
    assert (obtain("a", member(0), 4), obtain("b", member(1), 4)) == (2, 2)
    assert obtain("b", SingleProcessGang(), 4) == 2


def test_rank_0_takes_what_was_compiled_ahead_while_it_compiled(tmp_path):
    executables = Executables(Context("j-1", None, "a", "", (), str(tmp_path)), SingleProcessGang())

    def lower_slowly():
        executables.for_each_device("scale", jax.jit(lambda x: 2 * x).trace(1.0))
        return jax.jit(lambda x: 3 * x).lower(1.0)

    runs = executables.for_each_device("scale", SimpleNamespace(lower=lower_slowly))
    assert {float(run(1.0)) for run in runs} == {2}


@pytest.mark.parametrize(("can_move", "compilations"), [(True, 1), (False, 4)])
def test_a_tpu_host_compiles_once_unless_its_runtime_cannot_move_a_program(
    tmp_path, monkeypatch, capsys, can_move, compilations
):
    """CPU devices stand in for the chips. One that cannot move it loads it on the first chip."""
    monkeypatch.setattr(module, "_is_tpu", lambda device: True)
    gang, lowered = SingleProcessGang(), []
    gang.local = gang.local[:4]
    if not can_move:
        relocated = module._load_relocated
        monkeypatch.setattr(module, "_load_relocated", lambda d, _: relocated(d, gang.local[:1]))
    traced = jax.jit(lambda x: 2 * x).trace(np.float32(0))
    counting = SimpleNamespace(lower=lambda: lowered.append(1) or traced.lower())
    context = Context("j-1", None, "a", "", (), str(tmp_path))
    runs = Executables(context, gang).for_each_device("scale", counting)
    for number, (run, chip) in enumerate(zip(runs, gang.local, strict=True)):
        result = run(jax.device_put(np.float32(number), chip))
        assert (float(result), result.devices()) == (2 * number, {chip})
    assert len(lowered) == compilations
    assert ("compiling for each chip" in capsys.readouterr().err) != can_move


@pytest.fixture
def on_new_host(tmp_path, monkeypatch):
    """Runs a program on a host that has no cache. The result is the factor that was compiled."""
    monkeypatch.setenv("PODYARD_CHECKPOINT_DIR", str(tmp_path / "my check%20points #1"))
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("rows",))
    like = jax.ShapeDtypeStruct((2,), "float32", sharding=jax.NamedSharding(mesh, jax.P("rows")))

    def run(factor, token="token", ahead=False):
        folder = tmp_path / f"host-{factor}" / "executables"
        folder.mkdir(parents=True)
        context = Context("j-1", None, "a", token, (), str(folder))
        executables = Executables(context, SingleProcessGang(), ahead=ahead)
        scale = executables.for_mesh(
            "scale", mesh, jax.jit(lambda x: factor * x).lower(like).compile
        )
        executables.wait_until_stored()
        return ahead or float(scale(jax.device_put(np.ones(2, "float32"), like.sharding))[0])

    return run


def test_a_new_host_compiles_nothing_that_the_job_has_compiled_ahead(on_new_host, tmp_path):
    on_new_host(2, ahead=True)
    assert len(list(tmp_path.glob("my check%20points #1/.executables/*"))) == 1
    assert on_new_host(3) == 2


def test_another_job_jax_or_set_of_flags_compiles_its_own(on_new_host, monkeypatch):
    assert (on_new_host(2), on_new_host(3, token="another job's"), on_new_host(4)) == (2, 3, 2)
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    assert on_new_host(5) == 5
    monkeypatch.setattr(jax, "__version__", "9.9.9")
    assert on_new_host(6) == 6


def test_a_changed_file_is_not_loaded_and_is_replaced(on_new_host, tmp_path):
    on_new_host(2)
    (file,) = tmp_path.glob("*/.executables/*")
    file.write_bytes(file.read_bytes() + b"!")
    assert (on_new_host(3), on_new_host(4)) == (3, 3)


def test_storage_that_fails_costs_only_compiling(on_new_host, tmp_path, capsys):
    (tmp_path / "my check%20points #1").write_text("not a folder")
    assert on_new_host(2) == 2
    assert capsys.readouterr().err.count("cannot keep executables in") == 1
