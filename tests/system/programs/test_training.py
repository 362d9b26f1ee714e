import asyncio
import json
import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import nats
import numpy as np
import psutil
import pytest

import podyard
from podyard.local import processes
from support import wait_until
from support.paths import PROGRAMS, ROOT

EXAMPLES = ROOT / "examples"
PROGRAM = (PROGRAMS / "regression.py").read_text()
SUBMIT = "podyard.v1.cmd.admin.submit"


def assert_matches_an_ordinary_loop(checkpoint, **run):
    expected, losses = runpy.run_path(str(PROGRAMS / "regression.py"))["ordinary_loop"](**run)
    params = podyard.load(checkpoint)["params"]
    assert params.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(params[name], expected[name], atol=1e-4, rtol=0)
    return losses


@pytest.fixture
async def plain(cluster):
    """A connection that knows nothing of Podyard."""
    connection = await nats.connect(cluster.url, inbox_prefix="_INBOX.admin")
    yield connection
    await connection.close()


async def ask(connection, subject, body):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return json.loads((await connection.request(subject, data, timeout=30)).data)


async def test_a_job_sent_as_plain_json_matches_an_ordinary_loop(plain):
    statuses = await plain.subscribe("podyard.v1.job.admin.*")
    progress = await plain.subscribe("podyard.v1.progress.admin.*")
    job = {"program": "regression:program", "steps": 20, "seed": 7, "workdir": str(PROGRAMS)}
    request = {"request_id": "plain", "job": job | {"resources": {"workers": 3}}}
    accepted = await ask(plain, SUBMIT, request)
    assert accepted["type"] == "Accepted"
    assert await ask(plain, SUBMIT, request) == accepted

    status = {"state": "pending"}
    while status["state"] in ("pending", "running"):
        status = json.loads((await statuses.next_msg(timeout=180)).data)
    assert (status["state"], status["step"]) == ("completed", 20), status["reason"]
    first = json.loads((await progress.next_msg()).data)
    assert (first["step"], first["generation"]) == (1, 1)
    await asyncio.to_thread(assert_matches_an_ordinary_loop, status["checkpoint"], seed=7, steps=20)


def test_a_masked_loss_matches_too_and_a_job_can_resume_from_another(cluster):
    spec = {"program": "regression:program", "params": {"masked": True}}
    files = {"regression.py": PROGRAM}
    first = cluster.submit(spec | {"steps": 12, "resources": {"workers": 2}}, files)
    follows = {"after": [first], "checkpoint": {"resume_from": first}}
    second = cluster.submit(spec | {"steps": 20} | follows, files)
    checkpoint = cluster.completed(second).checkpoint
    losses = assert_matches_an_ordinary_loop(checkpoint, seed=0, steps=20, masked=True)
    history = cluster.client.history(first) + cluster.client.history(second)
    assert [row["step"] for row in history] == list(range(1, 21))
    assert [row["metrics"]["loss"] for row in history] == pytest.approx(losses, abs=1e-4)


async def test_bad_requests_are_refused_and_stop_no_service(cluster, plain):
    pids, job = cluster.pids, {"command": ["true"]}
    for subject, body, code, cause in [
        (SUBMIT, {"job": job | {"step": 3}}, "invalid", "did you mean 'steps'?"),
        (SUBMIT, {"job": job | {"steps": "3"}}, "invalid", "steps: '3' is text"),
        (SUBMIT, {"job": job | {"name": "a.>"}}, "invalid", "'a.>' is not allowed"),
        (SUBMIT, {"job": job | {"workdir": "relative"}}, "invalid", "absolute"),
        (SUBMIT, {"job": [job]}, "invalid", "Expected `object`"),
        (SUBMIT, b"\xff\xfe not json", "invalid", "cannot read"),
        (SUBMIT, b'{"job": {"params": ' + b"[" * 50_000, "invalid", "cannot read"),
        (SUBMIT, {"job": job | {"params": {"x": "x" * 900_000}}}, "too_large", "too large"),
        ("podyard.v1.cmd.admin.sumbit", {"job": job}, "invalid", "did you mean 'submit'?"),
        ("podyard.v1.cmd.ad.min.submit", {"job": job}, "invalid", "'ad.min' is not allowed"),
        ("podyard.v1.cmd.admin.logs", {"job_id": "*"}, "invalid", "job_id"),
        ("podyard.v1.cmd.admin.drain", {"host": ">"}, "invalid", "host"),
    ]:
        reply = await ask(plain, subject, body)
        assert (reply["type"], reply["code"]) == ("Refused", code), reply
        assert cause in reply["message"]
    cluster.completed(cluster.submit(job))
    assert cluster.pids == pids


def test_programs_that_are_missing_that_raise_and_that_open_the_backend_early(cluster):
    sources = {
        "missing": {},
        "raises": {"train.py": "def program():\n    raise KeyError('no such dataset')"},
        "eager": {"train.py": PROGRAM + "\nKEY = jax.random.key(0)\n"},
    }
    spec = {"program": "train:program", "steps": 5}
    workers = {"missing": 1, "raises": 1, "eager": 2}
    jobs = [
        cluster.submit(spec | {"resources": {"workers": workers[name]}}, files)
        for name, files in sources.items()
    ]
    missing, raises, eager = cluster.client.wait(jobs, timeout=200)

    assert missing.state == "failed"
    assert "'train'" in missing.reason
    assert raises.state == "failed"
    assert "KeyError: 'no such dataset'" in raises.reason
    assert 'train.py", line 2, in program' in raises.reason + cluster.output(raises.job_id)
    assert eager.state == "completed", eager.reason
    assert_matches_an_ordinary_loop(eager.checkpoint, seed=0, steps=5)


def test_an_existing_script_runs_unchanged(cluster):
    job = cluster.client.submit(EXAMPLES / "existing-script/job.toml")
    cluster.completed(job)
    lines = {(line.rank, line.text) for line in cluster.client.logs(job)}
    for rank in (0, 1):
        assert {(rank, f"process {rank} of 2"), (rank, "weights: [ 3. -2.]")} <= lines


def test_ranks_in_different_folders_lower_the_same_program(cluster):
    source = "import jax\nprint(repr(jax.jit(lambda x: 2 * x).lower(1.0).as_text(debug_info=True)))"
    spec = {"command": ["python", "main.py"], "resources": {"workers": 2}}
    cluster.completed(job := cluster.submit(spec, {"main.py": source}))
    first, second = (line.text for line in cluster.client.logs(job) if "main.py" in line.text)
    assert first == second


def test_jobs_share_the_cluster_in_order_of_arrival(cluster):
    sleeper = {"command": ["sleep", "600"]}
    one, two, waiting = (
        cluster.submit(sleeper | {"resources": {"workers": workers}}) for workers in (1, 2, 2)
    )
    for job in (one, two):
        cluster.until(job, lambda status: status.state == "running")
    assert cluster.until(waiting, lambda status: status.reason).state == "pending"
    cluster.client.cancel(two)
    cluster.until(waiting, lambda status: status.state == "running")


def test_workers_die_with_their_executor_and_a_cancel_leaves_nothing(cluster):
    def holdings(host):
        executor, *below = cluster.family(host)
        with open(f"/proc/{executor.pid}/maps") as maps:
            memory = [line for line in maps if "/memfd:" in line or "/dev/shm/" in line]
        files = [os.readlink(path) for path in Path(f"/proc/{executor.pid}/fd").iterdir()]
        memory += [name for name in files if name.startswith(("/memfd:", "/dev/shm/"))]
        ports = {c.laddr.port for c in executor.net_connections() if c.status == psutil.CONN_LISTEN}
        return below, memory, ports, list((cluster.folder.hosts / host).glob("jobs/*"))

    def is_idle(host):
        try:
            below, memory, ports, folders = holdings(host)
        except FileNotFoundError:  # It closed a file while we looked.
            return False
        return not (below or memory or folders) and ports == idle_ports.setdefault(host, ports)

    hosts, idle_ports = [host.host for host in cluster.client.hosts()], {}
    wait_until(lambda: all(map(is_idle, hosts)), what="earlier jobs to be cleared away")
    spec = {"program": "regression:program", "steps": 10**8, "resources": {"workers": 2}}
    job = cluster.submit(spec, {"regression.py": PROGRAM})
    victim, other = (w.host for w in cluster.until(job, lambda status: status.step > 5).workers)
    assert not is_idle(other)

    family = cluster.family(victim)
    cluster.signal(victim, signal.SIGKILL)
    wait_until(lambda: not any(map(processes.is_alive, family)), what="the workers to die")

    cluster.client.cancel(job)
    assert cluster.client.wait(job, timeout=60).state == "cancelled"
    for host in set(hosts) - {victim}:
        wait_until(lambda host=host: is_idle(host), what=f"{host} to hold nothing of the job")


@pytest.mark.slow
def test_the_demo_ends_with_the_same_bits():
    done = subprocess.run([sys.executable, EXAMPLES / "demo.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"\b(\d+) of \1 arrays", done.stdout)


HOSTS_OWN_DATA = """
import os
import podyard

def program(by_host):
    labels = [hash(name) % 1000 for name in {f"class{i}" for i in range(8)}]
    data = [*labels, hash(os.environ["PODYARD_HOST"]) % 10**6 * by_host]
    return podyard.Map(fn=lambda _, batch: batch, data=data, batch_size=4)
"""


@pytest.mark.slow
def test_hosts_agree_on_a_set_and_a_job_fails_if_their_data_differs(cluster):
    spec, files = (
        {"program": "own:program", "resources": {"workers": 2}},
        {"own.py": HOSTS_OWN_DATA},
    )
    cluster.completed(cluster.submit(spec | {"params": {"by_host": False}}, files))
    status = cluster.client.wait(cluster.submit(spec | {"params": {"by_host": True}}, files), 120)
    assert (status.state, status.step) == ("failed", 0)
    assert "data differs between" in status.reason
