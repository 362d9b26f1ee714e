"""A real executor, on a sysfs tree and a metadata service that say it has TPU chips."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import urllib.request

import jax
import numpy as np
import pytest

import podyard
from podyard_proto.layout_verbs import GetMap, MapPage
from support import Cluster, free_port, wait_until, write_files
from support.hardware import add_tpus
from support.paths import PROGRAMS

pytestmark = pytest.mark.usefixtures("no_real_cloud")

EXECUTOR = """if True:
    import sys
    from podyard import cli
    from podyard_executor.hardware import base
    from podyard_executor.hardware.tpu import host, readings
    from podyard_executor.job import hosted

    hosted.UNKILLABLE_S = float(sys.argv[1])
    host.NOTICE_INTERVAL_S = base.READING_INTERVAL_S = 0.05
    readings.is_installed = lambda package: package == "libtpu"
    sys.exit(cli.main(sys.argv[2:]))
"""
SDK = """
    import json, pathlib, types

    def rows():
        return json.loads(pathlib.Path(__file__).with_name("rows.json").read_text())

    tpumonitoring = types.SimpleNamespace(
        list_supported_metrics=lambda: list(rows()),
        get_metric=lambda name: types.SimpleNamespace(data=lambda: rows()[name]),
    )
"""
TOY = (PROGRAMS / "toy.py").read_text()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), hosts=0) as cluster:
        yield cluster


class TpuHost:
    def __init__(self, cluster, name, folder, nodes):
        self.cluster, self.name, self.folder, self.nodes = cluster, name, folder, nodes
        self.port = free_port()
        write_files(folder, {"libtpu/__init__.py": "", "libtpu/sdk.py": SDK})
        self.tell()

    def tell(self, **rows):
        (draft := self.folder / "draft").write_text(json.dumps(rows))
        draft.replace(self.folder / "libtpu/rows.json")

    @contextlib.contextmanager
    def running(self, patience=600):
        flags = f"--name {self.name} --http 127.0.0.1:{self.port} --sysroot {self.folder}/root"
        stale = {"TPU_HOST_BOUNDS": "9,9,9", "MEGASCALE_NUM_SLICES": "9"}
        kept = {"VBAR_CONTROL_SERVICE_URL": "as-given", "PYTHONPATH": str(self.folder)}
        self.process = subprocess.Popen(
            [sys.executable, "-c", EXECUTOR, str(patience), "executor", *flags.split()],
            env=os.environ | stale | kept | {"PODYARD_URL": self.cluster.url},
        )
        try:
            wait_until(lambda: (mapped := self.mapped()) and mapped.usable)
            yield
        finally:
            self.cluster.cancel_all()
            self.process.send_signal(signal.SIGINT)
            self.process.wait(60)

    def mapped(self):
        hosts = self.cluster.client.request("map", GetMap(), MapPage).hosts
        return next((host for host in hosts if host.info.name == self.name), None)

    def metrics(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(f"http://127.0.0.1:{self.port}/metrics").read().decode()


@pytest.fixture
def host(cluster, metadata, root, tmp_path, request):
    name = request.node.name[5:40]
    metadata.describe("v5litepod-4", 1, 0, TOPOLOGY="2x2")
    metadata.values["attributes/instance-id"] = name
    yield TpuHost(cluster, name, tmp_path, add_tpus(root, "v5e"))
    wait_until(lambda: all(host.state == "lost" for host in cluster.client.hosts()))


def waits_for(path):
    return {"command": ["sh", "-c", f"echo up; until [ -e {path} ]; do sleep 0.02; done"]}


def test_a_held_chip_delays_the_next_job_then_quarantines_the_host(cluster, host, tmp_path):
    with host.running(patience=0.5):
        first = cluster.submit(waits_for(tmp_path / "never") | {"grace": 0})
        cluster.logged(first, "up")
        second = cluster.submit({"command": ["touch", str(tmp_path / "started")]})
        # No child of a job outlives it, so the holder is one that is none of its descendants.
        with host.nodes[2].open():
            cluster.client.cancel(first)
            wait_until(lambda: host.mapped().state == "quarantined")
            assert f"process {os.getpid()} still holds a chip" in host.mapped().reason
            assert not (tmp_path / "started").exists()
        cluster.completed(second)
        assert host.mapped().state == "ready"

        (tmp_path / "started").unlink()
        with host.nodes[0].open():  # Nor does a job start on a chip that was taken while idle.
            third = cluster.submit({"command": ["touch", str(tmp_path / "started")]})
            wait_until(lambda: host.mapped().state == "quarantined")
            assert not (tmp_path / "started").exists()
        cluster.completed(third)


def test_a_tpu_hosts_life_from_first_job_to_preemption(cluster, host, metadata, tmp_path):
    metadata.values["upcoming-maintenance"] = '{"windowStartTime": "2030-01-01T00:00:00Z"}'
    with host.running():
        job = cluster.submit({"command": ["env"], "resources": {"devices_per_worker": 2}})
        cluster.completed(job)
        seen = dict(line.partition("=")[::2] for line in cluster.output(job).splitlines())
        assert (seen["TPU_HOST_BOUNDS"], seen["TPU_CHIPS_PER_HOST_BOUNDS"]) == ("1,1,1", "1,2,1")
        assert seen["VBAR_CONTROL_SERVICE_URL"] == "as-given"
        assert "MEGASCALE_NUM_SLICES" not in seen

        host.tell(
            tpu_throttle_score=["0-0", "1-3", "2-0", "3-0"],
            ici_link_health=["tray1.chip3.ici1.int: 10"],
        )
        wait_until(lambda: host.mapped().heat == "warm")
        assert f'podyard_chip_link_health{{chip="3",host="{host.name}"}} 10.0' in host.metrics()
        assert "podyard_host_maintenance_timestamp_seconds{" in host.metrics()
        assert host.mapped().state == "ready"

        script = f"trap 'touch {tmp_path}/warned; exit' TERM; echo up; sleep 600 & wait"
        job = cluster.submit({"command": ["sh", "-c", script]})
        cluster.logged(job, "up")
        metadata.values["preempted"] = "TRUE"
        assert host.process.wait(60) == 0
        assert (tmp_path / "warned").exists()
        assert cluster.client.status(job).ended_at is None
        assert "the cloud is preempting it" in str(list(cluster.client.events()))


def test_the_doctor_passes_a_sound_host(cluster, tmp_path):
    done = cluster.cli("doctor", "--json", "--devices", 2, "--storage", tmp_path / "checkpoints")
    assert done.returncode == 0, done.stdout
    report = json.loads(done.stdout)
    found = {check["check"]: check for check in report["checks"]}
    assert list(found) == ["devices", "bus", "nats", "clock", "storage", "collective"]
    assert found.pop("nats")["status"] in ("ok", "warning")  # That depends on its version.
    assert {check["status"] for check in found.values()} == {"ok"}
    assert "over 4 devices of 2 processes, exactly" in found["collective"]["detail"]
    assert list((tmp_path / "checkpoints").iterdir()) == []


#: On a TPU, libtpu numbers the processes as it likes. This does so on the CPU.
RENUMBERED = """
import jax
from podyard_executor.worker.devices import gang
from toy import program

initialize = jax.distributed.initialize

def renumber(address, size, rank, **options):
    print(f"rank {rank} is process {(rank + 1) % size}")
    initialize(address, size, (rank + 1) % size, **options)

jax.distributed.initialize = renumber
gang._listens = lambda *_: True
"""


@pytest.mark.slow
def test_the_bits_do_not_depend_on_a_process_index_being_its_rank(tmp_path):
    files, states = {"toy.py": TOY, "renumbered.py": RENUMBERED}, []
    with Cluster(tmp_path / "cluster", hosts=2, devices_per_host=2) as cluster:
        for module, workers in ("toy", 1), ("renumbered", 2):
            spec = {"program": f"{module}:program", "steps": 6, "verify_every": 2}
            job = cluster.submit(spec | {"resources": {"workers": workers}}, files)
            states.append(podyard.load(cluster.completed(job).checkpoint))
        assert "rank 0 is process 1" in cluster.output(job)
    jax.tree.map(np.testing.assert_array_equal, *states)
