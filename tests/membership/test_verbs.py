import pytest

from podyard_membership.core import Membership
from podyard_proto.host_verbs import Cordon, Hosts
from podyard_proto.hosts import Heartbeat
from podyard_proto.inventory import HostInfo
from podyard_shared.shell.core import Command, Report


@pytest.fixture
def core():
    core = Membership(b"secret", "/root")
    core.decide([Report("a", Heartbeat("boot", HostInfo("a", 1), 1))], 1000)
    return core


def ask(core, user, request):
    return dict(core.decide([Command(user, request, "reply")], 1000).sends)["reply"]


def test_the_service_itself_refuses_a_users_cordon(core):
    assert "only an admin" in repr(ask(core, "bob", Cordon("a", by="admin")))
    assert not ask(core, "bob", Hosts()).hosts[0].cordoned


def test_a_cordon_outlives_the_executor(core):
    ask(core, "admin", Cordon("a", by="carol"))
    core.decide([Report("a", Heartbeat("reboot", HostInfo("a", 1), 1))], 1000)
    (host,) = ask(core, "bob", Hosts()).hosts
    assert (host.state, host.cordoned, host.reason) == ("ready", True, "cordoned by carol")
