"""A cluster with no hosts, whose pods are real executors from the `local` provider."""

import asyncio
import contextlib
import os
import signal
import threading

import msgspec
import psutil
import pytest

from podyard import Client
from podyard.local import processes
from podyard_proto import records, subjects
from podyard_proto.access import LIST_STREAM, LIST_SUBJECT, AccessList
from podyard_provisioner.providers.local import executors_in
from podyard_shared import bus
from podyard_shared.bus import streams
from support import Cluster, is_gone, wait_until
from support.secured import Secured
from support.toy import Toys

CONFIG = """
[provision.spot]
provider = "local"
accelerator = "cpu"
hosts = 2
spot = true
max_pods = 1
idle_for = "1s"
price_per_hour = 3600
"""


def provisioner_log(url):
    async def read():
        client = await bus.connect(url, name="test")
        batches = [b async for b in streams.scan(client, subjects.log_stream("provisioner"), 0)]
        await bus.close(client)
        return [stored.data for batch in batches for stored in batch]

    decode = records.EventDecoder("provisioner")
    turns = (records.decode_record(data, "") for data in asyncio.run(read()))
    return [event for turn in turns for event in decode(turn.events, "")]


def logged(cluster, kind):
    return [e.pod for e in provisioner_log(cluster.url) if type(e).__name__ == kind]


def lose_a_pod_and_finish_on_the_next(cluster, toys):
    """Returns the job's last status, once both pods have been given back."""
    job = toys.submit(40, {"pace": 0.03}, resources={"workers": 2}, checkpoint={"every_steps": 5})
    first = cluster.until(job, lambda status: status.checkpoint)
    (executors,) = executors_in(cluster.folder.pods).values()
    family = [p for e in executors.values() for p in (e, *e.children(recursive=True))]
    processes.send(family, signal.SIGKILL)

    status = cluster.completed(job)
    assert status.generation > first.generation
    wait_until(lambda: len(logged(cluster, "PodReturned")) == 2, 120, what="both pods to go")
    assert logged(cluster, "PodRequested") == logged(cluster, "PodReturned")
    assert not executors_in(cluster.folder.pods) and not list(cluster.folder.pods.iterdir())
    return status


@contextlib.contextmanager
def killing_the_provisioner(cluster):
    """SIGKILL it as soon as the server has stored any turn with events. Yields the kills."""
    kills, stop, listening = [], threading.Event(), threading.Event()

    async def on_record(message):
        if records.decode_record(message.data, "").events and (
            pid := cluster.pids.get("provisioner")
        ):
            os.kill(pid, signal.SIGKILL)
            kills.append(pid)

    async def listen():
        client = await bus.connect(cluster.url, name="test")
        await client.subscribe(subjects.stored("provisioner"), cb=on_record)
        await bus.flush(client)
        listening.set()
        while not stop.is_set():
            cluster.signal("supervisor", signal.SIGUSR1)  # Or it would restart ever more slowly.
            await asyncio.sleep(0.2)
        await bus.close(client)

    thread = threading.Thread(target=lambda: asyncio.run(listen()))
    thread.start()
    try:
        assert listening.wait(30)
        yield kills
    finally:
        stop.set()
        thread.join()


@pytest.mark.slow
def test_a_job_outlives_its_pod_while_the_provisioner_is_killed_at_every_stage(tmp_path):
    with Cluster(tmp_path / "cluster", hosts=0, config=CONFIG) as cluster:
        toys = Toys(cluster, tmp_path)
        with killing_the_provisioner(cluster) as kills:
            status = lose_a_pod_and_finish_on_the_next(cluster, toys)
        assert len(set(kills)) >= 8, "each pod is requested, accepted, drained and returned"
        toys.assert_undisturbed(status)


@pytest.mark.slow
def test_a_job_causes_a_pod_loses_it_and_ends_on_a_second_with_the_same_bits(tmp_path):
    with Cluster(tmp_path / "cluster", hosts=0, config=CONFIG) as cluster:
        toys = Toys(cluster, tmp_path)
        status = lose_a_pod_and_finish_on_the_next(cluster, toys)
        assert "from the checkpoint" in cluster.output(status.job_id)
        wait_until(lambda: not cluster.client.hosts(), what="their hosts to be forgotten")
        usage = {row["queue"]: row["cost"] for row in cluster.json("usage")}
        assert usage["default"] > 0 and usage["spot-starting"] > 0 and usage["spot-idle"] > 0
        toys.assert_undisturbed(status)


def test_an_emulated_tpu_is_made_for_a_job_and_ends_with_the_cluster(tmp_path):
    config = '[provision.tpus]\nprovider = "local"\naccelerator = "v5e-16"'
    with Cluster(tmp_path / "cluster", hosts=0, config=config) as cluster:
        assert wait_until(cluster.client.sources) and cluster.json("pods") == []
        resources = {"accelerator": "v5e", "topology": "4x4"}
        job = cluster.submit({"command": ["true"], "resources": resources})
        cluster.completed(job)
        wait_until(lambda: [p for p in cluster.client.pods() if p.state == "ready" and p.pids])
        (pod,) = cluster.json("pods")
        assert (pod["source"], len(pod["hosts"]), len(pod["pids"])) == ("tpus", 4, 4)
        assert job in pod["reason"] and pod["name"] in cluster.cli("pods").stdout
        assert all(map(psutil.pid_exists, pod["pids"]))
    assert all(map(is_gone, pod["pids"]))


@pytest.mark.slow
def test_on_a_secured_cluster_a_pod_joins_with_a_token_and_takes_its_keys_with_it(tmp_path):
    async def names_with_a_pod(url):
        client = await bus.connect(url, name="test")
        stored = await streams.last_stored(client, LIST_STREAM, LIST_SUBJECT)
        await bus.close(client)
        listed = msgspec.json.decode(stored.data, type=AccessList)
        return sorted(name for name, one in listed.principals.items() if one.pod)

    pods = tmp_path / "pods"
    with Secured(tmp_path, user=["ann"]) as cluster:
        cluster.config.write_text(cluster.config.read_text() + CONFIG)
        cluster.start_gatekeepers()
        cluster.start(*subjects.ALL_SERVICES, env={"PODYARD_LOCAL_PODS": str(pods)})
        try:
            with Client(cluster.url("ann")) as client:
                spec = {"command": ["sleep", "600"], "resources": {"workers": 2}}
                job = client.submit(spec | {"workdir": str(tmp_path)}, ship=False)
                wait_until(lambda: client.status(job).state == "running")
                (pod,) = wait_until(lambda: [one for one in client.pods() if one.state == "ready"])
                *hosts, token = asyncio.run(names_with_a_pod(cluster.url("admin")))
                assert tuple(hosts) == pod.hosts and token.startswith("token-")
                client.cancel(job)
                wait_until(lambda: not client.pods() and not client.hosts())
            assert not asyncio.run(names_with_a_pod(cluster.url("admin")))
        finally:
            cluster.stop("provisioner")
            for executors in executors_in(pods).values():
                processes.send(executors.values(), signal.SIGKILL)
