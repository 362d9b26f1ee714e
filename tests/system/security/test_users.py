"""The real services and executors, each with its own key, and users who should not meet."""

import asyncio
import contextlib
import json
import re
import secrets
import shutil
import time

import msgspec
import psutil
import pytest

from podyard import AsyncClient, Client, bundles
from podyard.errors import PodyardError
from podyard_executor.common.peers import PeerRequest
from podyard_proto import subjects
from podyard_proto.bundle_reads import ReadBundle
from podyard_proto.job_verbs import Accepted, Submit
from podyard_proto.layout_verbs import GetMap, MapPage
from podyard_proto.output import Line, Lines, Progress
from podyard_proto.parsing import InvalidInput
from podyard_shared import bus
from support import eventually, podyard, wait_until, write_files
from support.paths import PROGRAMS
from support.secured import Secured, http_get

SECRET = "hunter2-" + secrets.token_hex(8)
NAMES = {"user": ["alice", "bob"], "admin": ["carol"], "host": ["h0", "h1", "idle"]}


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    with Secured(tmp_path_factory.mktemp("secured"), **NAMES) as cluster:
        cluster.start(*subjects.SERVICES, "h0", "h1")
        yield cluster


@pytest.fixture(scope="module")
def clients(secured):
    with contextlib.ExitStack() as stack:
        names = ("alice", "bob", "carol", "admin")
        yield {name: stack.enter_context(Client(secured.url(name))) for name in names}


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    # Several chunks, so that a host has to ask for more than one.
    return write_files(tmp_path_factory.mktemp("code"), {"blob": secrets.token_hex(1_200_000)})


@pytest.fixture(scope="module")
def job(clients, code):
    """A running job of Alice's."""
    alice, command = clients["alice"], ["sh", "-c", "wc -c <blob; env; echo ready; sleep 600"]
    spec = {"name": "plans", "command": command, "workdir": code, "env": {"KEY": SECRET}}
    job_id = alice.submit(spec)
    wait_until(lambda: "ready" in [line.text for line in alice.logs(job_id)], interval=0.1)
    yield alice.status(job_id)
    alice.cancel(job_id)


@pytest.fixture
async def login(secured):
    async with contextlib.AsyncExitStack() as stack:

        async def connect(name):
            return await (await stack.enter_async_context(AsyncClient(secured.url(name)))).bus()

        yield connect


def test_a_job_gets_its_code_and_its_secret_but_not_the_executors_credentials(clients, job):
    printed = [line.text for line in clients["alice"].logs(job.job_id)]
    assert printed[0] == "2400000"
    assert f"KEY={SECRET}" in printed
    assert not [line for line in printed if re.search(r"PODYARD_(URL|CREDS)|\.nk", line)]


@pytest.mark.parametrize(
    "verb", ["status", "cancel", "pause", "resume", "history", "logs", "events"]
)
def test_another_users_job_is_as_good_as_none(clients, job, verb):
    with pytest.raises(PodyardError, match="there is no job"):
        list(getattr(clients["bob"], verb)(job.job_id))
    assert clients["alice"].status(job.job_id).state == "running"


def test_lists_leave_other_users_jobs_out(clients, job):
    bob = clients["bob"]
    assert job.job_id not in [status.job_id for status in bob.jobs()]
    assert job.job_id not in json.dumps(list(bob.events()))
    assert not re.search(b"alice|plans", bus.encode(bob.request("map", GetMap(), MapPage)))
    assert b"plans" in bus.encode(clients["alice"].request("map", GetMap(), MapPage))


@pytest.mark.parametrize("field", ["after", "resume_from"])
def test_a_job_cannot_lean_on_another_users(clients, job, field):
    named = {"after": [job.job_id]} if field == "after" else {"checkpoint": {field: job.job_id}}
    with pytest.raises(InvalidInput, match="there is no job"):
        clients["bob"].request("submit", Submit({"program": "a:b", "steps": 1} | named), Accepted)


def test_knowing_a_digest_gives_nobody_anothers_code(clients, job, code):
    bob, digest = clients["bob"], bundles.pack(code, bundles.scan(code)).digest
    status = bob.wait(bob.submit({"command": ["cat", "blob"], "bundle": digest}), 60)
    assert (status.state, "not in the cluster's store" in status.reason) == ("failed", True)


async def test_the_body_and_headers_say_nothing_of_who_asks(login, job):
    body = json.dumps({"job_id": job.job_id, "user": "alice"}).encode()
    headers = {"Nats-Request-Info": '{"acc": "user-alice", "user": "alice"}'}
    reply = await (await login("bob")).request(
        "podyard.v1.cmd.bob.status", body, 10, False, headers
    )
    assert json.loads(reply.data)["code"] == "not_found"


def test_what_is_forbidden_is_refused_at_once(secured, clients):
    with pytest.raises(PodyardError, match="only an admin may drain"):
        clients["bob"].drain("h1")
    with pytest.raises(PodyardError, match="only an admin may cordon"):
        clients["bob"].cordon("h1")
    for name in ("alice", "admin"):
        with Client(secured.url("bob"), user=name) as bob, pytest.raises(PodyardError) as refusal:
            bob.jobs()
        assert refusal.value.code == "forbidden"


def test_any_admin_drains_and_sees_all_under_the_name_admin(secured, clients, job):
    other = "h1" if job.workers[0].host == "h0" else "h0"
    assert clients["carol"].cordon(other).reason == "cordoned by carol"
    assert clients["carol"].drain(other).reason == "drained by carol"
    assert clients["carol"].undrain(other).state == "ready"
    assert clients["carol"].jobs() == []
    done = podyard("logs", job.job_id, url=secured.url("carol"), env={"PODYARD_USER": "admin"})
    assert "ready" in done.stdout
    assert job.job_id in json.dumps(list(clients["admin"].events()))


async def test_a_host_reports_progress_only_of_its_own_jobs(login, job):
    subject = subjects.progress("alice", job.job_id)
    heard = await (alice := await login("alice")).subscribe(subject)
    await bus.flush(alice)
    for step, name in enumerate(["idle", job.workers[0].host]):
        host = await login(name)
        progress = Progress(job.job_id, step, 9, time.time(), 1, {}, 0, 0, 0.1)
        await host.publish(subject, bus.encode(progress))
        await bus.flush(host)
    assert json.loads((await heard.next_msg(10)).data)["step"] == 1


async def test_a_host_reads_only_the_bundles_of_its_own_jobs(login, job, code):
    request = bus.encode(ReadBundle("alice", bundles.pack(code, bundles.scan(code)).digest))
    for name, answer in (("idle", "Refused"), (job.workers[0].host, "BundleChunk")):
        reply = await (await login(name)).request(subjects.bundle(name), request, 10)
        assert json.loads(reply.data)["type"] == answer


async def test_a_host_prints_only_in_its_own_name_and_for_its_own_jobs(clients, login, job):
    own = job.workers[0].host
    for sender, named in (("idle", "idle"), ("idle", own), (own, "idle"), (own, own)):
        line = Line(time.time(), named, 0, 1, "stdout", f"{sender} as {named}")
        subject = subjects.output(sender, "alice", job.job_id, "lines")
        await (await login(sender)).jetstream().publish(subject, bus.encode(Lines((line,))))
    printed = [line.text for line in clients["alice"].logs(job.job_id)]
    assert printed[printed.index("ready") + 1 :] == [f"{own} as {own}"]


async def test_a_host_cannot_pass_for_another_in_its_heartbeat(secured, login, clients):
    admin = await login("admin")
    beat = json.loads((await (await admin.subscribe(subjects.heartbeat("h0"))).next_msg(10)).data)
    idle = await login("idle")
    await idle.publish(subjects.heartbeat("idle"), bus.encode(beat | {"fault": "forged"}))
    await bus.flush(idle)
    hosts = await asyncio.to_thread(clients["admin"].hosts)
    assert {host.host: host.state for host in hosts} == {"h0": "ready", "h1": "ready"}


def test_an_executor_with_another_hosts_key_says_so(secured, tmp_path):
    words = "executor", "--name", "h9", "--devices", 1, "--dir", tmp_path
    done = podyard(*words, url=secured.url("idle"))
    assert (done.returncode, "not those of the host h9" in done.stderr) == (2, True)


def test_a_secret_is_in_no_status_event_log_or_metric(secured, clients, job):
    alice, command = clients["alice"], ["sh", "-c", 'echo "bad key $KEY" >&2; exit 3']
    spec = {"command": command, "workdir": "/", "env": {"KEY": SECRET}}
    status = alice.wait(alice.submit(spec, ship=False), 60)
    assert "bad key $KEY" in status.reason
    with pytest.raises(InvalidInput) as refusal:
        alice.submit(spec | {"env": {"KEY": SECRET + "\0"}}, ship=False)

    seen = [str(refusal.value)]
    for client in (alice, clients["admin"]):
        seen += [repr(client.jobs()), repr(list(client.events())), repr(client.hosts())]
    seen += [secured.log(name) for name in secured.running]
    seen += [http_get(f"http://{address}/metrics") for address in secured.http.values()]
    assert not [text for text in seen if SECRET in text]


@pytest.mark.slow
async def test_training_over_tls_its_progress_its_token_and_its_listeners(secured, login, tmp_path):
    shutil.copy(PROGRAMS / "toy.py", tmp_path)
    desired = await (await login("admin")).subscribe(subjects.desired(subjects.ANY))
    async with AsyncClient(secured.url("bob")) as bob:
        progress = await (await bob.bus()).subscribe(subjects.progress("bob", subjects.ANY))
        job_id = await bob.submit({"program": "toy:program", "steps": 10**6, "workdir": tmp_path})
        first = json.loads((await progress.next_msg(120)).data)
        assert (first["job_id"], first["generation"]) == (job_id, 1)

        async def assignment():
            found = json.loads((await desired.next_msg(10)).data)["assignments"]
            return next((a for a in found if a["job_id"] == job_id and "generation" in a), None)

        given = await eventually(assignment)
        peer = given["generation"]["members"][0]["peer"]

        async def ask(token):
            reader, writer = await asyncio.open_connection(peer["address"], peer["port"])
            with contextlib.closing(writer):
                writer.write(msgspec.json.encode(PeerRequest(job_id, token)) + b"\n")
                return await reader.read()

        await eventually(lambda: ask(given["token"]))
        assert [await ask(token) for token in ("", given["token"][::-1])] == [b"", b""]

        roots = [psutil.Process(process.pid) for process in secured.running.values()]
        family = [one for root in roots for one in (root, *root.children(recursive=True))]
        sockets = []
        for one in family:
            with contextlib.suppress(psutil.NoSuchProcess):  # A helper may have ended since.
                sockets += one.net_connections()
        listening = {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"}
        assert listening == {"127.0.0.1"}
        await bob.cancel(job_id)
