import grain
import numpy as np

import podyard
from podyard_executor.worker.data.batches import Batches


def batches_of(data, **options):
    return Batches(podyard.Step(init=None, step=None, data=data, batch_size=12, **options), 0, 3)


def test_a_token_file_and_an_endless_grain_dataset_give_the_batches_of_a_list(tmp_path):
    np.arange(103, dtype=np.uint16).tofile(tmp_path / "tokens.bin")
    rows = np.memmap(tmp_path / "tokens.bin", np.uint16, "r")[:100].reshape(-1, 5)
    endless = grain.MapDataset.source(rows).repeat()
    assert len(endless) == 2**63 - 1
    for data in rows, endless:
        in_order = batches_of(data, shuffle=False).read(1, range(12))
        np.testing.assert_array_equal(in_order, rows[np.arange(12, 24) % 20])
        shuffled = batches_of(data).read(1, range(12))
        assert shuffled.dtype == np.uint16 and (shuffled % 5 == np.arange(5)).all()
        assert (shuffled != in_order).any()
