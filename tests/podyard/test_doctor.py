"""The doctor's checks that need no cluster. A sound host is in tests/system/test_tpu_host.py."""

import os

import pytest

from podyard import doctor
from support import podyard, write_files
from support.hardware import add_tpus
from support.secured import Secured

pytestmark = pytest.mark.usefixtures("no_real_cloud")


def test_the_doctor_names_what_is_wrong(nats_server, root, tmp_path):
    nodes = add_tpus(root, "v4")
    (tmp_path / "file").touch()
    url = nats_server.url.replace("//", "//someone:secret@")
    with nodes[0].open():
        flags = "--sysroot", root, "--metadata-address", "off", "--storage", tmp_path / "file"
        done = podyard("doctor", *flags, url=url)
    assert done.returncode == 1
    assert "warning  devices    4 TPU v4 devices of 32 GiB" in done.stdout
    assert "failed   bus" in done.stdout
    assert "the layout service is not running" in done.stdout
    assert "failed   storage    cannot use" in done.stdout
    assert f"skipped  collective process {os.getpid()} is using the chips" in done.stdout
    assert "secret" not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("theirs", "status", "words"),
    [(101, "ok", "within"), (98, "warning", "2.0 s ahead of"), (162, "failed", "60.0 s behind")],
)
def test_a_slow_answer_is_not_taken_for_a_wrong_clock(theirs, status, words):
    finding = doctor.compare_clocks(100, theirs, 102)
    assert finding.status == status
    assert words in finding.detail


@pytest.mark.parametrize(("minor", "status"), [(9, "failed"), (10, "warning"), (14, "ok")])
def test_a_server_that_gets_no_fixes_is_a_warning(minor, status):
    assert doctor.check_version(2, minor, 27).status == status


@pytest.mark.slow
def test_on_a_host_the_bus_is_tried_with_the_executors_settings(root, tmp_path):
    nodes = add_tpus(root, "v4")
    with Secured(tmp_path, host=["h0"]) as cluster, nodes[0].open():
        cluster.start("membership")
        url, key = cluster.access.read().url, cluster.credentials("h0")
        write_files(root, {"etc/podyard/podyard.env": f'PODYARD_URL="{url}"\nPODYARD_CREDS={key}'})
        flags = "--sysroot", root, "--metadata-address", "off", "--storage", tmp_path / "saved"
        done = podyard("doctor", *flags)
    assert "and so does membership, to the key of host h0" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
async def test_a_store_is_tried_with_a_real_checkpoint(s3, monkeypatch):
    for name, value in s3.items():
        monkeypatch.setenv(name, value)
    assert (await doctor.check_storage("s3://runs/doctor")).status == "ok"
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-key")
    finding = await doctor.check_storage("s3://runs/doctor")
    assert finding.status == "failed" and "cannot use s3://runs/doctor" in finding.detail
