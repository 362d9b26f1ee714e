import pytest
from msgspec.structs import replace

from podyard_layout.emulation import emulate
from podyard_proto.inventory import HostInfo
from podyard_proto.membership import HostChanged
from podyard_proto.parsing import InvalidInput, parse
from podyard_shared.fleet import Need
from podyard_shared.settings.cluster import ClusterSettings, load_settings
from podyard_shared.shell.core import Configured
from support.layout import Layout, names

FILE = """
[groups]
research = ["d", "west"]

[[pods]]
name = "north"
kind = "v5e"
topology = "4x4"
whole_pod_only = false
hosts = [
    { name = "a", coordinates = [1, 1], rack = "east", zone = "hall-1" },
    { name = "b", coordinates = [0, 0], rack = "west" },
    { name = "c", coordinates = [0, 1], rack = "west" },
    { name = "d", coordinates = [1, 0], rack = "east" },
]
"""


def load(folder, text):
    (folder / "topology.toml").write_text(text)
    (folder / "cluster.toml").write_text('[layout]\ntopology = "topology.toml"\n')
    return load_settings(folder / "cluster.toml")


def bare_tpus(kind="v5e"):
    return [HostInfo(name, 4, platform="tpu", kind=kind) for name in "abcd"]


def test_the_file_gives_hosts_their_places_racks_and_groups(tmp_path):
    layout = Layout(bare_tpus())
    assert not layout.fleet.fits(Need(), 4)
    layout.settings = load(tmp_path, FILE)
    layout.turn(Configured(layout.settings))
    assert names(layout.fleet.find(Need(), 4)) == ["b", "d", "c", "a"]
    assert names(layout.fleet.find(Need(group="research"), 2)) == ["b", "c"]
    info = layout.fleet.info("a")
    assert (info.pod, info.rack, info.zone, info.groups) == ("north", "east", "hall-1", ())
    assert (info.device_name, info.tflops, info.device_memory_gb) == ("TPU v5 lite", 197, 16)
    layout.restart()


def test_a_corrected_file_takes_effect_and_a_removed_one_leaves_the_executors_word(tmp_path):
    layout = Layout(bare_tpus())
    layout.turn(Configured(load(tmp_path, FILE)))
    swapped = FILE.replace('"a"', '"x"').replace('"b"', '"a"').replace('"x"', '"b"')
    layout.turn(Configured(load(tmp_path, swapped)))
    assert names(layout.fleet.find(Need(), 4)) == ["a", "d", "c", "b"]
    layout.turn(Configured(ClusterSettings()))
    assert (layout.fleet.info("a").pod, layout.fleet.sizes(Need())) == ("default", (1,))


def test_a_box_that_was_planned_on_coordinates_since_withdrawn_is_refused(tmp_path):
    layout = Layout(bare_tpus())
    layout.turn(Configured(load(tmp_path, FILE)))
    planned = layout.fleet.find(Need(), 4)
    layout.turn(Configured(ClusterSettings()))
    assert "no longer form a box" in layout.place("j", planned).reason


def test_a_host_that_contradicts_the_file_takes_no_job(tmp_path):
    layout = Layout(bare_tpus("v6e"))
    layout.turn(Configured(load(tmp_path, FILE)))
    assert layout.fleet.total() == 0
    assert (
        layout.hosts["a"].reason == "the topology file says pod north is v5e, but the host says v6e"
    )


def test_a_pods_rules_need_no_list_of_hosts():
    layout = Layout(emulate("v5e-16", pods=2), pods=[{"name": "pod-0", "whole_pod_only": True}])
    assert layout.fleet.largest(Need(topology="2x2"), 1, 8) == 4


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[1, 0]", "[0, 1]", "pod 'north': host 'd' at [0, 1] overlaps host 'c'"),
        ('{ name = "d"', "#", "pod 'north': the 2x2x1 grid has a hole: no host is at [1, 0, 0]"),
        ("[1, 0]", "[2, 0]", "pod 'north': host 'd' at [2, 0] is outside the 2x2x1 grid"),
        ("coordinates = [1, 0], ", "", "pod 'north': host 'd' has no coordinates"),
        ('"v5e"', '"v5ee"', "pod 'north': unknown kind 'v5ee'; did you mean 'v5e'?"),
        ('"v5e"', '"h100"', "pod 'north': a topology needs a TPU's kind"),
        ('"v5e"', '"cpu"\naligned = false', "pod 'north': whole_pod_only and aligned are"),
        ('"4x4"', '"3x4"', "pod 'north': v5e has no topology 3x4"),
        ('topology = "4x4"', "", "pod 'north': host 'a' has coordinates, so the pod needs a"),
        ('name = "d"', 'name = "a"', "host 'a' is already in pod 'north'"),
        ("[groups]", '[[pods]]\nname = "north"\n[groups]', "pod 'north' is listed twice"),
        pytest.param(FILE, "", "the topology file is empty", id="empty"),
        ("zone =", "zones =", "unknown field 'pods[0].hosts[0].zones'; did you mean 'zone'?"),
    ],
)
def test_a_bad_file_is_refused_with_the_entry_named(tmp_path, old, new, message):
    with pytest.raises(InvalidInput) as refusal:
        load(tmp_path, FILE.replace(old, new))
    assert f"{tmp_path / 'topology.toml'}: " in str(refusal.value)
    assert message in str(refusal.value)


def test_thresholds_must_rise():
    with pytest.raises(InvalidInput, match="warm_celsius must be below critical_celsius"):
        parse(ClusterSettings, {"layout": {"thermal": {"warm_celsius": 95}}})


def test_a_replacement_takes_a_hosts_place_once_that_is_lost():
    hosts = emulate("v5e-16")
    layout = Layout([*hosts, replace(hosts[1], name="spare")])
    assert "are host-1's" in layout.hosts["spare"].reason
    assert "spare" not in names(layout.fleet.find(Need(), 4))
    layout.restart()
    layout.turn(HostChanged("host-1", "lost", "silent"))
    assert names(layout.fleet.find(Need(), 4)) == ["host-0", "spare", "host-2", "host-3"]
    layout.join(hosts[1])
    assert "spare" in names(layout.fleet.find(Need(), 4))
    layout.restart()
