"""What is written comes back, from every kind of storage, and through Orbax alone."""

import collections
import math

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import podyard
from podyard_executor.common.snapshot_slots import Damaged
from podyard_executor.worker.checkpoints import databases, writing
from podyard_executor.worker.checkpoints.reading import read_checkpoint, read_parameters
from podyard_executor.worker.checkpoints.trial import try_storage
from podyard_executor.worker.checkpoints.writing import CheckpointWriter, write_checkpoint
from podyard_executor.worker.state import lazy_arrays
from podyard_executor.worker.state.arrays import Leaf, Manifest, ProgramState, describe, to_arrays
from podyard_shared import storage
from support.dtypes import DTYPES
from support.store_proxy import StoreProxy

ODD_KEYS = ["a.b", "a/b", "a/", "", ".", "..", "0", " x ", "[*]?", "%2F#", "é名\n", "\\'\"", "a.b~"]


def state_of(tree):
    return ProgramState(3, Manifest(describe(tree), {}), to_arrays(tree))


def bits(tree):
    return [(x.dtype, x.shape, x.tobytes()) for x in jax.tree.leaves(tree)]


@pytest.fixture
def folder(any_storage, monkeypatch):
    path, environment = any_storage
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return path


@pytest.fixture
def large(monkeypatch):
    """A state of many chunks, with a ragged last one, that takes several commits."""
    monkeypatch.setattr(lazy_arrays, "CHUNK_BYTES", 2**12)
    monkeypatch.setattr(writing, "_COMMIT_BYTES", 2**14)
    random = np.random.default_rng(0)
    return {"params": [random.random(shape, np.float32) for shape in [(1009, 16), (64, 128), (3,)]]}


def test_every_dtype_keeps_its_bits(tmp_path):
    arrays = []
    for dtype in map(jnp.dtype, DTYPES):
        most = 2 if dtype.kind == "b" else 2 ** min(jax.dtypes.itemsize_bits(dtype), 8)
        arrays.append((np.arange(2048 * dtype.itemsize) % most).astype(np.uint8).view(dtype))
    leaves = tuple(Leaf(("params", a.dtype.name), a.dtype.name, a.shape) for a in arrays)
    write_checkpoint(str(tmp_path / "c"), ProgramState(1, Manifest(leaves, {}), arrays))
    assert bits(read_checkpoint(str(tmp_path / "c")).arrays) == bits(arrays)
    plain = ocp.PyTreeCheckpointer().restore(tmp_path / "c")["params"]
    assert [plain[a.dtype.name].tobytes() for a in arrays] == [a.tobytes() for a in arrays]
    assert plain["bfloat16"].dtype == jnp.bfloat16 and plain["int4"].dtype == jnp.int4


@jax.tree_util.register_pytree_with_keys_class
class Mixed(tuple):
    """A node with a numbered child and a named one."""

    def tree_flatten_with_keys(self):
        keys = jax.tree_util.SequenceKey(0), jax.tree_util.GetAttrKey("name")
        return list(zip(keys, self, strict=True)), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(children)


def test_any_keys_and_any_tree_come_back(tmp_path):
    pair = collections.namedtuple("pair", "left right")
    shape = dict.fromkeys(ODD_KEYS, 0) | {"a": {"b": 0}, "x" * 5000: 0, "ints": {1: 0, 20: 0}}
    shape |= {"gaps": [None, 0, (), pair(0, {})], "mixed": Mixed([0, 0]), "z": {"": {"": 0}}}
    numbers = iter(range(100))
    tree = {"params": jax.tree.map(lambda _: np.full(2, next(numbers), np.int32), shape)}
    write_checkpoint(path := str(tmp_path / "c"), state_of(tree))
    assert bits(podyard.load(path, like=tree)["params"]) == bits(tree)
    assert bits(read_parameters(describe(tree), path)) == bits(tree)
    assert podyard.load(path)["params"]["a.b"] == pytest.approx(tree["params"]["a.b"])
    assert sorted(bits(ocp.PyTreeCheckpointer().restore(path))) == sorted(bits(tree))


@pytest.mark.parametrize("tree", [{}, {"params": np.zeros((0, 3), np.float32)}])
def test_a_state_with_no_values_is_a_checkpoint_too(tmp_path, tree):
    write_checkpoint(str(tmp_path / "c"), state_of(tree))
    assert bits(read_checkpoint(str(tmp_path / "c")).arrays) == bits(tree)


def test_three_hosts_write_one_checkpoint_at_any_path(folder, large):
    # The emulator of Google's store cannot take every name that the real one can.
    odd = "lr=[1,2] *é" if folder.startswith("gs:") else "lr=[1,2] *?#%41é+&{}"
    path = f"{folder}/{odd}/step-00000003-g1-a"
    writers = [CheckpointWriter(path, state_of(large), "abc") for _ in range(3)]
    for index, writer in enumerate(writers):
        writer.write_share(index)
    with pytest.raises(Damaged, match="no host wrote params"):
        writers[0].commit([0, 1])
    with pytest.raises(Damaged, match="not a checkpoint"):
        read_checkpoint(f"{folder}/{odd}")
    writers[0].commit([0, 1, 2])
    assert bits(read_checkpoint(f"{folder}/{odd}").arrays) == bits(large)
    sizes = collections.Counter()
    for file in storage.locate(path).files():
        sizes[file.path.partition("/")[0]] += file.size
    shares = [sizes[f"ocdbt.process_{index}"] for index in range(3)]
    assert max(shares) < 1.3 * min(shares)
    try_storage(f"{folder}/trial")
    assert list(storage.locate(f"{folder}/trial").files()) == []


def test_what_does_not_read_back_is_never_committed(tmp_path, large, monkeypatch):
    def publish_and_damage(database, publish=databases.NewDatabase.publish):
        publish(database)
        for file in tmp_path.rglob("d/*"):
            data = file.read_bytes()
            file.write_bytes(data[:100] + bytes([data[100] ^ 1]) + data[101:])

    monkeypatch.setattr(databases.NewDatabase, "publish", publish_and_damage)
    with pytest.raises(Damaged):
        write_checkpoint(str(tmp_path / "c"), state_of(large))
    assert not (tmp_path / "c").exists()


@pytest.fixture
def proxy(s3, monkeypatch):
    with StoreProxy(s3["AWS_ENDPOINT_URL"]) as proxy:
        for name, value in (s3 | {"AWS_ENDPOINT_URL": proxy.url}).items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.mark.slow
def test_no_object_is_written_twice_so_a_limit_on_updates_costs_nothing(proxy, large):
    proxy.update_interval_s = 1.0
    write_checkpoint("s3://runs/limited/c", state_of(large))
    assert proxy.refused == 0 and set(proxy.updates.values()) == {1}
    assert len(proxy.updates) > math.ceil(1009 * 64 / 2**14)
    assert bits(read_checkpoint("s3://runs/limited/c").arrays) == bits(large)


@pytest.mark.slow
def test_a_store_that_fails_is_waited_for_and_is_not_taken_for_damage(proxy, large, monkeypatch):
    monkeypatch.setattr(
        storage, "_TENSORSTORE_RETRIES", {"max_retries": 1, "initial_delay": "0.01s"}
    )
    monkeypatch.setattr(databases, "_FIRST_PAUSE_S", 0.01)
    write_checkpoint(path := "s3://runs/flaky/c", state_of(large))
    impatient, patient = (read_checkpoint(path, lazily=True, patience_s=s) for s in (0, 60))
    np.asarray(impatient.arrays[2])
    for status in (503, 400, 403):
        proxy.fail(status, count=math.inf)
        with pytest.raises(databases.StorageError, match=f"HTTP {status}"):
            np.asarray(impatient.arrays[0])
    proxy.fail(503, count=8)
    assert bits([np.asarray(array) for array in patient.arrays]) == bits(large)
    for file in storage.locate(path).files():
        if file.path.startswith("ocdbt.process_0/d/"):
            (storage.locate(path) / file.path).remove()
    with pytest.raises(Damaged):
        read_checkpoint(path, patience_s=60)
