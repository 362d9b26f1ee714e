import os

from podyard_executor.common import checkpoint_paths
from podyard_proto.hosts import Checkpoint
from podyard_shared import storage


def test_pruning_spares_what_is_kept_what_is_newer_and_what_is_not_ours(tmp_path):
    stays = ["notes", "step-00000020-g2-a", "step-00000020-g3-b", "step-00000030-g2-a.orbax-tmp"]
    goes = ["step-00000010-g1-a", "step-00000015-g1-b.orbax-checkpoint-tmp", "step-00000020-g1-b"]
    for name in stays + goes:
        (tmp_path / name).mkdir()
    checkpoint_paths.prune(storage.locate(tmp_path), [Checkpoint(20, 2, str(tmp_path / stays[1]))])
    assert sorted(os.listdir(tmp_path)) == stays


def test_hosts_read_one_mark_only_in_a_folder_that_they_share(tmp_path):
    one, again, other = (
        checkpoint_paths.prepare(str(tmp_path / root / "job"), str(tmp_path / root))
        for root in "aab"
    )
    assert one == again != other


def test_a_half_written_checkpoint_hides_no_whole_one(any_storage):
    folder = storage.locate(*any_storage)
    whole, half = folder / "step-00000010-g1-a", folder / "step-00000020-g1-a"
    for checkpoint in (whole, half):
        (checkpoint_paths.draft_of(checkpoint) / "d/chunk").write(b"bytes")
    checkpoint_paths.commit(whole)
    assert list(checkpoint_paths.whole_checkpoints(folder)) == [Checkpoint(10, 1, str(whole))]
    checkpoint_paths.discard(half)
    assert {file.path.partition("/")[0] for file in folder.files()} == {whole.name}
