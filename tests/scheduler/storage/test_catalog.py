"""Names, searches, sweeps and curves, against a real scheduler with no hosts."""

import pytest

from podyard import AsyncClient, PodyardError
from podyard_proto import subjects
from podyard_proto.output import Row, Rows
from podyard_proto.parsing import InvalidInput
from podyard_scheduler import service
from podyard_scheduler.state import apply
from podyard_shared import bus
from support import eventually
from support.shells import running

JOB = {"command": ["true"], "workdir": "/"}


async def test_jobs_are_found_in_memory_and_in_the_archive(nats_server, monkeypatch):
    monkeypatch.setattr(apply, "ENDED_JOBS", 3)
    url = nats_server.url
    async with (
        running(url, service.build()) as scheduler,
        AsyncClient(url, user="ann") as ann,
        AsyncClient(url, user="bob") as bob,
        AsyncClient(url, user="admin") as admin,
    ):
        grid = {"params.lr": [0.1, 0.2], "seed": range(10)}
        sweep = await ann.sweep(JOB | {"name": "grid"}, grid, request_id="once", ship=False)
        ids = list(sweep.job_ids)
        assert await ann.sweep(JOB, grid, request_id="once", ship=False) == sweep
        alone = await ann.submit(JOB | {"name": "Base", "labels": {"team": "a"}}, ship=False)
        await bob.submit(JOB | {"name": "grid"}, ship=False)
        await ann.steer("cancel", ids[:15])
        await eventually(lambda: scheduler.core.state.forgotten >= 12)

        assert await ann.resolve_all([sweep.sweep[:8], ids[0]]) == ids
        assert await ann.resolve("grid") == ids[-1]
        assert await ann.resolve(ids[0][:10]) == await ann.resolve(ids[0][2:10]) == ids[0]
        digits = [job_id[:3] for job_id in ids]
        shared = next(prefix for prefix in digits if digits.count(prefix) > 1)
        with pytest.raises(InvalidInput, match=f"ambiguous.*{ids[digits.index(shared)]}"):
            await ann.status(shared)
        with pytest.raises(InvalidInput, match=r"ambiguous.*bob.*ann"):
            await admin.cancel("grid")
        with pytest.raises(InvalidInput, match="is a sweep"):
            await ann.status(sweep.sweep)

        async def found(text="", client=ann, **options):
            return [row.job.job_id async for row in client.search_all(text, limit=7, **options)]

        assert await found() == [*ids, alone]
        assert await found("GRID lr=0.2", descending=True) == ids[:9:-1]
        assert await found(order="name") == [alone, *ids]
        assert await found(states=["cancelled"], name="gr*") == ids[:15]
        assert await found(labels={"team": None}) == await found(labels={"team": "a"}) == [alone]
        assert await found(labels={"team": "b"}) == await found(client=bob, user="ann") == []
        assert len(await found(client=admin, user="bob")) == 1
        page = await ann.search(fold=True, limit=1)
        assert (page.total, page.cursor) == (2, 1)
        assert page.rows[0].folded.states == {"cancelled": 15, "pending": 5}
        assert page.rows[0].job.swept == {"params.lr": 0.1, "seed": 0}
        with pytest.raises(InvalidInput, match="order"):
            await ann.search(order="colour")

        again = await ann.status(await ann.rerun(ids[1], ["params.more=1"]))
        assert (again.name, again.params, again.sweep) == ("grid", {"lr": 0.1, "more": 1}, None)
        assert (await ann.spec(again.job_id)).seed == 1
        steered = await ann.steer("pause", [sweep.sweep, ids[0]])
        assert [job.state for job in steered.statuses] == ["cancelled"] * 15 + ["paused"] * 5
        assert (list(steered.refused), len(steered.skipped)) == ([ids[0]], 14)


async def test_a_sweep_with_a_refused_job_leaves_none_waiting(nats_server):
    async with running(nats_server.url, service.build()), AsyncClient(nats_server.url) as user:
        with pytest.raises(InvalidInput, match=r"no job j-0.*rest of the sweep s-\w+ is cancelled"):
            await user.sweep(JOB, {"after": [[], ["j-0"]]}, ship=False)
        assert [job.state for job in await user.jobs()] == ["cancelled"]
        gone = await user.submit({"command": ["true"], "bundle": "0" * 64})
        with pytest.raises(PodyardError, match="no longer has the code"):
            await user.rerun(gone)


async def test_a_curve_follows_a_growing_history_of_many_metrics(nats_server):
    url = nats_server.url
    async with running(url, service.build()) as scheduler, AsyncClient(url) as user:
        job_id = await user.submit(JOB, ship=False)
        scheduler.core.state.jobs[job_id].hosts = ("h",)

        async def store(host, steps):
            rows = [Row(s, 0, 1, {f"m{n:02}": s * n for n in range(40)}) for s in steps]
            subject = subjects.output(host, user.user, job_id, "metrics")
            await (await user.bus()).jetstream().publish(subject, bus.encode(Rows(tuple(rows))))

        await store("h", [1, 2])
        assert (await user.curve(job_id, "m39")).values == (39, 78)
        await store("stranger", [3])
        await store("h", [4])
        assert (await user.curve(job_id, "m01")).steps == (1, 2, 4)
        assert (await user.curve(job_id, "m39", first_step=2)).values == (78, 156)
        lacking = await user.curve(job_id, "loss")
        assert (lacking.steps, len(lacking.metrics)) == ((), 40)
