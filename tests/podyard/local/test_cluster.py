import json
import os
import signal
import socket
import stat
import subprocess
import urllib.request
from urllib.parse import urlsplit

import psutil
import pytest

from podyard import Client, InvalidInput, PodyardError
from podyard.job_file import load_job
from podyard.local import processes
from podyard.local.cluster import LocalCluster
from podyard.local.folder import ClusterShape, listens
from podyard.local.temporary import cluster_for
from support import PODYARD, Cluster, is_gone, podyard, wait_until

STUBBORN = ["sh", "-c", "trap '' TERM; setsid sleep 600 & echo started; wait"]


@pytest.fixture
def folder(tmp_path):
    yield tmp_path / "a cluster"
    LocalCluster(tmp_path / "a cluster").down(grace=0)


def everyone(folder):
    """Each process of the cluster in the folder, however deep."""
    running = processes.running(LocalCluster(folder).folder).values()
    return {one for process in running for one in (process, *process.children(recursive=True))}


def test_a_detached_cluster_from_up_to_down(folder):
    def up(*flags):
        done = podyard("up", "--dir", folder, "--detach", "--json", *flags)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    first = up("--hosts", 2, "--devices-per-host", 3)
    address, pids = urlsplit(first["url"]), first["processes"]
    assert list(first) == ["url", "user", "processes", "metrics"]
    assert list(pids) == ["nats", "scheduler", "layout", "membership", "host-0", "host-1"]
    for url in first["metrics"]:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert b"podyard_" in opener.open(url).read()

    for path in (folder, folder / "state/nats.conf", folder / "state/cluster.json"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    for process in everyone(folder):
        assert address.password not in " ".join(process.cmdline())
        assert {c.laddr.ip for c in process.net_connections()} <= {"127.0.0.1"}

    with Client(first["url"]) as client:
        assert [host.info.chips for host in client.hosts()] == [3, 3]
        for name in ("nats", "scheduler", "host-1"):
            os.kill(pids[name], signal.SIGKILL)
            wait_until(lambda name=name: not psutil.pid_exists(pids[name]))
        assert client.jobs() == []
    assert "host-1" not in processes.running(LocalCluster(folder).folder)

    second = up()
    assert second["url"] == first["url"]
    changed = {name for name, pid in second["processes"].items() if pid != pids[name]}
    assert changed == {"nats", "scheduler", "host-1"}
    with pytest.raises(InvalidInput, match="running with 2 hosts with 3 CPU devices"):
        LocalCluster(folder).up(hosts=1)

    family = everyone(folder)
    assert podyard("down", "--dir", folder).returncode == 0
    assert not any(map(processes.is_alive, family))
    assert not listens(address.port)
    assert json.loads(podyard("down", "--dir", folder, "--json").stdout) == {"stopped": []}

    with socket.create_server(("127.0.0.1", address.port)), pytest.raises(InvalidInput) as refusal:
        LocalCluster(folder).up()
    assert f"another program has this cluster's port, {address.port}" in str(refusal.value)


def test_down_leaves_nothing_whatever_state_it_finds_and_up_carries_on(folder):
    with Cluster(folder, hosts=2) as cluster:
        job = cluster.submit({"command": STUBBORN, "resources": {"workers": 2}})
        wait_until(lambda: cluster.output(job).count("started") == 2)
        family = everyone(folder)
        cluster.kill("supervisor")
        processes.send([*cluster.family("host-0"), *cluster.family("layout")], signal.SIGSTOP)
        cluster.down(grace=0.5)
        assert not any(map(processes.is_alive, family))

        cluster.up()
        wait_until(lambda: cluster.output(job).count("started") == 4)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_foreground_cluster_ends_with_its_command(folder, number):
    words = ["up", "--dir", folder, "--hosts", "1", "--json"]
    with subprocess.Popen([*PODYARD, *words], stdout=subprocess.PIPE) as up:
        assert "host-0" in json.loads(up.stdout.readline())["processes"]
        family = everyone(folder)
        up.send_signal(number)
    wait_until(lambda: not any(map(processes.is_alive, family)))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_temporary_cluster_ends_with_its_run(tmp_path, number):
    (scratch := tmp_path / "scratch").mkdir()
    (tmp_path / "job").mkdir()
    with subprocess.Popen(
        [*PODYARD, "run", "--", "sh", "-c", "echo $$; exec sleep 600"],
        cwd=tmp_path / "job",
        env=os.environ | {"TMPDIR": str(scratch)},
        stdout=subprocess.PIPE,
    ) as run:
        worker = int(run.stdout.readline().split()[-1])
        family = psutil.Process(run.pid).children(recursive=True)
        assert worker in [process.pid for process in family]
        run.send_signal(number)
        assert run.wait(60) == (130 if number == signal.SIGINT else -number)
    wait_until(lambda: all(is_gone(process.pid) for process in family))
    assert not list(scratch.iterdir())


def test_a_program_that_cannot_start_is_reported_with_its_log(folder, tmp_path):
    server = tmp_path / "server"
    server.write_text("#!/bin/sh\necho 'nats-server: v2.10.0'; echo out of luck; exit 1\n")
    server.chmod(0o755)
    (config := tmp_path / "cluster.yaml").write_text(f"nats_server: {server}")
    with pytest.raises(PodyardError, match=r"(?s)nats exited.*out of luck"):
        LocalCluster(folder).up(hosts=0, config=config)
    assert not everyone(folder)


@pytest.mark.parametrize(
    ("fields", "shape"),
    [
        ({"resources": {"accelerator": "h100"}}, ClusterShape(hosts=1, devices_per_host=None)),
        ({"resources": {"workers": 3, "devices_per_worker": 2}}, ClusterShape(3, 2)),
        ({"elastic": {"max_workers": 3}}, ClusterShape(3, 1)),
        ({"resources": {"topology": "4x4", "cpu_cores": 99}}, ClusterShape(pod="v5e-4x4")),
        ({"resources": {"topology": "2x4", "workers": 4}}, ClusterShape(pod="v5e-4x4")),
        ({"resources": {"topology": "2x2x2"}}, ClusterShape(pod="v4-2x2x2")),
    ],
)
def test_a_temporary_cluster_fits_its_job(fields, shape):
    found, spec = cluster_for(load_job({"command": ["true"]} | fields))
    assert found == shape
    assert spec.resources.cpu_cores == 0
