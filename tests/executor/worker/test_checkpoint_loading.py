import numpy as np
import pytest

import podyard
from podyard_executor.worker.checkpoints.writing import write_checkpoint
from podyard_executor.worker.state.arrays import Leaf, Manifest, ProgramState


def test_like_keeps_64_bits_and_never_casts(tmp_path):
    saved = {"n": np.array([2**40]), "v": np.ones(1, "f"), "w": np.array([1 + 1e-12])}
    leaves = tuple(Leaf(("params", name), a.dtype.name, a.shape) for name, a in saved.items())
    path = str(tmp_path / "saved")
    write_checkpoint(path, ProgramState(1, Manifest(leaves, {}), list(saved.values())))
    like = {"n": np.zeros(1, int), "v": np.zeros(1), "w": np.zeros(1)}
    found = podyard.load(path, like={"params": like})["params"]
    assert {k: a.tobytes() for k, a in found.items()} == {k: a.tobytes() for k, a in saved.items()}
    with pytest.raises(podyard.InvalidInput, match=r"is float64\[1\], not float32"):
        podyard.load(path, like={"params": like | {"w": np.zeros(1, "f")}})
