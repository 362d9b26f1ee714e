"""`podyard doctor --pod`, on emulated pods of real executors."""

import json
import tomllib

import pytest

from podyard import pod_doctor
from podyard.doctor import Finding
from podyard_layout.emulation import emulate
from podyard_proto.parsing import parse
from podyard_shared.settings.topology import Topology
from support import Cluster

pytestmark = pytest.mark.usefixtures("no_real_cloud")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), pod="v4-16") as cluster:
        yield cluster


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_sound_pod_passes_and_its_parts_are_allowed(cluster):
    done = cluster.cli("doctor", "--pod", "pod-0", timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    report, _, settings = done.stdout.partition("\n\n")
    checks = "whole", "restarts", "checkpoint", "parts", "bits"
    assert [line.split()[:2] for line in report.splitlines()] == [["ok", c] for c in checks]
    assert "1x1x1, 1x2x1, 2x2x1" in report
    (entry,) = parse(Topology, tomllib.loads(settings.partition("\n\n")[2])).pods
    assert (entry.name, entry.whole_pod_only) == ("pod-0", False)
    jobs = {job.name: job for job in cluster.client.jobs()}
    assert jobs["doctor-restarts"].generation == 1 + pod_doctor.RESTARTS
    assert all(job.ended_at for job in cluster.client.jobs())


@pytest.mark.slow
def test_a_pod_with_a_host_out_of_use_fails_at_once(cluster):
    cluster.client.drain("host-1")
    try:
        done = cluster.cli("doctor", "--pod", "pod-0", "--json")
    finally:
        cluster.client.undrain("host-1")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["settings"]) == (1, False, None)
    assert [check["status"] for check in report["checks"]] == ["failed", *["skipped"] * 4]
    assert "host-1: drained" in report["checks"][0]["detail"]


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--pod pod-0 --devices 1", "--pod not-yet"])
def test_on_a_host_the_flag_only_names_the_hosts_pod(cluster, tmp_path, flags):
    before = len(cluster.client.jobs())
    done = cluster.cli("doctor", *flags.split(), "--json", "--storage", tmp_path, "--timeout", 0.01)
    assert json.loads(done.stdout)["host"]["pod"] == flags.split()[1]
    assert len(cluster.client.jobs()) == before


@pytest.mark.slow
def test_a_pod_that_is_not_there_is_named(cluster):
    done = cluster.cli("doctor", "--jobs", "--pod", "pod-O")
    assert done.returncode == 2 and "no pod 'pod-O'" in done.stderr and "pod-0" in done.stderr


@pytest.mark.parametrize(
    ("pod", "parts"),
    [
        ("v5e-16", "1x1 1x2 2x2 2x4"),
        ("v5e-8", "1x1 1x2"),
        ("v5p-4x4x16", "1x1x1 1x2x1 2x2x1 2x2x2 2x2x4 2x4x4 4x4x4"),
    ],
)
def test_each_shape_that_a_job_could_get_is_tried(pod, parts):
    assert [size.name for size in pod_doctor.sizes_of(emulate(pod))[1]] == parts.split()


@pytest.mark.parametrize(("parts", "bits"), [("failed", "ok"), ("ok", "failed")])
def test_parts_that_fail_or_differ_keep_the_pod_whole(parts, bits):
    findings = [Finding("parts", parts, ""), Finding("bits", bits, "")]
    settings = pod_doctor.settings_for(emulate("v5e-16")[0], findings)
    assert settings == {"name": "pod-0", "whole_pod_only": True}


@pytest.mark.slow
def test_a_folder_that_takes_no_checkpoint_fails_that_check_alone(tmp_path):
    (file := tmp_path / "file").touch()
    with Cluster(tmp_path / "cluster", pod="v5e-1") as cluster:
        done = cluster.cli("doctor", "--pod", "pod-0", "--json", "--storage", file, timeout=600)
    report = json.loads(done.stdout)
    statuses = [check["status"] for check in report["checks"]]
    assert statuses == ["ok", "ok", "failed", "skipped", "skipped"], report
    assert (done.returncode, report["ok"]) == (1, False)
    assert report["jobs"][-1] in (detail := report["checks"][2]["detail"]) and str(file) in detail
