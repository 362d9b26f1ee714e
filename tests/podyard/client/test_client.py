import asyncio
import hashlib
import os
import signal
import sys
import threading

import pytest

from podyard import AsyncClient, Client, InvalidInput, PodyardError, bundles
from podyard_executor.workspace import bundle_cache as cache
from podyard_proto import limits, subjects
from podyard_proto.output import Row, Rows
from podyard_proto.storage_verbs import Upload, Uploaded
from podyard_shared import bus
from support import free_port, write_files


async def test_the_blocking_client_works_inside_a_running_loop(cluster, tmp_path):
    write_files(tmp_path, {"job.toml": 'command = ["true"]'})
    with Client(cluster.url) as client:
        status = client.wait(client.submit(tmp_path / "job.toml"), timeout="1m")
    assert status.state == status["state"] == "completed"
    with pytest.raises(PodyardError, match="closed"):
        client.jobs()


def test_a_sweep_packs_its_folder_once_until_it_changes(cluster, tmp_path, monkeypatch):
    packed, pack = [], bundles.pack
    monkeypatch.setattr(bundles, "pack", lambda *folder: packed.append(1) or pack(*folder))
    spec = {"command": ["cat", "word"], "workdir": write_files(tmp_path, {"word": "one"})}
    jobs = [cluster.client.submit(spec, {"n": n}) for n in range(4)]
    assert len(packed) == 1
    write_files(tmp_path, {"word": "three"})
    jobs.append(cluster.client.submit(spec))
    assert [status.job_id for status in cluster.client.wait(jobs, timeout=60)] == jobs
    assert [cluster.output(job) for job in jobs] == ["one"] * 4 + ["three"]


def test_each_job_of_a_sweep_gets_its_secrets(cluster, tmp_path, monkeypatch):
    spec = {"command": ["printenv", "TOKEN"], "secrets": ["TOKEN"], "workdir": tmp_path}
    monkeypatch.delenv("TOKEN", raising=False)
    with pytest.raises(InvalidInput, match="TOKEN is not set here"):
        cluster.client.sweep(spec, {"seed": [0, 1]})
    monkeypatch.setenv("TOKEN", "a-secret-value")
    jobs = cluster.client.sweep(spec, {"seed": [0, 1]}).job_ids
    cluster.client.wait(jobs, timeout=60)
    assert [cluster.output(job).strip() for job in jobs] == ["$TOKEN"] * 2


def test_a_submit_waits_for_the_scheduler_and_makes_one_job(cluster, tmp_path):
    spec = {"name": "once", "command": ["true"], "workdir": tmp_path}
    cluster.signal("scheduler", signal.SIGSTOP)
    # Long enough for the request to be repeated, so the scheduler wakes to find it twice.
    thaw = threading.Timer(1.5, cluster.signal, ("scheduler", signal.SIGCONT))
    thaw.start()
    job = cluster.client.submit(spec, ship=False)
    thaw.join()
    assert [status.job_id for status in cluster.client.jobs() if status.name == "once"] == [job]


async def test_an_upload_survives_a_restart_of_the_scheduler(cluster, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/blob").write_bytes(content := os.urandom(3 * limits.CHUNK_BYTES))
    sent = []

    class Unlucky(AsyncClient):
        async def request(self, verb, message, *rest):
            sent.append(message)
            if len(sent) == 3:
                cluster.kill("scheduler")
            return await super().request(verb, message, *rest)

    async with Unlucky(cluster.url) as client:
        job = await client.submit({"command": ["sha256sum", "blob"], "workdir": tmp_path / "job"})
        assert [chunk.offset for chunk in sent[1:4]] == [0, limits.CHUNK_BYTES, 0]
        await client.wait(job, 60)
    assert hashlib.sha256(content).hexdigest() in cluster.output(job)


async def test_a_host_drops_the_bundles_that_it_used_longest_ago(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CACHE_BUNDLES", 2)
    kept = []
    async with AsyncClient(cluster.url) as client:
        for n in range(3):
            folder = write_files(tmp_path / "job", {"n": str(n)})
            digest, _ = bundles.pack(folder, bundles.scan(folder))
            job = await client.submit({"command": ["sleep", "600"], "workdir": folder})
            host = cluster.until(job, lambda status: status.workers).workers[0].host
            connection = await client.bus()
            kept.append(await cache.fetch(connection, host, tmp_path / "cache", "admin", digest))
            os.utime(kept[-1], (n, n))
    assert set((tmp_path / "cache").iterdir()) == set(kept[1:])


def test_bytes_that_do_not_match_their_digest_are_not_stored(cluster):
    with pytest.raises(InvalidInput, match="do not match"):
        cluster.client.request("upload", Upload("0" * 64, 3, 0, b"abc"), Uploaded)
    status = cluster.client.wait(cluster.submit({"command": ["true"], "bundle": "0" * 64}), 60)
    assert status.state == "failed"
    assert "not in the cluster's store" in status.reason


def test_a_long_log_comes_back_whole_and_in_order(cluster):
    script = "for n in range(12000): print(n, 'x' * 100)"
    job = cluster.submit({"command": [sys.executable, "-c", script]})
    followed = [int(line.text.split()[0]) for line in cluster.client.logs(job, follow=True)]
    assert followed == list(range(12000))


@pytest.mark.parametrize("reached", [2, 5], ids=["overtaken", "undone"])
async def test_history_keeps_the_last_generation_of_each_step(cluster, reached):
    job = f"j-000000000{reached}"
    async with AsyncClient(cluster.url) as client:
        js = (await client.bus()).jetstream()
        # The first generation's host was cut off, so its rows come last.
        for host, generation, steps in [("b", 2, (2, 3)), ("a", 1, range(1, reached + 1))]:
            rows = Rows(tuple(Row(step, 0, generation, {"loss": step}) for step in steps))
            await js.publish(subjects.output(host, "admin", job, "metrics"), bus.encode(rows))
        history = await client.history(job)
    assert [(row["step"], row["generation"]) for row in history] == [(1, 1), (2, 2), (3, 2)]


def test_a_user_sees_only_their_own_jobs_and_no_secrets(cluster):
    job = cluster.submit({"command": ["echo", "mine"], "env": {"KEY": "hunter2"}})
    cluster.completed(job)
    events = list(cluster.client.events(job))
    assert {"Submitted", "Placed", "Adopted", "Finished"} <= {event["type"] for event in events}
    assert "KEY" in str(events)
    assert "hunter2" not in str(events)
    assert "token" not in str(events)
    with Client(cluster.url, user="someone-else") as other:
        seen = list(other.events())
        assert "HostJoined" in {event["type"] for event in seen}
        assert not [event for event in seen if "job_id" in event or "placement" in event]
        with pytest.raises(PodyardError, match="no job"):
            list(other.logs(job))


async def test_waiting_can_time_out_and_leaves_the_job_running(cluster, tmp_path):
    async with AsyncClient(cluster.url) as client:
        job = await client.submit({"command": ["sleep", "600"], "workdir": tmp_path})
        with pytest.raises(TimeoutError, match=job):
            await client.wait([job], timeout=0.2)
        waiting = asyncio.create_task(client.wait(job))
        assert (await client.status(job)).ended_at is None
        await client.cancel(job)
        assert (await waiting).state == "cancelled"


def test_a_cluster_that_cannot_be_reached_is_named_without_its_password(cluster, nats_server):
    for url, timeout, message in [
        (f"nats://admin:hunter2@127.0.0.1:{free_port()}", 0.3, "cannot connect"),
        (cluster.url.replace("admin:", "admin:hunter2"), 30, "authorization violation"),
        (nats_server.url, 1, "the scheduler service is not running"),
    ]:
        with Client(url, timeout=timeout) as client, pytest.raises(PodyardError) as failure:
            client.jobs()
        assert message in str(failure.value)
        assert "hunter2" not in str(failure.value)
