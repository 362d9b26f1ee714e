"""The provisioner's core with the scheduler's, on a simulated cloud."""

import pytest
from msgspec.structs import replace

from podyard_proto import provisioner as events
from podyard_proto.job_verbs import Cancel
from podyard_proto.parsing import InvalidInput, parse
from podyard_proto.provisioning import Pods
from podyard_provisioner.metrics import unaccounted
from podyard_provisioner.orders import Create, Delete, Revoke, Survey
from podyard_shared.settings.cluster import ClusterSettings
from support.provisioning import Machine, ProvisionedYard, source


def test_the_cheapest_source_that_fits_is_asked_and_a_dearer_one_when_it_is_full():
    yard = ProvisionedYard(
        dear=source(price_per_hour=9),
        cheap=source(price_per_hour=2, max_pods=1),
        unfit=source(price_per_hour=1, hosts=1, max_pods=1),
    )
    jobs = yard.submit(2), yard.submit(2)
    yard.run(20)
    assert yard.states(*jobs) == ["running"] * 2
    assert [(pod.source, pod.reason.split(";")[0]) for pod in yard.pods()] == [
        ("cheap", f"for job {jobs[0]}"),
        ("dear", f"for job {jobs[1]}"),
    ]


def test_jobs_share_a_requested_pod_and_max_pods_is_never_exceeded():
    yard = ProvisionedYard(spot=source(max_pods=2))
    jobs = [yard.submit(1) for _ in range(2)]
    yard.run(5)
    assert len(yard.pods()) == 1
    jobs += [yard.submit(1) for _ in range(3)]
    yard.run(30)
    assert yard.states(*jobs) == ["running"] * 4 + ["pending"]
    assert len(yard.cloud.asked(Create)) == 2
    assert "spot has 2 of its max_pods of 2" in yard.status(jobs[-1]).reason


def test_a_pod_whose_hosts_join_unseen_is_not_deleted_under_their_job(monkeypatch):
    yard = ProvisionedYard(spot=source(idle_for="2s"))
    yard.cloud.boot_s = 6
    first = yard.submit(2)
    yard.run(3)
    yard.ask(Cancel(first))
    yard.run(1)
    with monkeypatch.context() as patch:
        patch.setattr(yard.core.provisioning, "report", lambda *_: None)
        second = yard.submit(2)
        yard.run(6)
        assert [pod.state for pod in yard.provisioner.state.pods.values()] == ["leaving"]
        assert yard.states(second) == ["running"] and not yard.cloud.asked(Delete)
    pod = yard.pod_of(second)
    yard.run(30)
    assert yard.cloud.asked(Delete) == [pod] and yard.pod_of(second) != pod


def test_no_pod_is_made_for_a_job_that_none_would_help():
    yard = ProvisionedYard()
    yard.configure(provision={"spot": source()}, queues={"q": {"quota": 1, "borrow_limit": 0}})
    unfit = yard.submit(3), yard.submit(resources={"accelerator": "v5e", "topology": "4x4"})
    over_quota = [yard.submit(1, queue="q") for _ in range(5)][-1]
    yard.run(30)
    for job in unfit:
        assert yard.status(job).reason.endswith("; no source makes a pod that it fits on")
    assert "source" not in yard.status(over_quota).reason
    assert len(yard.cloud.asked(Create)) == 1


def test_a_job_is_told_that_a_sources_hosts_are_smaller_than_its_settings_say(monkeypatch):
    promised = Machine.hosts.fget
    smaller = property(lambda machine: [replace(host, chips=1) for host in promised(machine)])
    monkeypatch.setattr(Machine, "hosts", smaller)
    yard = ProvisionedYard(spot=source(devices_per_host=3))
    job = yard.submit(resources={"devices_per_worker": 3})
    yard.run(30)
    assert "spot: a host of its last pod had 1 of the 3 chips" in yard.status(job).reason


def test_a_job_is_told_why_pods_die_early():
    yard = ProvisionedYard(spot=source())
    job = yard.submit(2)
    for _ in range(30):
        yard.run(2)
        for machine in yard.cloud.running:
            if any(pod.state == "joining" for pod in yard.pods()):
                yard.cloud.stop(machine.name)
    assert "died early, so it is asked every 5m (the last: it was " in yard.status(job).reason


def test_a_waiting_job_is_told_of_its_pod_and_when_to_expect_it():
    yard = ProvisionedYard(spot=source(zones=["a"]))
    yard.cloud.boot_s = 100
    yard.submit(2)
    yard.run(110)
    job = yard.submit(2)
    yard.run(20)
    status, pod = yard.status(job), yard.pods("joining")[0].name
    assert f"waits for the new pod {pod} (cpu from spot in a: 0 of its 2 hosts" in status.reason
    assert status.start_eta_s == pytest.approx(80, abs=5), "as long as the last one took"


def test_a_waiting_job_is_told_of_quota_and_stock_outs_and_gets_its_pod_when_they_pass():
    zones = ["us-east5-a", "us-east5-b", "us-west4-a"]
    yard = ProvisionedYard(spot=source(zones=zones, retry_after=60))
    yard.cloud.refusals = {zones[0]: ("regional_quota", "limit 0"), zones[2]: ("stock_out", "none")}
    job = yard.submit(2)
    yard.run(30)
    assert yard.status(job).reason == (
        "no pod can be made for it now: spot in us-east5-a: over quota (limit 0); "
        "spot in us-east5-b: over quota (limit 0); spot in us-west4-a: stock-out (none)"
    )
    assert len(yard.cloud.asked(Create)) == 2 and not yard.pods()
    yard.cloud.refusals = {}
    yard.run(60)
    assert yard.states(job) == ["running"]


def test_a_request_that_gets_no_capacity_in_time_is_withdrawn_and_made_in_the_next_zone():
    yard = ProvisionedYard(spot=source(zones=["a", "b"], start_timeout=40, max_pods=1))
    yard.cloud.capacity = 0
    job = yard.submit(2)
    yard.run(20)
    assert "waiting for capacity" in yard.status(job).reason
    yard.run(40)
    assert [machine.site.zone for machine in yard.cloud.machines.values()] == ["b"]


def test_a_slice_is_not_ready_until_its_hosts_know_their_places():
    yard = ProvisionedYard(spot=source(accelerator="v5e-16", hosts=None, min_pods=1))
    yard.run(5)
    (machine,) = yard.cloud.machines.values()
    yard.add(*(replace(host, coordinates=None) for host in machine.hosts))
    yard.run(2)
    assert "4 of its 4 hosts do not know their places" in yard.pods("joining")[0].reason
    yard.run(10)
    assert len(yard.pods("ready")) == 1


def test_a_pod_is_deleted_only_after_its_job_has_let_go():
    yard = ProvisionedYard(spot=source(broken_after=5))
    job = yard.submit(1, resumable=True)
    yard.run(20)
    yard.slow, first = True, yard.pod_of(job)
    (other,) = {f"{first}-0", f"{first}-1"} - set(yard.hosts(job))
    yard.set_host(other, "quarantined")
    yard.run(60)
    assert "its jobs are leaving" in yard.pods("leaving")[0].reason
    assert not yard.cloud.asked(Delete)
    yard.slow = False
    yard.catch_up()
    yard.run(20)
    assert list(yard.cloud.machines) == [yard.pod_of(job)] != [first]


def test_only_pods_with_this_clusters_label_are_taken_up_and_deleted():
    yard = ProvisionedYard(spot=source(min_pods=1, idle_for=20))
    yard.run(20)
    (ours,) = yard.cloud.machines.values()
    yard.cloud.machines["theirs"] = Machine("theirs", ours.site, "another-cluster")
    yard.configure(provision={"spot": source(idle_for=20)})
    yard.restart_provisioner(log=yard.provisioner_log[:1])  # As after a restore.
    yard.run(10)
    assert "was not in the log" in yard.pods("ready")[0].reason
    yard.run(60)
    assert yard.cloud.asked(Delete) == [ours.name] and list(yard.cloud.machines) == ["theirs"]
    assert unaccounted(yard.provisioner.context) == {"theirs"}


def test_a_list_that_fails_proves_nothing_and_a_source_that_is_removed_gives_its_pods_back():
    yard = ProvisionedYard(spot=source(min_pods=1))
    yard.run(20)
    yard.cloud.timing_out = (Survey,)
    yard.run(100)
    assert len(yard.pods("ready")) == 1 and "cannot be listed" in yard.ask(Pods()).sources[0].reason
    yard.cloud.timing_out = ()
    yard.configure()
    yard.run(20)
    assert not yard.cloud.machines and not yard.pods()


def test_a_pod_that_vanished_is_remembered_until_its_keys_are_withdrawn():
    yard = ProvisionedYard(spot=source(min_pods=1, max_pods=1))
    yard.run(20)
    (first,), yard.cloud.timing_out = yard.cloud.machines, (Revoke,)
    yard.cloud.stop(first)
    del yard.cloud.machines[first]
    yard.run(40)
    assert [pod.state for pod in yard.pods()] == ["leaving", "ready"]
    yard.cloud.timing_out = ()
    yard.run(20)
    assert len(yard.pods()) == 1 and yard.cloud.asked(Revoke) == [first]


@pytest.mark.parametrize("every", [4, 5, 6, 7])
def test_restarts_neither_leak_nor_double_a_pod(every):
    yard = ProvisionedYard(spot=source(idle_for=5))
    job = yard.submit(2, resumable=True)
    for second in range(150):
        if second % every == 0:
            yard.restart_provisioner()
        if second == 40:
            yard.cloud.stop(yard.pod_of(job))
        if second == 90:
            assert yard.states(job) == ["running"]
            yard.finish(job)
        yard.run(1)
    returned = [e.pod for e in yard.provisioner_log if isinstance(e, events.PodReturned)]
    assert returned == yard.cloud.asked(Create) and len(returned) == 2
    assert not yard.cloud.machines


def test_starting_and_idle_time_add_up_to_what_the_cloud_charges_beyond_the_job():
    yard = ProvisionedYard(spot=source(price_per_hour=3600, idle_for=100))
    yard.cloud.boot_s = 200
    job = yard.submit(1)
    yard.run(500)
    held_s = yard.now - yard.status(job).started_at
    yard.finish(job)
    yard.run(120)
    rows = {row.queue: row for row in yard.core.provisioning.overhead_rows(0, None)}
    assert rows["spot-starting"].cost == pytest.approx(200, abs=6)
    assert rows["spot-idle"].cost == pytest.approx(100 + held_s / 2, abs=6)
    total = held_s / 2 + sum(row.cost for row in rows.values())
    assert total == pytest.approx(yard.cloud.paid_s, abs=6)


def test_users_are_told_when_the_provisioner_is_not_running():
    yard = ProvisionedYard(spot=source())
    job = yard.submit(2)
    assert yard.status(job).reason.endswith("the provisioner is not running")
    assert yard.ask(Pods()).code == "unavailable"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"provider": None}, "needs a provider"),
        ({"accelerator": "v5e"}, "size"),
        ({"accelerator": "h1000"}, "unknown accelerator"),
        ({"min_pods": 5}, "above max_pods"),
        ({"idle_fro": 5}, "idle_for"),
        ({"provider": "command"}, "create, delete and list"),
        ({"provider": "tpu", "accelerator": "v5e-16", "hosts": None}, "needs zones"),
        ({"release": "gs://a/b.tar"}, "release_sha256"),
        ({"release": "gs://runs/a.tar", "release_sha256": "0" * 64}, "jobs can write"),
    ],
)
def test_a_bad_source_is_refused_with_its_cause(fields, words):
    with pytest.raises(InvalidInput, match=words):
        parse(
            ClusterSettings,
            {"checkpoint_dir": "gs://runs/all", "provision": {"spot": source(**fields)}},
        )
