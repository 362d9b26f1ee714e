import time

import pytest

from podyard import AsyncClient, PodyardError
from podyard_proto import subjects
from podyard_proto.replies import Refused
from podyard_shared import bus


@pytest.mark.parametrize(("answers_s", "cause"), [(1.5, "the disk is full"), (0, "is silent")])
async def test_a_last_try_that_is_cut_short_hides_no_cause(nats_server, answers_s, cause):
    async with AsyncClient(nats_server.url) as client:

        async def refuse(message):
            if time.monotonic() < silent_from:
                await message.respond(bus.encode(Refused("unavailable", "the disk is full")))

        await (await client.bus()).subscribe(subjects.all_commands(), cb=refuse)
        silent_from, client.timeout = time.monotonic() + answers_s, answers_s + 0.4
        with pytest.raises(PodyardError, match=f"no answer to usage .*{cause}"):
            await client.usage()
