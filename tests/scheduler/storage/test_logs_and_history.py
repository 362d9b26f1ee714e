"""Reading a log from its end, against a real scheduler with no hosts."""

from podyard import AsyncClient
from podyard_proto import subjects
from podyard_proto.output import Line, Lines
from podyard_scheduler import service
from podyard_shared import bus
from support.shells import running


async def test_a_log_read_backwards_is_the_log_read_forwards(nats_server):
    url = nats_server.url
    async with (
        running(url, service.build()) as scheduler,
        AsyncClient(url, user="ann") as ann,
        AsyncClient(url, user="bob") as bob,
    ):
        job = await ann.submit({"command": ["true"], "workdir": "/"}, ship=False)
        scheduler.core.state.jobs[job].hosts = ("h",)
        js = (await ann.bus()).jetstream()

        async def store(text, rank=0, host="h", job=job):
            lines = Lines((Line(0, host, rank, 1, "stdout", text),))
            await js.publish(subjects.output(host, "ann", job, "lines"), bus.encode(lines))

        async def backwards(**filters):
            found, page = [], None
            while page is None or page.before is not None:
                page = await ann.tail(job, 7, before=page and page.before, **filters)
                found[:0] = page.lines
            return found

        assert await backwards() == []
        # A dense run, a long gap, and a few more: the span must both grow and shrink.
        for n in range(60):
            await store(f"Line {n}", rank=n % 2)
        for _ in range(150):
            await store("another job's", job="j-0000000001")
        await store("forged", host="stranger")
        await store("the end")

        whole = [line async for line in ann.logs(job)]
        assert len(whole) == 61
        assert await backwards() == whole
        assert await backwards(rank=1) == whole[1::2]
        assert await backwards(text="lINE 5") == [whole[5], *whole[50:60]]
        last = await ann.tail(job, 3)
        assert list(last.lines) == whole[-3:]
        await store("more")
        newer = await ann.tail(job, after=last.cursor)
        assert ([line.text for line in newer.lines], newer.before) == (["more"], None)
        assert (await ann.tail(job, after=newer.cursor)).lines == ()
        assert (await bob.tail(job)).lines == ()
