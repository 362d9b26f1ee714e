from podyard_membership.context import LastHeartbeat, Observations, TurnContext
from podyard_membership.desired_state import desired
from podyard_membership.jobs import package_pins
from podyard_membership.state import State
from podyard_proto.hosts import JobReport
from podyard_proto.inventory import HostInfo, Share
from podyard_proto.job import JobSpec
from podyard_proto.layout import Placed
from podyard_proto.membership import Adopted, HostJoined
from podyard_shared.settings.cluster import ClusterSettings
from podyard_shared.shell.core import Turn


def test_the_first_host_chooses_for_all_and_for_those_that_join_later():
    state, observed = State(), Observations()
    context = TurnContext(state, observed, ClusterSettings(), 0, Turn())
    for name in "abc":
        state.apply(HostJoined(HostInfo(name, 1), "boot", 1))

    def place(number, hosts):
        spec, shares = JobSpec(command=("x",), project=True), [Share(h, (0,)) for h in hosts]
        state.apply(Adopted(Placed("j", number, "ann", spec, tuple(shares), 1, ""), 0, "/f", "t"))

    def told(host):
        (assignment,) = desired(state, host, 1).assignments
        return assignment.resolver, assignment.pins

    def report(host, pin):
        observed.heartbeats[host] = LastHeartbeat(0, 0, {"j": JobReport("j", pins=(pin,))})
        package_pins.record(context, state.jobs["j"])

    place(1, "ab")
    place(2, "ba")
    report("a", "flax==1")  # It was the resolver when it began.
    assert told("a") == ("b", ())
    report("b", "flax==2")
    place(3, "ca")
    report("c", "flax==3")
    assert told("a") == told("c") == (None, ("flax==2",))
