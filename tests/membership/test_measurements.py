"""When a TPU pod's hosts are told to measure their coordinates. The test plays the executors."""

from podyard_membership.core import Membership
from podyard_proto.hosts import Heartbeat
from podyard_proto.inventory import HostInfo, Share
from podyard_proto.job import JobSpec
from podyard_proto.layout import Placed
from podyard_shared.shell.core import Report


class Pod:
    def __init__(self, hosts):
        self.core, self.now, self.log = Membership(b"secret", "/root"), 1000.0, []
        self.measured, self.places, self.boots, self.orders = dict.fromkeys(hosts, 0), {}, {}, {}
        self.beat()

    def beat(self, *more):
        def heartbeat(name):
            place = {"pod_topology": "4x4", "coordinates": self.places.get(name)}
            info = HostInfo(name, 4, platform="tpu", kind="v5e", **place)
            return Heartbeat(self.boots.get(name, "boot"), info, 1, measured=self.measured[name])

        beats = [Report(name, heartbeat(name)) for name in self.measured]
        turn = self.core.decide([*beats, *more], self.now)
        self.log += turn.events
        self.orders |= {subject.split(".")[-2]: sent.measurement for subject, sent in turn.sends}

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.beat()

    def finish(self):
        self.measured = dict(self.orders)


def test_a_pod_measures_as_its_last_host_joins_and_again_until_all_know_their_places():
    pod = Pod("abc")
    pod.wait(600)
    assert pod.orders == dict.fromkeys("abc", 0)
    pod.measured["d"] = 0
    pod.beat()
    assert pod.orders == dict.fromkeys("abcd", 1)
    pod.wait(100)  # They are still at it.
    for order, pause in (1, 15), (2, 30):
        pod.finish()
        pod.wait(pause - 1)
        assert pod.orders == dict.fromkeys("abcd", order)
        pod.wait(2)
        assert pod.orders == dict.fromkeys("abcd", order + 1)
    pod.finish()
    pod.places = {"a": (0, 0, 0), "b": (0, 1, 0), "c": (1, 0, 0), "d": (1, 1, 0)}
    pod.wait(1000)
    assert pod.orders == dict.fromkeys("abcd", 3)

    # One host has booted again, and the others must take part.
    del pod.places["d"]
    pod.boots["d"], pod.measured["d"] = "another", 0
    pod.beat()
    assert pod.orders == {"a": 4, "b": 4, "c": 4, "d": 1}
    replayed = Membership(b"secret", "/root")
    for event in pod.log:
        replayed.apply(event)
    assert replayed.state == pod.core.state


def test_a_pod_that_has_a_job_or_a_host_that_cannot_take_part_is_left_alone():
    busy, unable = Pod("abc"), Pod("abc")
    busy.beat(Placed("j", 1, "ann", JobSpec(command=("true",)), (Share("a", (0,)),), 1, "placed"))
    busy.measured["d"], unable.measured["d"] = 0, None
    for pod in busy, unable:
        pod.wait(60)
        assert pod.orders == dict.fromkeys("abcd", 0)
