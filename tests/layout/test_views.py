"""What layout shows of its state."""

from podyard_layout.emulation import emulate
from podyard_proto.inventory import HostInfo
from podyard_proto.layout_verbs import PodStatistics
from support.fleets import busy_pod
from support.layout import Layout


def test_a_user_is_not_told_whose_the_other_jobs_are():
    layout = busy_pod()
    seen = [layout.map(user=user).hosts[0].holders[0].user for user in ("ann", "admin", "bob")]
    assert seen == ["ann", "ann", "other"]


def test_statistics_count_devices_and_not_chips():
    layout = Layout(
        [*emulate("v7x-32"), HostInfo("g0", 8, kind="h100"), HostInfo("g1", 8, kind="h100")]
    )
    layout.start("tpu", on=["host-1"])
    layout.start("gpu", on=["g0"], devices_per_worker=2)
    assert layout.map().pods == (
        PodStatistics("default", "h100", None, 16, 2, 14, 0, 12, None, 0.143),
        PodStatistics("pod-0", "v7x", "2x2x4", 32, 8, 24, 0, 16, "2x2x2", 0),
    )
