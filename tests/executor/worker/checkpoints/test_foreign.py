"""`init_from` with checkpoints that Orbax itself wrote."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from podyard_executor.common.snapshot_slots import Damaged
from podyard_executor.worker.checkpoints.reading import read_checkpoint, read_parameters
from podyard_executor.worker.state.arrays import describe
from podyard_proto.parsing import InvalidInput

PARAMS = {"mlp/~/linear": [np.arange(6, dtype="f").reshape(2, 3)], "b": np.zeros(2, jnp.bfloat16)}
LEAVES = describe({"params": PARAMS})


def assert_starts_from(path, leaves=LEAVES):
    found = read_parameters(leaves, str(path))
    for array, expected in zip(found, jax.tree.leaves(PARAMS), strict=True):
        np.testing.assert_array_equal(array, expected, strict=True)


@pytest.mark.parametrize(
    ("tree", "options"),
    [
        ({"params": PARAMS, "step": 5, "note": "text"}, {}),
        (PARAMS, {"use_zarr3": True}),
        ({"state": {"params": {"params": PARAMS}, "opt_state": [1.0]}}, {"use_ocdbt": False}),
    ],
)
def test_parameters_are_found_where_people_keep_them(tmp_path, tree, options):
    if not options.get("use_ocdbt", True):
        tree = jax.tree.map(jnp.asarray, tree)
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(tmp_path / "saved", tree)
    assert_starts_from(tmp_path / "saved")
    assert_starts_from(tmp_path / "saved", describe({"state": {"params": PARAMS}}))
    with pytest.raises(InvalidInput, match="another model: it also has params/mlp"):
        read_parameters(LEAVES[:1], str(tmp_path / "saved"))
    with pytest.raises(Damaged, match="only init_from takes others"):
        read_checkpoint(str(tmp_path / "saved"))


def test_a_managers_folder_gives_its_newest_step(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step, params in ((9, jax.tree.map(np.ones_like, PARAMS)), (10, PARAMS)):
            items = {"state": ocp.args.StandardSave({"params": params})}
            manager.save(step, args=ocp.args.Composite(**items, data=ocp.args.JsonSave({})))
    assert_starts_from(tmp_path)
    assert_starts_from(tmp_path / "10")
    for file in (tmp_path / "10").rglob("d/*"):
        file.unlink()
    with pytest.raises(Damaged):
        assert_starts_from(tmp_path)
