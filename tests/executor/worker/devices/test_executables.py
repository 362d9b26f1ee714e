from types import SimpleNamespace

import jax

from podyard_executor.common import peers
from podyard_executor.common.protocol import Context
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
