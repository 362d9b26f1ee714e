"""Real executors that take themselves for the two hosts of a TPU pod, and join one by one."""

import contextlib
import json
import os
import signal
import subprocess

import pytest

from podyard_proto.layout_verbs import GetMap, MapPage
from support import Cluster, wait_until, write_files
from support.cluster import PODYARD
from support.hardware import FAKE_CHIPS, MetadataService, add_tpus

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_real_cloud")]

ONLY_IN_THE_PROBE = """
    import pathlib, sys

    if sys.orig_argv[-1].endswith("tpu_probe"):
        import fake_chips
"""


@contextlib.contextmanager
def tpu_host(cluster, folder, worker):
    """Its probes fail until `chips.json` in its folder is rewritten."""
    files = {"sitecustomize.py": ONLY_IN_THE_PROBE, "fake_chips.py": FAKE_CHIPS}
    write_files(folder, files | {"chips.json": '"busy"'})
    add_tpus(folder / "root", "v5p")
    with MetadataService() as metadata:
        metadata.describe("v5p-16", 2, worker, TOPOLOGY="2x2x2")
        flags = f"--name {folder.name} --dir {folder}/own --sysroot {folder}/root"
        process = subprocess.Popen(
            [*PODYARD, "executor", *flags.split(), "--metadata-address", metadata.address],
            env=os.environ | {"PYTHONPATH": str(folder), "PODYARD_URL": cluster.url},
        )
        try:
            wait_until(lambda: folder.name in places(cluster))
            yield
        finally:
            process.send_signal(signal.SIGINT)
            process.wait(60)


def places(cluster):
    hosts = cluster.client.request("map", GetMap(), MapPage).hosts
    return {host.info.name: host.info.coordinates for host in hosts}


def test_a_pod_runs_a_whole_job_without_coordinates_and_measures_them_again_afterwards(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    with Cluster(tmp_path / "cluster", hosts=0) as cluster, tpu_host(cluster, first, 0):
        assert not (first / "seen.json").exists()
        with tpu_host(cluster, second, 1):
            job = cluster.submit({"command": ["true"], "resources": {"topology": "2x2x2"}})
            cluster.completed(job)
            assert (first / "seen.json").exists() and (second / "seen.json").exists()
            assert places(cluster) == {"first": None, "second": None}
            for folder, z in (first, 1), (second, 0):
                chips = [[x, y, z] for x in (0, 1) for y in (0, 1)]
                (folder / "chips.json").write_text(json.dumps(chips))
            measured = {"first": (0, 0, 1), "second": (0, 0, 0)}
            wait_until(lambda: places(cluster) == measured, 120)

            one_host = {"command": ["true"], "resources": {"topology": "2x2x1"}}
            waiting = cluster.submit(one_host)
            cluster.until(waiting, lambda s: "podyard doctor --pod demo-slice" in s.reason)
            cluster.config.write_text("[layout]\nwhole_pod_only = false\n")
            cluster.completed(waiting)
