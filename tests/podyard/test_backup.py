"""`podyard backup` and `podyard restore`."""

import asyncio
import gzip
import json

import pytest

from podyard import backup
from podyard.cli.commands import restore
from podyard_proto import records, subjects
from podyard_proto.parsing import InvalidInput
from podyard_proto.records import StateHead
from podyard_proto.scheduler import Advised
from podyard_shared import bus
from podyard_shared.bus import statestore, streams
from podyard_shared.bus.eventlog import LogReader, LogWriter
from podyard_shared.bus.statestore import StateSnapshot
from podyard_shared.settings.cluster import ClusterSettings
from podyard_shared.shell.lease import patiently
from support import Cluster, NatsServer, eventually, podyard


def test_a_cluster_moves_with_its_jobs_bundles_and_output(tmp_path):
    file, job = tmp_path / "yard.backup", {"command": ["cat", "word"]}
    with Cluster(tmp_path / "old", hosts=1) as old:
        done = old.submit(job, {"word": "before"}, request_id="once")
        old.completed(done)
        waiting = old.submit(job | {"resources": {"workers": 2}}, {"word": "after"})
        assert old.json("backup", file)["bundles"] == 2
        refused = old.cli("restore", file)
        assert (refused.returncode, "already has state" in refused.stderr) == (2, True)
    assert file.stat().st_mode & 0o777 == 0o600

    restored = podyard("restore", file, "--dir", tmp_path / "new", "--json")
    assert json.loads(restored.stdout)["bundles"] == 2, restored.stderr
    with Cluster(tmp_path / "new", hosts=2) as new:
        new.completed(waiting)
        assert (new.output(done), new.output(waiting)) == ("before", "after\nafter")
        assert new.submit(job, {"word": "before"}, request_id="once") == done
        assert new.client.status(done).generation == 1


@pytest.fixture
async def pair(tmp_path):
    with NatsServer(tmp_path / "a") as one, NatsServer(tmp_path / "b") as other:
        clients = [await bus.connect(server.url, name="test") for server in (one, other)]
        await streams.ensure_streams(clients[0].jetstream())
        yield clients
        for client in clients:
            await bus.close(client)


async def turns(client, service, after=0):
    reader, found = LogReader(client, service, after), []
    while (entries := await patiently(lambda: reader.read(0))) is not None:
        found += entries
    return found


async def test_no_restored_log_has_read_beyond_another_however_busy_they_were(pair, tmp_path):
    source, target = pair
    writers = {service: LogWriter(source, service) for service in subjects.SERVICES}

    async def chase(service):
        """Each record has read the newest of the other logs."""
        while True:
            cursors = {other: w.sequence for other, w in writers.items() if other != service}
            await writers[service].append([Advised("j", "")], cursors, 0)

    async def all_go_on():
        before = {writer: writer.sequence for writer in writers.values()}
        await eventually(lambda: all(w.sequence > at + 3 for w, at in before.items()))

    chasing = [asyncio.create_task(chase(service)) for service in writers]
    await all_go_on()
    acknowledged = {service: writer.sequence for service, writer in writers.items()}
    await backup.back_up(source, tmp_path / "file")
    await all_go_on()
    await bus.cancel(*chasing)

    contents = backup.survey(tmp_path / "file")
    await backup.restore(target, contents, ClusterSettings())
    for service in writers:
        before, after = await turns(source, service), await turns(target, service)
        assert acknowledged[service] <= len(after) < len(before)
        assert after == before[: len(after)]
        assert all(at <= len(contents.kept[other]) for other, at in after[-1].cursors.items())


async def test_the_cut_steps_back_through_every_log_that_has_read_too_far(pair, tmp_path):
    source, _ = pair
    scheduler, layout = LogWriter(source, "scheduler"), LogWriter(source, "layout")
    await scheduler.append([Advised("j", "")], {"layout": 0}, 0)
    await layout.append([Advised("j", "")], {"scheduler": 1, "membership": 0}, 0)
    await layout.append([Advised("j", "")], {"scheduler": 1, "membership": 1}, 0)
    await scheduler.append([Advised("j", "")], {"layout": 2}, 0)
    await backup.back_up(source, tmp_path / "file")
    assert backup.survey(tmp_path / "file").kept == {
        "scheduler": [1],
        "layout": [1],
        "membership": [],
        "provisioner": [],
    }


async def test_snapshots_and_cursors_still_point_at_the_same_records(pair, tmp_path):
    source, target = pair
    writer = LogWriter(source, "scheduler")
    for name in ("purged", None, "kept", None, "unread", None, "new"):
        await writer.append([Advised(name, "")] if name else [], {}, 0)
    await LogWriter(source, "layout").append([Advised("j", "")], {"scheduler": 6}, 0)
    heads = {"scheduler": (6, {}), "layout": (0, {"scheduler": 4}), "membership": (0, {})}
    for service, (sequence, cursors) in heads.items():
        head = StateHead(records.FORMAT, 0, sequence, cursors)
        await statestore.save(source, StateSnapshot.of(service, head, b'"state"'))
    await source.jetstream().purge_stream(subjects.log_stream("scheduler"), 3)
    await backup.back_up(source, tmp_path / "file")
    await backup.restore(target, backup.survey(tmp_path / "file"), ClusterSettings())

    async def after(sequence):
        return [turn.events[0].job_id for turn in await turns(target, "scheduler", sequence)]

    own, layouts = [await statestore.load(target, name) for name in ("scheduler", "layout")]
    assert own.open(str) == "state"
    assert await after(own.head.sequence) == ["new"]
    assert await after(layouts.head.cursors["scheduler"]) == ["unread", "new"]
    assert await after((await turns(target, "layout"))[0].cursors["scheduler"]) == ["new"]


async def test_only_an_interrupted_restore_may_be_repeated(pair, tmp_path):
    source, target = pair
    await LogWriter(source, "scheduler").append([Advised("j", "")], {}, 0)
    await backup.back_up(source, tmp_path / "file")
    contents = backup.survey(tmp_path / "file")
    await backup.restore(target, contents, ClusterSettings())
    with pytest.raises(InvalidInput, match="already has state"):
        await backup.restore(target, contents, ClusterSettings())
    await target.jetstream().publish(subjects.restoring(), b"")
    await backup.restore(target, contents, ClusterSettings())
    assert len(await turns(target, "scheduler")) == 1
    assert not await streams.last_stored(target, subjects.STATE_STREAM, subjects.restoring())


HEADER = b'{"type": "PodyardBackup", "format": %d, "time": 0}\n'
WHOLE = gzip.compress(HEADER % 1 + b'{"type": "End"}\n', mtime=0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (gzip.compress(HEADER % 999, mtime=0), "has format 999; this Podyard reads up to"),
        (gzip.compress(HEADER % 1, mtime=0), "it has no end"),
        (WHOLE[:-6], "is damaged"),
        (WHOLE[:-8] + b"\0\0\0\0" + WHOLE[-4:], "CRC check failed"),
        (b"name = 'a job file'", "is not a Podyard backup"),
    ],
)
async def test_a_newer_or_damaged_backup_is_refused_before_anything_is_made(
    tmp_path, data, message
):
    (file := tmp_path / "file").write_bytes(data)
    with pytest.raises(InvalidInput, match=message):
        await restore.command(file, dir=tmp_path / "new")
    assert list(tmp_path.iterdir()) == [file]
    assert file.read_bytes() == data
