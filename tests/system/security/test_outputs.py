"""Outputs and `fetch` on a secured cluster, each of whose hosts has a disk of its own."""

import contextlib
import hashlib
import json
import os
import signal

import numpy as np
import pytest

import podyard
from podyard import AsyncClient, Client, InvalidInput, PodyardError
from podyard_proto import files, limits, subjects
from podyard_shared import bus
from support import cluster, eventually, wait_until, write_files
from support.object_stores import BUCKET
from support.secured import Secured

NAMES = {"user": ["alice", "bob"], "host": ["h0", "h1"]}
LARGE = 3 * limits.SUMMED_BYTES + 5
WRITER = f"""
import os, pathlib, random, sys, helper
rank = os.environ["PODYARD_RANK"]
pathlib.Path("model.bin").write_bytes(random.Random(1).randbytes({LARGE}))
pathlib.Path("logs").mkdir()
pathlib.Path("logs/own.txt").write_text("rank " + rank)
pathlib.Path("changed.txt").write_text("new")
pathlib.Path("empty").touch()
pathlib.Path("..\\nodd").write_text("odd")
os.symlink("../../../executor.lock", "link")
os.mkfifo("pipe")
"""
SMALL = {
    "..\nodd": b"odd",
    "changed.txt": b"new",
    "empty": b"",
    "rank-0/logs/own.txt": b"rank 0",
    "rank-1/logs/own.txt": b"rank 1",
}


def start_host(secured, name):
    (home := secured.folder / f"{name}-home").mkdir(exist_ok=True)
    secured.start(name, env={"HOME": str(home)})


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    with Secured(tmp_path_factory.mktemp("secured"), **NAMES) as secured:
        secured.config.write_text('checkpoint_dir = "~/kept"\n')
        secured.start(*subjects.SERVICES)
        for name in NAMES["host"]:
            start_host(secured, name)
        yield secured


@pytest.fixture(scope="module")
def alice(secured):
    with Client(secured.url("alice")) as client:
        yield client


@pytest.fixture(scope="module")
def job(alice, tmp_path_factory):
    code = {"main.py": WRITER, "helper.py": "", "changed.txt": "old"}
    workdir = write_files(tmp_path_factory.mktemp("code"), code)
    spec = {"command": ["python", "main.py"], "workdir": workdir, "resources": {"workers": 2}}
    status = alice.wait(alice.submit(spec), timeout=60)
    assert status.state == "completed", status.reason
    return status


def shell(client, tmp_path, script, **spec):
    (workdir := tmp_path / "code").mkdir(exist_ok=True)
    return client.submit({"command": ["sh", "-c", script], "workdir": workdir} | spec)


def content(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def stored(secured, job_id, path):
    (found,) = secured.folder.glob(f"*-home/kept/{job_id}/outputs/{path}")
    return found


def test_outputs_are_listed_and_fetched_by_rank_where_they_differ(secured, job, tmp_path):
    assert job.outputs == {path: len(data) for path, data in SMALL.items()} | {"model.bin": LARGE}
    assert "pipe (not a regular file), link (a link)" in job.warnings[0]
    done = cluster.podyard(
        "fetch", job.job_id, "--to", tmp_path, "--json", url=secured.url("alice")
    )
    assert done.returncode == 0, done.stderr
    assert "left out on rank 1: link (a link)" in done.stderr
    found = content(tmp_path)
    sums = {file["path"]: file["sha256"] for file in json.loads(done.stdout)["files"]}
    assert sums == {path: hashlib.sha256(data).hexdigest() for path, data in found.items()}
    assert found == SMALL | {
        "model.bin": stored(secured, job.job_id, "rank-1/model.bin").read_bytes()
    }


def test_a_path_chooses_files(alice, job, tmp_path):
    alice.fetch(job.job_id, "logs", tmp_path)
    assert sorted(content(tmp_path)) == ["rank-0/logs/own.txt", "rank-1/logs/own.txt"]
    for path, words in {"modl.bin": "model.bin", "link": "left out", "../x": "no file"}.items():
        with pytest.raises(InvalidInput, match=words):
            alice.fetch(job.job_id, path, tmp_path)
    with pytest.raises(PodyardError, match="has no checkpoint"):
        alice.fetch(job.job_id, to=tmp_path, checkpoint=True)


def test_an_interrupted_fetch_resumes_and_trusts_only_what_matches(secured, alice, job, tmp_path):
    def interrupt(done, _):
        if done > 2 * limits.SUMMED_BYTES:
            raise EOFError

    with pytest.raises(EOFError):
        alice.fetch(job.job_id, "model.bin", tmp_path, on_progress=interrupt)
    (draft,) = tmp_path.iterdir()
    assert draft.suffix == ".partial" and draft.stat().st_size > 2 * limits.SUMMED_BYTES
    with draft.open("r+b") as file:
        file.seek(2 * limits.SUMMED_BYTES + 1)
        file.write(b"damage")

    assert alice.fetch(job.job_id, "model.bin", tmp_path).transferred == limits.SUMMED_BYTES + 5
    original = stored(secured, job.job_id, "rank-0/model.bin").read_bytes()
    assert content(tmp_path) == {"model.bin": original}
    assert alice.fetch(job.job_id, "model.bin", tmp_path).transferred == 0


async def test_only_the_owner_and_admins_can_read(secured, job, tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        alice, bob, admin = [
            await stack.enter_async_context(AsyncClient(secured.url(name)))
            for name in ("alice", "bob", "admin")
        ]
        assert "model.bin" in (await admin.files(job.job_id)).files
        for checkpoint in (False, True):
            with pytest.raises(PodyardError, match="no job"):
                await bob.request("fetch", files.Fetch(job.job_id, checkpoint), files.Tickets)

        ticket = (await alice.request("fetch", files.Fetch(job.job_id), files.Tickets)).tickets[0]

        async def read(client, user, path, timeout=30):
            request = bus.encode(files.ReadFile(ticket.token, path))
            subject = subjects.files(user, ticket.host)
            return (await (await client.bus()).request(subject, request, timeout)).data

        path = f"{ticket.name}/changed.txt"
        assert (await read(alice, "alice", path)).endswith(b"new")
        assert b"not a path inside" in await read(alice, "alice", "../../../x")
        assert b"no such ticket for bob" in await read(bob, "bob", path)
        with pytest.raises(bus.BUS_ERRORS):
            await read(bob, "alice", path, timeout=1)
        connection = await bob.bus()
        await eventually(lambda: "permissions violation" in str(connection.last_error))


def test_nothing_is_written_or_read_outside_the_folders(secured, alice, tmp_path):
    script = "mkdir sub; for f in sub/a b c d; do echo real > $f; done"
    job_id = alice.wait(shell(alice, tmp_path, script), timeout=60).job_id
    outside = write_files(tmp_path / "outside", {"private": "mine\n"})
    listing = stored(secured, job_id, "rank-0.json")
    listed = json.loads(listing.read_text())
    listed["files"] += [listed["files"][0] | {"path": p} for p in ("../outside/x", f"{outside}/y")]
    listing.write_text(json.dumps(listed))
    stored(secured, job_id, "rank-0/d").write_text("rot!\n")
    (linked := stored(secured, job_id, "rank-0/c")).unlink()
    linked.symlink_to(outside / "private")
    (to := tmp_path / "to").mkdir()
    (to / "sub").symlink_to(outside)
    (to / "b").symlink_to(outside / "private")

    with pytest.raises(PodyardError) as raised:
        alice.fetch(job_id, to=to)
    for words in (
        "x' is refused",
        "y' is refused",
        "a: a link or",
        "c' is a link",
        "d: its checksum",
    ):
        assert words in str(raised.value)
    assert content(outside) == {"private": b"mine\n"}
    assert not (to / "b").is_symlink() and (to / "b").read_text() == "real\n"
    assert not (to / "c").exists() and not (to / "d").exists()


def test_a_failed_or_cancelled_job_keeps_its_outputs_within_the_limit(alice, tmp_path):
    script = "echo a > small; head -c 2000 /dev/zero > large; exit 3"
    failed = alice.wait(shell(alice, tmp_path, script, max_output_gb="1KB"), timeout=60)
    assert (failed.state, failed.outputs) == ("failed", {"small": 2})
    assert "large (2,000 bytes, over `max_output_gb`)" in failed.warnings[0]

    job_id = shell(
        alice, tmp_path, "for i in $(seq 100 399); do echo $i > $i; done; echo up; sleep 600"
    )
    wait_until(lambda: list(alice.logs(job_id)), interval=0.05)
    alice.cancel(job_id)
    cancelled = alice.wait(job_id, timeout=60)
    assert cancelled.more_outputs and list(cancelled.outputs) == [str(n) for n in range(100, 150)]
    alice.fetch(job_id, to=tmp_path / "to")
    assert content(tmp_path / "to") == {str(n): b"%d\n" % n for n in range(100, 400)}


PROGRAM = """
import jax, numpy as np, optax, podyard

def program():
    return podyard.Train(
        init=lambda key: jax.numpy.zeros(3),
        loss=lambda w, batch, key: ((w - batch[:, None]) ** 2).sum(1).mean(),
        optimizer=optax.sgd(0.5),
        data=np.full(8, 7, "float32"),
        batch_size=4,
        partitions=2,
    )

def rows():
    return podyard.Map(
        init=lambda key: (),
        fn=lambda _, batch: {"wide": jax.numpy.repeat(batch[:, None], 2**18, 1)},
        aggregate={"wide": "gather"},
        data=np.arange(24, dtype="float32"),
        batch_size=8,
    )
"""


@pytest.mark.slow
def test_a_checkpoint_is_fetched_and_loaded_by_its_jobs_id(secured, alice, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    workdir = write_files(tmp_path / "code", {"main.py": PROGRAM})
    spec = {"program": "main:program", "steps": 3, "workdir": workdir, "resources": {"workers": 2}}
    status = alice.wait(alice.submit(spec), timeout=120)
    assert status.state == "completed" and status.outputs == {}, status
    alice.fetch(status.job_id, to=tmp_path / "to", checkpoint=True)
    for source in (tmp_path / "to", status.job_id):
        np.testing.assert_allclose(
            podyard.load(source, url=secured.url("alice"))["params"], [7] * 3
        )
    assert not list((tmp_path / "cache").rglob("j-*"))
    with pytest.raises(InvalidInput, match="no job"):
        podyard.load(status.job_id, url=secured.url("bob"))

    job_id = alice.submit({"program": "main:rows", "workdir": workdir})
    assert alice.wait(job_id, timeout=120).state == "completed"
    rows = podyard.load(job_id, url=secured.url("alice"))["result"]["wide"]
    assert str(tmp_path / "cache") in repr(rows) and list(rows[:, -1]) == list(range(24))


@pytest.mark.slow
def test_outputs_survive_restarts_and_a_bucket_outlives_its_host(secured, alice, job, s3, tmp_path):
    script = "echo $PODYARD_HOST > host; head -c 9000000 /dev/urandom > large"
    in_bucket = shell(alice, tmp_path, script, env=s3, checkpoint={"dir": f"s3://{BUCKET}/runs"})
    assert alice.wait(in_bucket, timeout=60).outputs == {"host": 3, "large": 9_000_000}
    alice.fetch(in_bucket, to=tmp_path / "first")
    writer = (tmp_path / "first" / "host").read_text().strip()

    secured.stop(writer)
    wait_until(lambda: any(host.state == "lost" for host in alice.hosts()), interval=0.1)
    alice.fetch(in_bucket, to=tmp_path / "second")
    assert content(tmp_path / "second") == content(tmp_path / "first")
    with pytest.raises(PodyardError, match=f"no host can read .* which {writer} wrote"):
        alice.fetch(job.job_id, "logs", tmp_path / "half")

    for name in subjects.SERVICES:
        secured.stop(name)
    (secured.access.server(0) / "accounts.conf").write_text("# Of an older release.")
    secured.access.refresh()
    secured.restart_servers()
    secured.start(*subjects.SERVICES)
    start_host(secured, writer)
    assert alice.status(job.job_id).outputs == job.outputs
    wait_until(lambda: all(host.state == "ready" for host in alice.hosts()), interval=0.1)

    restarted = []

    def restart_hosts_once(done, _):
        while done > limits.CHUNK_BYTES and len(restarted) < 2:
            restarted.append(name := NAMES["host"][len(restarted)])
            secured.stop(name, signal.SIGINT)
            start_host(secured, name)

    alice.fetch(job.job_id, to=tmp_path / "all", on_progress=restart_hosts_once)
    assert restarted and content(tmp_path / "all").keys() == job.outputs.keys()


@pytest.mark.slow
def test_run_on_a_temporary_cluster_says_where_the_outputs_are(tmp_path):
    done = cluster.podyard("run", "--", "sh", "-c", "echo 1 > model.npz", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    folder = done.stdout.rpartition("outputs: ")[2].splitlines()[0]
    assert os.listdir(folder) == ["model.npz"]
