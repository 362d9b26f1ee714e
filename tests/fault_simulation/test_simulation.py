"""The seeded simulation: the cores pass it, a seed replays, and planted bugs do not pass."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fault_simulation import services
from fault_simulation.cluster import Cluster
from fault_simulation.judge import Violation
from fault_simulation.provisioning import ProvisionedCluster
from podyard_membership.context import TurnContext
from podyard_membership.jobs import running_generation
from podyard_proto import membership
from podyard_provisioner import reconciling
from podyard_provisioner.context import PodView
from podyard_provisioner.context import TurnContext as ProvisionerContext
from podyard_scheduler.state.request_ids import RequestIds


@pytest.mark.parametrize("first", range(0, 250, 50))
def test_the_invariants_hold(first):
    for seed in range(first, first + 50):
        try:
            Cluster(seed).run()
        except Exception as error:
            error.add_note(f"replay it with: make simulate-faults SEED={seed}")
            raise


@pytest.mark.parametrize("seed", range(3))
def test_fifty_racing_submissions_never_share_a_device(seed):
    """Events come twice in every seed; here the scheduler also keeps restarting."""
    cluster = Cluster(seed, jobs=50, at_once=True)
    for at in (2.005, 3, 4.5, 7):
        for replica in cluster.replicas["scheduler"]:
            cluster.world.after(at, cluster.crash, replica)
    assert len(cluster.run().judge.outcomes) == 50


def test_a_seed_replays_alike_in_any_process():
    def replay(hash_seed):
        environment = {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": str(Path(__file__).parents[1])}
        command = [sys.executable, "-m", "fault_simulation", "--seed", "11"]
        return subprocess.check_output(command, env=os.environ | environment, text=True)

    first = replay("1")
    assert "GenerationStarted" in first and "fault" in first
    assert first == replay("2")


def no_fence(patch):
    patch.setattr(services.Log, "admits", lambda *_: True)


def answer_before_storing(patch):
    store = services.Replica._store

    def hasty(self, core, turn):
        self.cluster.route(self, turn)
        store(self, core, turn)

    patch.setattr(services.Replica, "_store", hasty)


def forget_request_ids(patch):
    patch.setattr(RequestIds, "find", lambda *_: None)


def count_silence_while_deaf(patch):
    patch.setattr(TurnContext, "elapsed", lambda self, since: self.now - (since or self.now))


def free_devices_unconfirmed(patch):
    def release(context, job):
        for host, allocation in list(job.releasing.items()):
            context.emit(membership.Freed(job.job_id, host, allocation))

    patch.setattr("podyard_membership.jobs.between_generations._release", release)


def disbelieve_a_restarted_executor(patch):
    patch.setattr(running_generation, "_is_gone", lambda at, job, host: host in job.gone)


def believe_any_size(patch):
    patch.setattr("podyard_membership.liveness.trim_report", lambda report: report)


@pytest.mark.parametrize(
    ("plant", "invariant"),
    [
        (no_fence, ""),
        (answer_before_storing, "no job lost"),
        (forget_request_ids, "one job a request"),
        (count_silence_while_deaf, "no false failure"),
        (free_devices_unconfirmed, "no device held twice"),
        (disbelieve_a_restarted_executor, "no job runs again after its end"),
        (believe_any_size, "every message fits"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, invariant):
    plant(monkeypatch)
    for seed in range(300):
        try:
            Cluster(seed).run()
        except Violation as violation:
            if str(violation).startswith(invariant):
                return
        except (KeyError, RuntimeError):
            continue  # The bug broke a core before it broke an invariant.
    pytest.fail("no seed caught it")


def test_no_pod_leaks_doubles_or_is_deleted_under_a_job():
    for seed in range(20):
        try:
            ProvisionedCluster(seed).run()
        except Exception as error:
            error.add_note(f"replay it with: make simulate-faults SEED={seed} ARGS=--provisioner")
            raise


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "bug", "invariant"),
    [
        (PodView, "is_drained", True, "no pod is deleted under a job"),
        (ProvisionerContext, "count", lambda *_: 0, "never above max_pods"),
        (reconciling, "finish_leaving", lambda *_: None, "everything finishes"),
    ],
)
def test_a_bug_planted_in_the_provisioner_is_caught(monkeypatch, owner, name, bug, invariant):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(Violation, match=invariant):
        for seed in range(300):
            ProvisionedCluster(seed).run()


def test_seven_hosts_stay_with_their_job_when_the_eighth_is_lost():
    """A job of lower priority waits all along, and could use any one of them."""
    cluster = Cluster(0, jobs=0, flat_hosts=8, calm=True)
    world = cluster.world
    large = {"program": "a:b", "steps": 60, "checkpoint": {"every_steps": 100}, "priority": "high"}
    world.after(2, cluster.submit, large | {"resources": {"workers": 8}})
    world.after(4, cluster.submit, {"command": ["finished", "1"], "priority": "low"})
    cluster.hosts["host-3"].suspect_until = 21
    world.after(6, cluster.crash, cluster.hosts["host-3"], 15)
    world.run(20)
    scheduler = cluster.logs["scheduler"].writer.core
    waiting, small = scheduler.state.jobs.values()
    assert (waiting.state, small.state, small.allocation) == ("pending", "pending", 0)
    assert {share.host for share in waiting.shares} == cluster.hosts.keys() - {"host-3"}

    cluster.run()
    stored = [event for record in cluster.logs["membership"].records for event in record.events]
    _, second, _ = (event for event in stored if isinstance(event, membership.GenerationStarted))
    assert second.job_id == waiting.job_id
    assert second.generation.source.step > 0, "it goes on from the snapshots that the seven kept"
