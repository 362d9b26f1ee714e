import os
import signal
from pathlib import Path

import pytest

from support import Cluster
from support.toy import Toys

CONFIG = """
heartbeat_interval = "0.25s"
save_timeout = "20s"
"""


@pytest.fixture(scope="module")
def elastic_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("elastic"), hosts=3, config=CONFIG) as cluster:
        yield cluster


@pytest.fixture
def cluster(elastic_cluster):
    yield elastic_cluster
    for pid in elastic_cluster.pids.values():
        os.kill(pid, signal.SIGCONT)
    elastic_cluster.config.write_text(CONFIG)
    elastic_cluster.up()
    elastic_cluster.cancel_all()
    for host in elastic_cluster.client.hosts():
        elastic_cluster.client.undrain(host.host)


@pytest.fixture
def toys(cluster, tmp_path):
    return Toys(cluster, Path(tmp_path))
