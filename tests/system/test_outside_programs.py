"""Outside programs on a live bus: the examples, and real traffic against the AsyncAPI document."""

import asyncio
import contextlib
import json
import re
import shutil
import subprocess
import sys

import jsonschema
import pytest

from generate_schemas import documents
from podyard import AsyncClient, Client
from podyard_proto.subjects import SERVICES
from podyard_shared import bus
from support import eventually
from support.secured import Secured
from support.tools import ROOT, tool

EXAMPLES = ROOT / "examples/bus"
#: Replies, and what docs/bus.md names as no part of the contract.
PRIVATE_SUBJECTS = r"_R_|podyard\.v1\.(archive|state|lease|stored|leader|host\.h0\.ping)"


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    with Secured(tmp_path_factory.mktemp("bus"), user=["alice"], host=["h0"]) as cluster:
        cluster.start(*SERVICES, "h0")
        yield cluster


async def test_all_that_a_job_causes_on_the_bus_is_as_documented(secured, tmp_path):
    document, heard = documents.asyncapi(), []

    async def on_message(message):
        heard.append(message)

    async with (
        AsyncClient(secured.url("admin")) as admin,
        AsyncClient(secured.url("alice")) as alice,
    ):
        connection = await admin.bus()
        for subject in ("podyard.v1.>", "_R_.>"):
            await connection.subscribe(subject, cb=on_message)
        await bus.flush(connection)
        job = await alice.submit({"command": ["echo", "hi"], "workdir": tmp_path, "grace": "1m"})
        await alice.wait(job, 60)
        await asyncio.gather(alice.jobs(), alice.hosts(), alice.history(job))
        assert [line async for line in alice.logs(job)] and [e async for e in alice.events(job)]
        for late in (".heartbeat.", ".archive."):
            await eventually(lambda late=late: any(late in message.subject for message in heard))

    def channel_of(subject):
        for name, channel in document["channels"].items():
            if re.fullmatch(re.sub(r"\{\w+\}", "[^.]+", channel["address"] or ""), subject):
                return name
        return None

    replies, checked = {}, set()
    for message in heard:
        name = channel_of(message.subject) or replies.get(message.subject)
        if name not in document["channels"]:
            assert re.match(PRIVATE_SUBJECTS, message.subject)
            continue
        replies[message.reply] = f"{name}.reply"
        kinds = [kind["payload"] for kind in document["channels"][name]["messages"].values()]
        schema = {"anyOf": kinds, "components": document["components"]}
        jsonschema.Draft7Validator(schema).validate(json.loads(message.data))
        checked.add(name)
    assert checked >= {"cmd.submit", "cmd.events.reply", "job", "desired", "lines", "bundle.reply"}
    assert checked >= {f"log.{service}" for service in SERVICES}


def test_the_durable_subscriber_misses_no_job_that_ends_while_it_is_away(secured):
    key, url = secured.credentials("admin"), secured.access.read().url
    command = sys.executable, EXAMPLES / "on_finished.py", url, "--creds", key

    @contextlib.contextmanager
    def subscriber(name):
        secured.spawn(name, [*command, "--ca", key.with_name("ca.pem")])
        yield lambda line: secured.until(name, lambda: line in secured.log(name))
        secured.stop(name)

    with Client(secured.url("alice")) as alice:

        def run(word):
            job = alice.submit({"command": [word], "workdir": "/"}, ship=False)
            return alice.wait(job, 60).job_id

        with subscriber("first") as reports:
            reports(f"{(early := run('true'))} completed")
            reports(f"{run('true')} completed")  # By now the early one is acknowledged.
        missed = run("false")
        with subscriber("second") as reports:
            reports(f"{missed} failed")
    assert early not in secured.log("second")


@pytest.mark.slow
def test_the_node_client_submits_a_job(secured, tmp_path, monkeypatch):
    folder = shutil.copytree(EXAMPLES, tmp_path / "bus", ignore=lambda *_: ["node_modules"])
    subprocess.run([tool("npm"), "ci", "--no-audit", "--no-fund"], cwd=folder, check=True)
    monkeypatch.setenv("PODYARD_URL", secured.access.read().url)
    monkeypatch.setenv("PODYARD_CREDS", str(secured.credentials("alice")))
    command = tool("node"), "submit.mjs", "echo", "hello"
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    job, state = done.stdout.split()
    with Client() as alice:
        assert (state, [line.text for line in alice.logs(job)]) == ("completed", ["hello"])
