"""Each role against a real server with the generated configuration, and nothing else running."""

import asyncio
import contextlib

import pytest

from podyard_proto import subjects
from podyard_shared import bus
from podyard_shared.shell import lease
from support import eventually
from support.secured import Secured

V1 = subjects.ROOT
NAMES = {"user": ["alice", "bob"], "host": ["h0", "h1"], "sensor": ["east"], "admin": ["carol"]}
EVERYONE = [*subjects.SERVICES, "alice", "bob", "h0", "h1", "east", "carol"]

#: Each subject, and who but admins may publish on it.
WRITERS = {
    f"{V1}.cmd.alice.submit": {"alice"},
    f"{V1}.cmd.bob.cancel": {"bob"},
    f"{V1}.cmd.admin.cancel": set(),
    f"{V1}.cmd.alice.cordon": set(),
    f"{V1}.cmd.alice.drain": set(),
    f"{V1}.cmd.alice.undrain": set(),
    f"{V1}.cmd.alice.forget": set(),
    f"{V1}.cmd.alice.x.cancel": set(),
    f"{V1}.job.alice.j-1": {"scheduler"},
    f"{V1}.progress.alice.j-1": {"membership"},
    f"{V1}.relay.h0.progress.alice.j-1": set(),
    f"{V1}.partitions.bob.j-1": {"membership"},
    f"{V1}.heartbeat.h0": {"h0"},
    f"{V1}.telemetry.h1": {"h1"},
    f"{V1}.bundle.h1": {"h1"},
    f"{V1}.output.h0.alice.j-1.lines": {"h0"},
    f"{V1}.thermal.east": {"east"},
    f"{V1}.thermal.west": set(),
    f"{V1}.ask.h0.open": {"scheduler"},
    f"{V1}.files.alice.h1": {"alice"},
    f"{V1}.host.h0.desired": {"membership"},
    f"{V1}.stored.layout.1": set(),
    **{f"{V1}.log.{service}": {service} for service in subjects.SERVICES},
    **{f"{V1}.lease.{service}": {service} for service in subjects.SERVICES},
    "_INBOX.scheduler.abc": {"scheduler"},
    "$O.podyard_bundles.C.abc": {"scheduler"},
    "$JS.API.STREAM.INFO.PODYARD_SCHEDULER": set(subjects.SERVICES),
    "$JS.API.STREAM.DELETE.PODYARD_SCHEDULER": set(),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Secured(tmp_path_factory.mktemp("roles"), **NAMES) as secured:
        yield secured


@pytest.fixture
async def login(server):
    async with contextlib.AsyncExitStack() as stack:

        async def connect(name):
            client = await bus.connect(server.url(name), name=name)
            stack.push_async_callback(bus.close, client)
            return client

        yield connect


async def listen(client, *filters):
    heard = []

    async def on_message(message):
        heard.append(message)

    for subject in filters:
        await client.subscribe(subject, cb=on_message)
    await bus.flush(client)
    return heard


async def settle(*clients):
    """The server has dealt with all that these sent, and they with all that it sent them."""
    for client in clients * 2:
        await bus.flush(client)
    await asyncio.sleep(0.02)


async def test_each_subject_is_written_by_its_owner_alone(login):
    admin = await login("admin")
    heard = await listen(admin, ">")
    for name in EVERYONE:
        client = await login(name)
        for subject in WRITERS:
            await client.publish(subject, name.encode())
        await settle(client, admin)
    writers = {s: {m.data.decode() for m in heard if m.subject == s} for s in WRITERS}
    # The server itself puts a host's progress on that host's relay subject.
    expected = WRITERS | {f"{V1}.relay.h0.progress.alice.j-1": {"h0"}}
    assert writers == {subject: names | {"carol"} for subject, names in expected.items()}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("alice", {f"{V1}.job.alice.j-1", f"{V1}.progress.alice.j-1"}),
        ("bob", {f"{V1}.partitions.bob.j-1"}),
        ("h0", {f"{V1}.host.h0.desired", f"{V1}.ask.h0.open"}),
        ("h1", {f"{V1}.files.alice.h1"}),
        ("east", set()),
        ("carol", set(WRITERS)),
    ],
)
async def test_each_hears_only_what_is_theirs(login, name, expected):
    admin, client = await login("admin"), await login(name)
    heard = await listen(client, ">", "_INBOX.>", f"{V1}.job.*.*", f"{V1}.log.*", *WRITERS)
    for subject in WRITERS:
        await admin.publish(subject, b"{}")
    await settle(admin, client)
    assert {message.subject for message in heard} & set(WRITERS) == expected


@pytest.mark.parametrize(
    ("name", "own"), [("bob", f"{V1}.cmd.bob.status"), ("h1", f"{V1}.output.h1.bob.j-1.lines")]
)
async def test_an_answer_cannot_be_aimed_at_somebody_elses_subject(login, name, own):
    admin, sender = await login("admin"), await login(name)
    asked = await listen(admin, own)
    aims = [f"{V1}.log.scheduler", f"{V1}.job.alice.j-1", f"{V1}.cmd.alice.cancel"]
    aims += [f"{V1}.host.h0.desired", f"{V1}.heartbeat.h0", "_INBOX.alice.1", "_INBOX.layout.1"]
    others = [await login(other) for other in ("carol", "alice", "h0")]
    heard = [await listen(other, *aims) for other in others]

    for aim in [*aims, inbox := sender.new_inbox()]:
        await sender.publish(own, b"{}", reply=aim)
    answers = await listen(sender, inbox)
    await eventually(lambda: len(asked) == len(aims) + 1)
    for request in asked:
        await admin.publish(request.reply, b"answer")
    await settle(admin, *others, sender)
    assert (heard, len(answers)) == ([[], [], []], 1)


async def test_membership_is_told_at_once_that_an_executor_is_gone(login):
    membership, host = await login("membership"), await login("h0")

    pings = await listen(host, subjects.ping("h0"))
    assert not await lease.is_absent(membership, subjects.ping("h0"), 0.1)
    await eventually(lambda: pings)
    await bus.close(host)
    await eventually(lambda: lease.is_absent(membership, subjects.ping("h0"), 0.1), timeout=10)


async def test_nobody_gets_in_without_a_key(server):
    ca = server.credentials("alice").with_name("ca.pem")
    address = server.servers[0].address()
    for who in ("", "admin:admin@", "token@"):
        with pytest.raises(bus.Unreachable, match="authorization violation"):
            await bus.connect(f"tls://{who}{address}?ca={ca}", name="stranger")


async def test_a_message_over_the_limit_costs_only_its_senders_connection(login):
    admin, alice = await login("admin"), await login("alice")
    heard = await listen(admin, f"{V1}.cmd.>")
    await alice.publish(f"{V1}.cmd.alice.submit", bytes(alice.max_payload), headers={"a": "b"})
    await eventually(lambda: alice.is_closed)
    await settle(admin)
    assert heard == []
