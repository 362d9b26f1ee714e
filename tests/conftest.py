import signal

import pytest

from support import Cluster, NatsServer

pytest_plugins = ["support.accelerators", "support.object_stores", "support.programs"]


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    """No test finds, or touches, a cluster of the person who runs it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.delenv("PODYARD_URL", raising=False)
        yield


@pytest.fixture
def nats_server(tmp_path):
    with NatsServer(tmp_path / "nats") as server:
        yield server


@pytest.fixture(scope="module")
def module_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), hosts=3) as cluster:
        yield cluster


@pytest.fixture
def cluster(module_cluster):
    """Three hosts, shared by a module's tests. Each test finds it whole and idle."""
    yield module_cluster
    module_cluster.up()
    module_cluster.cancel_all()


def pytest_configure():
    """A run in the background of a shell ignores SIGINT, and its children would inherit that."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
