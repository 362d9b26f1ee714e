"""Data as each format stored it must keep opening. `record.py` writes a new format's folder."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest

import podyard
from podyard import backup
from podyard.job_file import load_job
from podyard_executor.job.outcome_store import Outcomes
from podyard_executor.worker.checkpoints import metadata
from podyard_layout import service as layout
from podyard_membership import service as membership
from podyard_proto import records, subjects
from podyard_proto.hosts import Checkpoint
from podyard_scheduler import service as scheduler
from podyard_shared import bus
from podyard_shared.bus import statestore
from podyard_shared.bus.eventlog import LogReader
from podyard_shared.settings.cluster import ClusterSettings
from podyard_shared.shell.lease import patiently

HERE = Path(__file__).parent
NEWEST = max(records.FORMAT, metadata.FORMAT)
BUILDS = {"scheduler": scheduler.build, "layout": layout.build, "membership": membership.build}


@pytest.fixture(params=range(1, NEWEST + 1))
def folder(request):
    return HERE / f"format-{request.param}"


@pytest.mark.parametrize("from_snapshot", [False, True])
async def test_a_backup_with_its_logs_and_snapshots(folder, nats_server, from_snapshot):
    client = await bus.connect(nats_server.url, name="test")
    await backup.restore(client, backup.survey(folder / "cluster.backup"), ClusterSettings())
    states = {}
    for name in subjects.SERVICES:
        service, sequence = BUILDS[name](), 0
        if from_snapshot:
            snapshot = await statestore.load(client, name)
            service = service.rebuild(snapshot.open(type(service.state())))
            sequence = snapshot.head.sequence
        reader = LogReader(client, name, sequence)
        while (entries := await patiently(partial(reader.read, 0))) is not None:
            for event in (event for entry in entries for event in entry.events):
                service.core.apply(event)
        states[name] = service.state()
    await bus.close(client)
    jobs = states["scheduler"].jobs | states["scheduler"].ended
    assert json.loads((folder / "cluster.json").read_text()) == {
        "jobs": {name: job.state for name, job in jobs.items()},
        "holders": {name: len(held.shares) for name, held in states["layout"].jobs.items()},
        "generations": {name: job.number for name, job in states["membership"].jobs.items()},
    }


def test_no_stored_event_has_lost_its_type(folder):
    """A reader passes over types that it does not know, so a renamed one would vanish unseen."""
    for line in backup._lines(folder / "cluster.backup"):
        if isinstance(line, backup.Copy):
            stored = records.decode_record(line.data, "the fixture").events
            decode = records.EventDecoder(line.subject.rpartition(".")[2])
            assert len(decode(stored, "the fixture")) == len(stored)


def test_a_checkpoint(folder):
    loaded = podyard.load(folder / "checkpoint")
    assert loaded["params"]["w"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert loaded["opt_state"] == [7]


def test_a_newer_checkpoint_is_refused_and_left_untouched(folder, tmp_path):
    notes = shutil.copytree(folder / "checkpoint", tmp_path / "copy") / "_CHECKPOINT_METADATA"
    stored = json.loads(notes.read_text())
    stored["custom_metadata"]["podyard"]["format"] = 999
    notes.write_text(json.dumps(stored))
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(ValueError, match="has format 999; this Podyard reads up to"):
        podyard.load(tmp_path / "copy")
    assert files == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_an_executors_outcomes(folder):
    (report,) = Outcomes(folder / "outcomes").complete([])
    assert (report.job_id, report.worker.generation) == ("j-1", 2)
    assert (report.worker.exit.kind, report.written) == (
        "finished",
        (Checkpoint(7, 2, "/saved/7"),),
    )


@pytest.mark.parametrize(("data", "why"), [('{"format": 999}', "format 999"), ('{"fo', "damaged")])
def test_a_newer_or_damaged_outcome_is_named_and_left_untouched(tmp_path, caplog, data, why):
    (path := tmp_path / "j-1.json").write_text(data)
    outcomes = Outcomes(tmp_path)
    outcomes.forget_all_but(())
    assert outcomes.complete([]) == ()
    assert why in caplog.text and str(path) in caplog.text
    assert path.read_text() == data


def test_a_job_file(folder):
    spec = load_job(folder / "job.toml")
    assert (spec.program, spec.steps, spec.params) == ("train:program", 2000, {"rate": 3e-4})
    assert (spec.estimate, spec.resources.memory_gb, spec.elastic.cooldown) == (7200, 32, 60)
    assert (spec.priority, spec.checkpoint.every, spec.env) == ("high", 600, {"MODE": "fast"})
