import json

import numpy as np
import pytest

from podyard_executor.common.snapshot_slots import Damaged
from podyard_executor.worker.checkpoints.reading import (
    matching_arrays,
    read_checkpoint,
    read_parameters,
)
from podyard_executor.worker.checkpoints.writing import write_checkpoint
from podyard_executor.worker.state.arrays import Manifest, ProgramState, describe, to_arrays
from podyard_proto.parsing import InvalidInput

W = np.arange(6, dtype=np.float32).reshape(2, 3)
TREE = {"empty": np.zeros((0, 2), np.float32), "state": {"params": {"w": W}, "t": np.int32([7])}}


@pytest.fixture
def path(tmp_path):
    state = ProgramState(5, Manifest(describe(TREE), {"partitions": 2}), to_arrays(TREE))
    write_checkpoint(str(tmp_path / "checkpoint"), state)
    return tmp_path / "checkpoint"


def test_a_state_comes_back_in_full_or_by_its_top_level_names(path):
    state = read_checkpoint(str(path))
    assert (state.step, state.manifest) == (5, Manifest(describe(TREE), {"partitions": 2}))
    for found, expected in zip(state.arrays, to_arrays(TREE), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    assert [array.shape for array in read_checkpoint(str(path), ["empty"]).arrays] == [(0, 2)]


def test_the_metadata_keeps_its_stored_names_and_its_checksums_are_checked(path):
    file = path / "_CHECKPOINT_METADATA"
    stored = json.loads(file.read_text())
    ours = stored["custom_metadata"]["podyard"]
    assert list(ours) == ["format", "step", "manifest", "tiles", "checksums"]
    ours["checksums"][1] = ["0" * 16]
    file.write_text(json.dumps(stored))
    with pytest.raises(Damaged, match=r"state/params/w in the checkpoint .* fails its checksum"):
        read_checkpoint(str(path))


def test_a_trains_parameters_are_found_in_a_steps_state(path):
    (found,) = read_parameters(describe({"params": {"w": W}}), str(path))
    np.testing.assert_array_equal(found, W)
    with pytest.raises(InvalidInput, match="is of another model: it has no params/b"):
        read_parameters(describe({"params": {"w": W, "b": W}}), str(path))


def test_another_optimizers_state_points_to_init_from():
    with pytest.raises(InvalidInput, match=r"or optimizer.*no opt_state/mu; .*use init_from"):
        matching_arrays(describe({"opt_state": {"mu": W}}), [], "checkpoint")
