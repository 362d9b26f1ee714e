import pytest

from podyard_shared import atomic


@pytest.mark.parametrize("durable", [False, True])
def test_a_reader_sees_the_old_content_until_the_block_ends(tmp_path, durable):
    (path := tmp_path / "file").write_bytes(b"old")
    with atomic.replacing(path, durable=durable) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert list(tmp_path.iterdir()) == [path]


def test_an_error_keeps_the_old_content_and_leaves_no_draft(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyError), atomic.replacing(path) as file:
        file.write(b"half")
        raise KeyError
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_private_file_is_private_from_its_first_byte(tmp_path):
    with atomic.replacing(tmp_path / "key", mode=0o600):
        assert [draft.stat().st_mode & 0o777 for draft in tmp_path.iterdir()] == [0o600]
    atomic.write(tmp_path / "key", b"secret", mode=0o600)
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600
