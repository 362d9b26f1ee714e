"""Real processes: the control plane and the bus die or freeze under running jobs."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from podyard_proto import subjects
from podyard_shared import bus
from support import PODYARD, Cluster, eventually, free_port, wait_until
from support.paths import PROGRAMS
from support.shells import scrape

TOY = (PROGRAMS / "toy.py").read_text()
FAILURE_TIMEOUT_S = 5
#: It notes each of its runs, and ends when told to.
WAITER = "echo $PODYARD_GENERATION >> {0}/runs; until [ -e {0}/go ]; do sleep 0.05; done"


@pytest.fixture(scope="module")
def module_cluster(tmp_path_factory):
    config = f"failure_timeout = {FAILURE_TIMEOUT_S}"
    with Cluster(tmp_path_factory.mktemp("cluster"), hosts=2, config=config) as cluster:
        yield cluster


def outcome_on_disk(cluster, host, job):
    try:
        return json.loads((cluster.folder.hosts / host / "outcomes" / f"{job}.json").read_text())
    except FileNotFoundError:  # The executor has not written it yet, or has just removed it.
        return {}


def test_jobs_step_and_end_through_a_long_outage_and_an_executors_restart(cluster, tmp_path):
    """Everything but the hosts is down for longer than the failure timeout."""
    train = cluster.submit(
        {
            "program": "toy:program",
            "steps": 40,
            "params": {"pace": 0.01},
            "resources": {"devices_per_worker": 1},
        },
        {"toy.py": TOY},
    )
    trainer = cluster.until(train, lambda status: status.workers).workers[0].host
    command = cluster.submit({"command": ["sh", "-c", WAITER.format(tmp_path)]})
    other = cluster.until(command, lambda status: status.workers).workers[0].host
    assert cluster.until(train, lambda status: status.step).step < 40

    pids = cluster.pids
    os.kill(pids["supervisor"], signal.SIGSTOP)
    try:
        for name in ("nats", *subjects.SERVICES):
            cluster.kill(name)
        back_at = time.monotonic() + FAILURE_TIMEOUT_S + 1
        (tmp_path / "go").touch()
        wait_until(lambda: outcome_on_disk(cluster, other, command).get("worker"))
        kept = lambda: outcome_on_disk(cluster, trainer, train)  # noqa: E731
        wait_until(lambda: kept().get("worker") and kept()["written"], what="the last checkpoint")
        cluster.kill_host(trainer)
        cluster.kill_host(other)
        time.sleep(max(0.0, back_at - time.monotonic()))
    finally:
        os.kill(pids["supervisor"], signal.SIGUSR1)
        os.kill(pids["supervisor"], signal.SIGCONT)
    cluster.up()

    done = cluster.completed(train)
    assert (done.generation, done.step) == (1, 40)
    assert Path(done.checkpoint).name.startswith("step-00000040-g1")
    assert cluster.completed(command).generation == 1
    assert (tmp_path / "runs").read_text() == "1\n"
    wait_until(lambda: not (kept() or outcome_on_disk(cluster, other, command)))


@pytest.mark.parametrize("how", ["frozen", "killed"])
def test_no_host_is_declared_dead_when_the_bus_returns(cluster, tmp_path, how):
    spec = {"command": ["sh", "-c", WAITER.format(tmp_path)], "resources": {"workers": 2}}
    job = cluster.submit(spec)
    cluster.until(job, lambda status: [w.state for w in status.workers] == ["active"] * 2)
    before = cluster.log("membership").count('"HostChanged"')
    # While its supervisor is frozen, a server that was killed stays dead.
    frozen = cluster.pids["nats" if how == "frozen" else "supervisor"]
    os.kill(frozen, signal.SIGSTOP)
    try:
        if how == "killed":
            cluster.kill("nats")
        time.sleep(FAILURE_TIMEOUT_S + 1)
    finally:
        os.kill(frozen, signal.SIGCONT)
    assert [host.state for host in cluster.client.hosts()] == ["ready"] * 2
    (tmp_path / "go").touch()
    assert cluster.completed(job).generation == 1
    assert cluster.log("membership").count('"HostChanged"') == before


async def test_a_frozen_leader_that_wakes_changes_nothing_and_answers_nothing(nats_server):
    ports, processes = [free_port(), free_port()], []

    def leads(port):
        try:
            return 'podyard_leader{service="scheduler"} 1' in scrape(port)
        except OSError:
            return False

    def is_healthy(port):
        try:
            return scrape(port, "/healthz")
        except OSError:
            return False

    client = await bus.connect(nats_server.url, name="ada")
    replies = []

    async def on_reply(message):
        replies.append(json.loads(message.data))

    async def ask(verb, body):
        await client.publish(subjects.command("ada", verb), json.dumps(body).encode(), inbox)

    await client.subscribe(inbox := client.new_inbox(), cb=on_reply)
    try:
        for port in ports:
            words = ("serve", "scheduler", "--url", nats_server.url, "--http", f"127.0.0.1:{port}")
            processes.append(subprocess.Popen([*PODYARD, *words]))
            await eventually(lambda port=port: is_healthy(port))
        old, new = (0, 1) if leads(ports[0]) else (1, 0)
        processes[old].send_signal(signal.SIGSTOP)
        await eventually(lambda: leads(ports[new]))
        # Both are subscribed, so these also wait in the frozen one's socket.
        await ask("submit", {"job": {"command": ["true"]}})
        (accepted,) = await eventually(lambda: replies)
        await ask("status", {"job_id": accepted["job_id"]})
        await eventually(lambda: len(replies) == 2)

        processes[old].send_signal(signal.SIGCONT)
        await eventually(lambda: is_healthy(ports[old]) and not leads(ports[old]))
        processes[new].kill()
        await eventually(lambda: leads(ports[old]))
        await ask("jobs", {})
        await eventually(lambda: len(replies) > 2)
        assert [reply["type"] for reply in replies] == ["Accepted", "JobStatus", "JobList"]
        assert [job["job_id"] for job in replies[2]["jobs"]] == [accepted["job_id"]]
    finally:
        for process in processes:
            process.kill()
            process.wait()
        await bus.close(client)
