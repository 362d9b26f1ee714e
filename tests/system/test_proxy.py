"""A gang on hosts whose environment names a proxy."""

import socket

import pytest

from support.cluster import Cluster

pytestmark = pytest.mark.slow

SCRIPT = """
import urllib.request
import jax

jax.distributed.initialize(initialization_timeout=30)
print("joined", jax.process_count(), "with", urllib.request.getproxies()["http"])
"""


def test_workers_meet_directly_and_keep_the_proxy_for_their_downloads(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        with Cluster(tmp_path / "cluster", hosts=2, devices_per_host=1) as cluster:
            spec = {"command": ["python", "main.py"], "resources": {"workers": 2}}
            job = cluster.submit(spec, {"main.py": SCRIPT})
            cluster.until(job, lambda status: status.state == "completed")
            assert cluster.output(job).count(f"joined 2 with {url}") == 2
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
