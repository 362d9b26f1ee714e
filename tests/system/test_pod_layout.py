"""An emulated v5e-16, with real processes: hosts 0 and 2 are one column, and 0 and 1 one zone."""

import asyncio
import json
import urllib.request
from xml.etree import ElementTree

import jax
import nats
import numpy as np
import pytest

import podyard
from support import Cluster, wait_until

PROGRAM = """
import os, time
import jax, jax.numpy as jnp, numpy as np, optax, podyard

def program(gate):
    def transform(sample, rng):
        if "PODYARD_RANK" in os.environ and not os.path.exists(gate):
            time.sleep(0.05)
        return sample

    def loss(params, batch, key):
        kept = jax.random.bernoulli(key, 0.9, batch.shape)
        return jnp.mean((jnp.tanh(batch * kept @ params) - batch[:, 0]) ** 2)

    return podyard.Train(
        init=lambda key: jax.random.normal(key, (4,)),
        loss=loss,
        optimizer=optax.adam(1e-2),
        data=np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32),
        transform=transform,
        batch_size=8,
        partitions=4,
    )
"""
SLEEPER = {"command": ["sleep", "600"], "grace": 0}


@pytest.fixture(scope="module")
def running_pod(tmp_path_factory):
    config = "[layout]\nmove_cost = 0\n"
    with Cluster(tmp_path_factory.mktemp("pod") / "cluster", pod="v5e-16", config=config) as pod:
        yield pod


@pytest.fixture
def pod(running_pod):
    yield running_pod
    running_pod.cancel_all()
    wait_until(lambda: running_pod.json("map")["devices"]["free"] == 16, what="a free pod")


def train(pod, gate):
    """It is slow, and would last minutes, until the file `gate` exists."""
    spec = {"program": "train:program", "steps": 400, "params": {"gate": str(gate)}}
    return pod.submit(spec, {"train.py": PROGRAM})


def hosts(status):
    return [worker.host for worker in status.workers]


def start(pod, spec):
    job = pod.submit(spec)
    return job, hosts(pod.until(job, lambda status: status.state == "running" and status.workers))


def arrays(pod, job):
    return jax.tree.leaves(podyard.load(pod.completed(job).checkpoint))


def report_heat(pod, zone, celsius):
    async def publish():
        client = await nats.connect(pod.url)
        reading = {"type": "ZoneReading", "celsius": celsius}
        await client.publish(f"podyard.v1.thermal.{zone}", json.dumps(reading).encode())
        await client.drain()

    asyncio.run(publish())


def test_a_checkerboard_of_jobs_that_cannot_move_is_called_fragmentation(pod, tmp_path):
    on = {host: job for job, (host,) in (start(pod, SLEEPER) for _ in range(4))}
    for host in ("host-1", "host-2"):
        pod.client.cancel(on[host])
    half = pod.submit(SLEEPER | {"resources": {"topology": "2x4"}})
    waiting = pod.until(half, lambda status: "only if it can resume" in status.reason)
    assert waiting.state == "pending" and "fragmentation" in waiting.reason

    drawn = pod.cli("map").stdout
    assert "16 devices: 8 active, 8 free; largest free slice 2x2; fragmentation 50%" in drawn
    first, second = "AB" if on["host-0"] < on["host-3"] else "BA"
    assert f"{first} {first}  . .\n. .  {second} {second}\n" in drawn
    assert pod.cli("map", "--svg", tmp_path / "map.svg").returncode == 0
    titles = ElementTree.parse(tmp_path / "map.svg").findall(".//{*}title")
    assert on["host-3"] in titles[3].text
    assert pod.cli("map", "--pod", "pod0").returncode == 2
    with urllib.request.urlopen(pod.metrics["layout"]) as page:
        assert b'podyard_pod_fragmentation_ratio{kind="v5e",pod="pod-0"} 0.5' in page.read()


@pytest.mark.slow
def test_a_job_moves_to_open_a_box_and_again_from_the_heat_with_the_same_bits(pod, tmp_path):
    gate = tmp_path / "gate"
    job = train(pod, gate)
    others = [start(pod, SLEEPER) for _ in range(3)]
    before = pod.until(job, lambda status: status.step > 0)
    assert hosts(before) == ["host-0"]
    for other, on in others:
        if on != ["host-3"]:
            pod.client.cancel(other)

    half, box = start(pod, SLEEPER | {"resources": {"topology": "2x4"}})
    assert box == ["host-0", "host-2"]
    moved = pod.until(job, lambda status: hosts(status) == ["host-1"])
    pod.until(job, lambda status: status.step > moved.step + 1)

    pod.client.cancel(half)
    pod.client.wait(half, timeout=60)
    report_heat(pod, "zone-0", 95)
    cooled = pod.until(job, lambda status: hosts(status) == ["host-2"])
    assert "zone zone-0 is critical: 95 °C" in pod.cli("map", "--by", "temperature").stdout
    pod.until(job, lambda status: status.step > cooled.step + 1)
    report_heat(pod, "zone-0", 40)

    gate.touch()
    undisturbed = train(pod, gate)
    for got, expected in zip(arrays(pod, job), arrays(pod, undisturbed), strict=True):
        np.testing.assert_array_equal(got, expected)
    assert [pod.client.status(one).generation for one in (job, undisturbed)] == [3, 1]
