"""Ended jobs that have left the scheduler's memory, and cursors that have fallen behind."""

import asyncio

import pytest

from podyard import AsyncClient, PodyardError, backup
from podyard_proto import subjects
from podyard_proto.storage_verbs import EventPage, Events
from podyard_scheduler import service
from podyard_scheduler.state import apply
from podyard_scheduler.storage import archive
from podyard_shared import bus
from podyard_shared.bus.eventlog import LogWriter
from podyard_shared.settings.cluster import ClusterSettings
from support import NatsServer, eventually
from support.shells import running

JOB = {"command": ["true"], "workdir": "/"}


async def end_jobs(user, scheduler, count):
    ids = [await user.submit(JOB | {"name": f"n{n}"}, ship=False) for n in range(count)]
    for job_id in ids:
        await user.cancel(job_id)
        await eventually(lambda: scheduler.core.state.ended)
    await eventually(lambda: not scheduler.core.state.unarchived)
    return ids


async def test_a_job_that_left_memory_is_still_known_to_its_owner_alone(
    nats_server, monkeypatch, tmp_path
):
    monkeypatch.setattr(apply, "ENDED_JOBS", 3)
    url = nats_server.url
    async with (
        running(url, service.build()) as scheduler,
        AsyncClient(url, user="ann") as ann,
        AsyncClient(url, user="bob") as bob,
        AsyncClient(url, user="admin") as admin,
    ):
        ids = await end_jobs(ann, scheduler, 12)
        assert len(scheduler.core.state.ended) <= 3
        assert [job.job_id for job in await ann.jobs()] == ids
        assert set(ids) == {event.get("job_id") async for event in ann.events()}
        assert (await bob.jobs(), [event async for event in bob.events()]) == ([], [])
        with pytest.raises(PodyardError, match="there is no job"):
            await bob.status(ids[0])
        assert (await ann.status(ids[0])).state == "cancelled"
        assert (await admin.status(ids[1])).name == "n1"
        assert [job.job_id for job in await admin.jobs()] == ids
        follower = await ann.submit(JOB | {"after": [ids[2]]}, ship=False)
        assert f"{ids[2]}, which was cancelled" in (await ann.status(follower)).reason
        await backup.back_up(await ann.bus(), tmp_path / "backup")

    with NatsServer(tmp_path / "new") as server:
        client = await bus.connect(server.url, name="test")
        await backup.restore(client, backup.survey(tmp_path / "backup"), ClusterSettings())
        assert (await archive.read(client, "ann", ids[3])).spec.name == "n3"
        await bus.close(client)
        async with running(server.url, service.build()), AsyncClient(server.url, user="ann") as ann:
            assert [job.job_id for job in await ann.jobs()] == [*ids, follower]


async def test_a_cursor_is_told_when_the_log_no_longer_reaches_it(nats_server):
    url = nats_server.url
    async with running(url, service.build()) as scheduler, AsyncClient(url) as user:
        await end_jobs(user, scheduler, 1)
        old = (await user.request("events", Events(), EventPage)).cursor
        await end_jobs(user, scheduler, 2)
        page = await user.request("events", Events(cursor=old), EventPage)
        assert page.missed == ()
        js = (await user.bus()).jetstream()
        await js.purge_stream(subjects.log_stream("scheduler"), page.cursor["scheduler"])
        assert (await user.request("events", Events(cursor=old), EventPage)).missed == (
            "scheduler",
        )
        assert not (await user.request("events", Events(cursor=page.cursor), EventPage)).missed


async def test_a_leader_that_cannot_renew_its_lease_answers_no_read(nats_server, monkeypatch):
    url = nats_server.url
    async with running(url, service.build()), AsyncClient(url) as user:
        assert await user.usage() == []
        user.timeout = 0.8

        async def hang(writer, *_):
            writer.confirmed_at -= 60
            hung.set()
            await asyncio.Event().wait()

        hung = asyncio.Event()
        monkeypatch.setattr(LogWriter, "append", hang)
        await hung.wait()
        with pytest.raises(PodyardError, match="no answer to usage"):
            await user.usage()


@pytest.mark.slow
async def test_a_store_that_refuses_writes_is_named(nats_server):
    url = nats_server.url
    async with running(url, service.build()), AsyncClient(url, timeout=8) as user:
        js = (await user.bus()).jetstream()
        info = await js.stream_info(subjects.log_stream("scheduler"))
        await js.update_stream(info.config.evolve(max_msg_size=1))
        with pytest.raises(PodyardError, match="NATS cannot store anything"):
            await user.submit(JOB, ship=False)
