import pytest

from podyard_membership.core import Membership
from podyard_proto import subjects
from podyard_proto.host_verbs import Cordon, Forget, Hosts
from podyard_proto.hosts import Heartbeat
from podyard_proto.inventory import HostInfo
from podyard_shared.shell.core import Absent, Command, Report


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


@pytest.mark.parametrize("allowed", ["admin", "provisioner"])
def test_the_service_itself_refuses_to_forget_a_host_for_a_user(core, allowed):
    assert "only a lost host" in repr(ask(core, allowed, Forget("a")))
    core.decide([Report("a", Heartbeat("boot", HostInfo("a", 1), 1, leaving="stopped"))], 1000)
    core.decide([Absent(subjects.ping("a"))], 1000)

    assert "only an admin" in repr(ask(core, "bob", Forget("a")))
    assert [host.state for host in ask(core, "bob", Hosts()).hosts] == ["lost"]
    ask(core, allowed, Forget("a"))
    assert not ask(core, "bob", Hosts()).hosts


def test_a_cordon_outlives_the_executor(core):
    ask(core, "admin", Cordon("a", by="carol"))
    core.decide([Report("a", Heartbeat("reboot", HostInfo("a", 1), 1))], 1000)
    (host,) = ask(core, "bob", Hosts()).hosts
    assert (host.state, host.cordoned, host.reason) == ("ready", True, "cordoned by carol")
