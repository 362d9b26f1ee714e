"""Each policy on a real cluster of two hosts, switched by editing its config file."""

import time
import urllib.request

import numpy as np
import pytest

import podyard
from podyard import Client
from podyard_proto.job_verbs import DryRun, Estimate, QueueList, Queues
from support import Cluster, wait_until
from support.paths import PROGRAMS

FOREVER = {"command": ["sleep", "600"], "grace": 1}
BRIEF = {"command": ["true"]}
BOTH = {"resources": {"workers": 2}}


@pytest.fixture(scope="module")
def two_hosts(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("policies"), hosts=2) as cluster:
        yield cluster


@pytest.fixture
def yard(two_hosts):
    yield two_hosts
    two_hosts.cancel_all()


def queues(cluster):
    return {q.name: q for q in cluster.client.request("queue", Queues(), QueueList).queues}


def configure(cluster, text):
    """A queue of a new name shows when the file has been read."""
    marker = f"q{time.monotonic_ns()}"
    cluster.config.write_text(f"{text}\n[queues.{marker}]\n")
    wait_until(lambda: marker in queues(cluster))


def running(cluster, spec):
    job = cluster.submit(spec)
    cluster.until(job, lambda status: status.generation)
    return job


def start_order(cluster, blocker, jobs):
    cluster.client.cancel(blocker)
    starts = [cluster.completed(job).started_at for job in jobs]
    return sorted(range(len(jobs)), key=starts.__getitem__)


def test_backfill_estimates_the_queue_and_the_time_limit(yard):
    """It comes first, so that no history yet casts doubt on the estimates."""
    running(yard, FOREVER | {"estimate": "10m"})
    head = yard.submit(FOREVER | BOTH | {"estimate": "5m"})
    status = yard.until(head, lambda status: status.start_eta_high_s < 700)
    assert 570 < status.start_eta_s <= 600
    assert "needs 2 cpu devices; 1 free, 1 short" in status.reason

    after = yard.client.request("estimate", DryRun(FOREVER | BOTH), Estimate)
    assert 870 < after.start_eta_s <= 900
    assert f"room is kept for {head}" in after.reason
    (queue,) = (queue for queue in yard.json("queue") if queue["name"] == "default")
    assert (queue["queue_depth"], queue["available_devices"], queue["utilization"]) == (1, 1, 0.5)
    with urllib.request.urlopen(yard.metrics["scheduler"]) as page:
        assert 'podyard_queue_depth{queue="default"} 1.0' in page.read().decode()

    limited = yard.client.wait(yard.submit(FOREVER | {"time_limit": 0.5}), timeout=60)
    assert (limited.state, limited.reason) == ("failed", "it reached its time limit of 0.5s")
    assert yard.client.status(head).state == "pending"


def test_each_queue_has_its_own_strategy(yard):
    configure(yard, '[queues.p]\nstrategy = "priority"\n[queues.s]\nstrategy = "sjf"')
    blocker = running(yard, FOREVER | BOTH)
    fields = [
        {"priority": "low"},
        {"priority": "critical"},
        {"queue": "p", "priority": "low"},
        {"queue": "p", "priority": "high"},
        {"queue": "s", "estimate": "1h"},
        {"queue": "s", "estimate": "1m"},
    ]
    jobs = [yard.submit(BRIEF | BOTH | each) for each in fields]
    assert start_order(yard, blocker, jobs) == [0, 1, 3, 2, 5, 4]


def test_users_take_turns(yard):
    configure(yard, 'strategy = "round_robin"')
    blocker = running(yard, FOREVER | BOTH)
    jobs = []
    for user in ("ann", "bob"):
        with Client(yard.url, user=user) as client:
            spec = BRIEF | BOTH | {"workdir": yard.folder.path}
            jobs += [client.submit(spec, ship=False) for _ in range(2)]
    assert start_order(yard, blocker, jobs) == [0, 2, 1, 3]


@pytest.mark.parametrize(
    "config",
    [
        'reservation_policy = "priority"\n[queues.a]\n[queues.b]\npriority = "high"',
        'reservation_policy = "fair"\nmin_run_time = 0\n[queues.a]\n[queues.b]',
        "[queues.a]\nquota = 1\n[queues.b]\nquota = 1",
    ],
    ids=["priority", "fair", "reclaim"],
)
def test_one_queue_takes_a_host_from_another(yard, config):
    configure(yard, config)
    older, younger = (running(yard, FOREVER | {"queue": "a", "resumable": True}) for _ in range(2))
    taker = running(yard, FOREVER | {"queue": "b"})
    status = yard.client.status(younger)
    assert (yard.client.status(older).state, status.state) == ("running", "pending")
    assert f"preempted for {taker}" in status.reason


@pytest.mark.slow
def test_least_served_preempts_training_which_loses_nothing(yard):
    configure(yard, 'strategy = "least_served"\nservice_quantum = 1\nmin_run_time = 0')
    toy = {"program": "toy:program", "steps": 40, "workdir": PROGRAMS}
    training = yard.submit(toy | BOTH)
    yard.until(training, lambda status: status.step >= 3)
    newcomer = running(yard, FOREVER | BOTH)
    status = yard.client.status(training)
    assert (status.state, 3 <= status.step < 40) == ("pending", True)
    assert f"preempted for {newcomer}" in status.reason
    yard.client.cancel(newcomer)
    preempted = yard.completed(training)
    undisturbed = yard.completed(yard.submit(toy | {"params": {"pace": 0}}))
    assert preempted.generation == 2
    np.testing.assert_equal(*(podyard.load(s.checkpoint) for s in (preempted, undisturbed)))
