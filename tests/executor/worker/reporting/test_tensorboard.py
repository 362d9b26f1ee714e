import math

import pytest
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from podyard_executor.worker.reporting import tensorboard
from podyard_executor.worker.reporting.tensorboard import TensorBoardWriter
from podyard_shared import storage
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
    files = storage.locate(folder) / "tensorboard"
    writer = TensorBoardWriter(folder, generation=2, restored_step=4)
    writer.add(5, {"loss": 0.5})
    wait_until(files.children)
    writer.add(6, {"loss": None})
    writer.close()
    return [list(events_in((files / name).read())) for name in files.children()]


def outline(events):
    return [(event.step, event.WhichOneof("what")) for event in events]


def test_a_folder_gets_one_file_that_grows(tmp_path):
    (events,) = write_twice(str(tmp_path))
    expected = [(0, "file_version"), (5, "session_log"), (5, "summary"), (6, "summary")]
    assert outline(events) == expected
    first, second = (event.summary.value[0] for event in events[2:])
    assert (first.tag, first.simple_value) == ("loss", 0.5) and math.isnan(second.simple_value)


@pytest.mark.slow
def test_a_url_gets_a_new_file_for_each_write(s3, monkeypatch):
    for name, value in s3.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(tensorboard, "_REMOTE_EVERY_S", 0.01)
    assert [outline(events) for events in write_twice("s3://runs/tensorboard-test")] == [
        [(0, "file_version"), (5, "session_log"), (5, "summary")],
        [(0, "file_version"), (6, "summary")],
    ]


def test_a_folder_that_cannot_be_written_is_only_logged(tmp_path, capsys):
    (tmp_path / "tensorboard").touch()
    writer = TensorBoardWriter(str(tmp_path), generation=1, restored_step=0)
    writer.add(1, {"loss": 1.0})
    writer.close()
    assert capsys.readouterr().err.count("podyard: cannot write to") == 1
