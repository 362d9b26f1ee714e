import math

import fsspec
import pytest
from etils import epath
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from podyard_executor.worker.reporting import tensorboard
from podyard_executor.worker.reporting.tensorboard import TensorBoardWriter
from support.waiting import wait_until


def events_in(data):
    """Each TFRecord is a length, its checksum, the bytes, and their checksum."""
    while data:
        end = 12 + int.from_bytes(data[:8], "little")
        assert int.from_bytes(data[8:12], "little") == masked_crc32c(data[:8])
        assert int.from_bytes(data[end : end + 4], "little") == masked_crc32c(data[12:end])
        yield Event.FromString(data[12:end])
        data = data[end + 4 :]


def write_twice(folder):
    """The events of each file, after two steps that are written apart."""
    files = epath.Path(folder) / "tensorboard"
    writer = TensorBoardWriter(folder, generation=2, restored_step=4)
    writer.add(5, {"loss": 0.5})
    wait_until(lambda: files.exists() and list(files.iterdir()))
    writer.add(6, {"loss": None})
    writer.close()
    return [list(events_in(file.read_bytes())) for file in sorted(files.iterdir())]


def outline(events):
    return [(event.step, event.WhichOneof("what")) for event in events]


def test_a_folder_gets_one_file_that_grows(tmp_path):
    (events,) = write_twice(str(tmp_path))
    expected = [(0, "file_version"), (5, "session_log"), (5, "summary"), (6, "summary")]
    assert outline(events) == expected
    first, second = (event.summary.value[0] for event in events[2:])
    assert (first.tag, first.simple_value) == ("loss", 0.5) and math.isnan(second.simple_value)


@pytest.fixture
def bucket(monkeypatch):
    """The URL of an object store that is only in this process's memory."""
    memory = fsspec.filesystem("memory")
    monkeypatch.setattr(epath.backend.fsspec_backend, "fs", lambda path: memory)
    monkeypatch.setattr(epath.gpath._GPath, "_backend", epath.backend.fsspec_backend)
    yield "gs://bucket/job"
    memory.store.clear()


def test_a_url_gets_a_new_file_for_each_write(bucket, monkeypatch):
    monkeypatch.setattr(tensorboard, "_REMOTE_EVERY_S", 0.01)
    assert [outline(events) for events in write_twice(bucket)] == [
        [(0, "file_version"), (5, "session_log"), (5, "summary")],
        [(0, "file_version"), (6, "summary")],
    ]


def test_a_folder_that_cannot_be_written_is_only_logged(tmp_path, capsys):
    (tmp_path / "tensorboard").touch()
    writer = TensorBoardWriter(str(tmp_path), generation=1, restored_step=0)
    writer.add(1, {"loss": 1.0})
    writer.close()
    assert capsys.readouterr().err.count("podyard: cannot write to") == 1
