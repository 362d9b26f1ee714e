import collections
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import podyard
from podyard_executor.worker.forms import weights
from podyard_executor.worker.forms.initializer import Initializer

FILES = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def model(tmp_path):
    for value, (name, file) in enumerate(FILES.items()):
        save_file({name: np.full(2, value, "f")}, tmp_path / file, {"format": "pt"})
    (tmp_path / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": FILES}))
    return tmp_path


def initial(init, pretrained=None):
    program = podyard.Step(init=init, step=None, data=[1], batch_size=1, weights=pretrained)
    return Initializer(program, 0)()


def test_shards_are_read_by_their_index_or_their_folder(model):
    found = [weights.read(model / INDEX), weights.read(str(model))]
    (model / INDEX).unlink()
    for tree in [*found, weights.read(model)]:
        assert jax.tree.map(np.ndarray.tolist, tree) == {"a": [0, 0], "b": [1, 1]}


def test_a_model_that_is_not_whole_is_refused(model):
    shard = model / FILES["b"]
    for change, message in [
        (lambda: shard.write_bytes(shard.read_bytes()[:-1]), "is cut short in b"),
        (lambda: shard.write_text("version https://git-lfs"), "Git LFS pointer"),
        (lambda: save_file({"c": np.ones(1)}, shard), "the index puts b in"),
        (shard.unlink, FILES["b"]),
        ((model / INDEX).unlink, "not one whole model"),
    ]:
        change()
        with pytest.raises(podyard.InvalidInput, match=message):
            weights.shapes(model)


def test_each_type_of_safetensors_is_read_to_the_bit(tmp_path):
    names = "bool", "uint8", "bfloat16", "complex64", "float8_e4m3fn", "float8_e5m2"
    saved = {name: np.arange(3).astype(jnp.dtype(name)) for name in names}
    saved |= {"scalar": np.array(2, "f"), "empty": np.ones((0, 2), "f")}
    save_file(saved, path := tmp_path / "model.safetensors")
    assert {k: (v.dtype, v.shape, v.tobytes()) for k, v in weights.read(path).items()} == {
        k: (v.dtype, v.shape, v.tobytes()) for k, v in saved.items()
    }
    with pytest.raises(podyard.InvalidInput, match="pass the file's path"):
        weights.shapes(safe_open(path, "numpy"))


def test_any_tree_reaches_init_and_its_shards():
    layer = collections.UserDict(q=np.array([-8, 7], jnp.int4), n=np.int64(3))
    tree = {"key": jax.random.key(5), "layers": [layer, None, (0.5, True)]}
    device = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    made = initial(lambda key, given: given, tree)
    for key, *others in jax.tree.leaves(made), weights.read_shards(tree, [device] * 5):
        assert key == jax.random.key(5)
        assert [np.asarray(array).tolist() for array in others] == [3, [-8, 7], 0.5, True]


def test_a_value_that_jax_would_wrap_is_refused():
    large = {"id": np.array([2**40])}
    with pytest.raises(podyard.InvalidInput, match=r"weights\['id'\] holds 1099511627776"):
        weights.read(large)
    with pytest.raises(podyard.InvalidInput, match=r"init's result\['id'\] holds 1099511627776"):
        initial(lambda key: large)
