import json
import subprocess
import sys

import pytest

from podyard import doctor
from podyard_executor.hardware import sysfs
from podyard_executor.hardware.tpu import cloud, coordinates
from podyard_proto.parsing import InvalidInput
from support import is_gone, write_files
from support.hardware import FAKE_CHIPS, add_pci, add_tpus, write

GKE = {
    "TPU_ACCELERATOR_TYPE": "v6e-16",
    "TPU_TOPOLOGY": "4x4",
    "TPU_WORKER_ID": "3",
    "TPU_WORKER_HOSTNAMES": "w-0.pod,w-1.pod,w-2.pod,w-3.pod",
}


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(cloud, "_TRY_PAUSE_S", 0)


def set_all(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("kind", "chips", "devices_per_chip", "device_memory_gb"),
    [
        ("v2", 4, 2, 8),
        ("v3", 4, 2, 16),
        ("v4", 4, 1, 32),
        ("v5e", 8, 1, 16),
        ("v5p", 4, 1, 95),
        ("v6e", 1, 1, 32),
        ("v7x", 4, 2, 96),
    ],
)
def test_each_generation_is_known_by_its_pci_ids(
    root, discover, kind, chips, devices_per_chip, device_memory_gb
):
    add_tpus(root, kind, chips)
    info = discover().info
    assert (info.platform, info.kind, info.chips) == ("tpu", kind, chips)
    assert (info.devices_per_chip, info.device_memory_gb) == (devices_per_chip, device_memory_gb)


def test_only_a_tpu_host_asks_the_metadata_service(root, discover, metadata):
    add_pci(root, "0000:00:01.0", "0x1ae0", "0x0042", group=0)
    add_pci(root, "0000:00:02.0", "0x8086", "0x0063")
    assert discover().info.platform == "cpu"
    add_pci(root, "0000:00:04.0", "0x1ae0", "0x0063", group=1)
    assert discover(devices=2).info.platform == "cpu"
    assert discover(metadata_address="off").info.platform == "tpu"
    assert metadata.asked == []


def test_an_unknown_generation_is_pointed_out(root, discover, monkeypatch):
    add_pci(root, "0000:00:04.0", "0x1ae0", "0x0099", group=1)
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "tpu8i-8")
    host = discover()
    assert host.info.platform == "cpu"
    assert "tpu8i-8, but no PCI device is a TPU that Podyard knows" in host.warnings[0]


def test_a_tpu_vm_learns_its_pod_but_never_its_place_from_metadata(root, discover, metadata):
    add_tpus(root, "v5p")
    metadata.describe("v5p-512", 64, 2, TOPOLOGY="4x4x16")
    host = discover(metadata_address=metadata.address)
    assert (host.info.pod, host.info.pod_topology) == ("demo-slice", "4x4x16")
    assert host.info.coordinates is None
    assert "the pod's other hosts cannot reach 127.0.0.1: give --address" in host.warnings


def test_the_shape_comes_from_bounds_but_never_from_the_name(root, discover, metadata):
    add_tpus(root, "v5e")
    metadata.describe("v5litepod-32", 8, 0, HOST_BOUNDS="2,4,1", CHIPS_PER_HOST_BOUNDS="2,2,1")
    assert discover().info.pod_topology == "4x8"
    metadata.describe("v5litepod-32", 8, 0)
    host = discover()
    assert host.info.pod_topology is None
    assert any("pod is not known" in warning for warning in host.warnings)


def test_a_host_that_is_its_whole_pod_needs_no_measuring(root, discover, metadata):
    add_tpus(root, "v5e", 8)
    metadata.describe("v5litepod-8", 1, 0, TOPOLOGY="2x4")
    assert discover().info.coordinates == (0, 0, 0)


def test_gke_variables_suffice_and_name_each_pod_apart(root, discover, metadata, monkeypatch):
    add_tpus(root, "v6e")
    set_all(monkeypatch, GKE)
    first = discover().info
    assert (first.pod_topology, first.coordinates, metadata.asked) == ("4x4", None, [])
    monkeypatch.setenv("TPU_WORKER_ID", "1")
    assert discover().info.pod == first.pod
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", GKE["TPU_WORKER_HOSTNAMES"].replace("pod", "other"))
    assert discover().info.pod != first.pod


def test_variables_of_another_generation_are_ignored(root, discover, metadata, monkeypatch):
    add_tpus(root, "v4")
    set_all(monkeypatch, GKE)
    metadata.describe("v4-16", 2, 1, TOPOLOGY="2x2x2")
    host = discover()
    assert host.info.pod_topology == "2x2x2"
    assert "ignoring the TPU_ variables: v6e-16 is not a v4" in host.warnings


def test_settings_come_before_what_the_cloud_says(root, discover, metadata):
    add_tpus(root, "v5e")
    metadata.describe("v5litepod-16", 4, 0, TOPOLOGY="4x4")
    info = discover(pod="mine", coordinates=(1, 1, 0)).info
    assert (info.pod, info.pod_topology, info.coordinates) == ("mine", "4x4", (1, 1, 0))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"emulate": "v5ee"}, "did you mean 'v5e'"),
        ({"emulate": "v7x", "devices": 3}, "must be even"),
        ({"devices": 0}, "at least 1 device"),
        ({"devices": 1, "pod_topology": "4x4"}, "for TPU hosts"),
        ({"pod_topology": "3x5"}, "v5e has no topology 3x5"),
        ({"pod_topology": "4x4", "coordinates": (2, 0, 0)}, "outside the pod's 2x2x1 grid"),
        ({"metadata_address": "localhost:port"}, "is not HOST"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(root, discover, settings, message):
    add_tpus(root, "v5e")
    with pytest.raises(InvalidInput, match=message):
        discover(**settings)


@pytest.fixture
def pod_host(root, metadata, tmp_path, monkeypatch):
    """Worker 0 of a v5p 2x4x4. Returns a function that says what its probe will find."""
    add_tpus(root, "v5p")
    metadata.describe("v5p-64", 8, 0, TOPOLOGY="2x4x4", WRAP="false,false,true")
    shim = write_files(tmp_path / "shim", {"sitecustomize.py": FAKE_CHIPS})
    monkeypatch.setenv("PYTHONPATH", str(shim))

    def will_find(chips):
        write(shim / "chips.json", json.dumps(chips))
        return shim / "seen.json"

    return will_find


async def test_coordinates_are_measured_once_for_each_boot(pod_host, discover, monkeypatch, root):
    seen = pod_host([[0, 2, 3], [1, 2, 3], [0, 3, 3], [1, 3, 3]])
    host = discover()
    await host.measure()
    assert host.info.coordinates == (0, 1, 3)
    probe = json.loads(seen.read_text())
    assert (probe["TPU_HOST_BOUNDS"], probe["TPU_WORKER_ID"]) == ("1,2,4", "0")
    assert probe["TPU_WORKER_HOSTNAMES"].split(",")[7] == "127.0.1.8"
    assert probe["TPU_TOPOLOGY_WRAP"] == "false,false,true"
    assert is_gone(probe["pid"])

    assert discover().info.coordinates == (0, 1, 3)
    assert discover(pod="another").info.coordinates is None
    write(root / "boot_id", "a new boot")
    monkeypatch.setattr(coordinates, "_BOOT_ID", root / "boot_id")
    assert discover().info.coordinates is None


@pytest.mark.parametrize(
    ("chips", "timeout", "cause"),
    [("a host is missing", 0.3, "no answer in 0.3s"), ("busy", 60, "Device or resource busy")],
)
async def test_a_failed_probe_leaves_the_place_unknown(
    pod_host, discover, caplog, chips, timeout, cause
):
    seen = pod_host(chips)
    host = discover(probe_timeout=timeout)
    await host.measure()
    assert host.info.coordinates is None
    assert cause in caplog.records[-1].error
    assert not (seen.exists() and seen.read_text()) or is_gone(json.loads(seen.read_text())["pid"])


@pytest.mark.parametrize(
    ("kind", "mode", "warns"),
    [
        ("v5e", "always [madvise] never", True),
        ("v5e", "[always] madvise never", False),
        ("v4", "always madvise [never]", False),
    ],
)
def test_the_doctor_asks_for_huge_pages_where_jax_does(root, discover, kind, mode, warns):
    add_tpus(root, kind)
    write(root / "sys/kernel/mm/transparent_hugepage/enabled", mode)
    assert ("transparent huge pages are off" in doctor.check_devices(discover()).detail) == warns


def test_chips_that_are_no_block_give_no_place():
    with pytest.raises(ValueError, match="not one block"):
        coordinates.place_of([[1, 0, 0], [2, 0, 0], [1, 1, 0], [2, 1, 0]])


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("preempted", "TRUE", "preempting"),
        ("maintenance-event", "TERMINATE_ON_HOST_MAINTENANCE", "maintenance"),
        ("preempted", 503, ""),
        ("preempted", "FALSE", ""),
    ],
)
def test_notices(metadata, key, value, reason):
    metadata.values[key] = value
    found = cloud.notice(cloud.MetadataClient(metadata.address))
    assert reason in found if reason else found == ""


@pytest.mark.parametrize(
    ("answer", "opens"),
    [
        ('{"windowStartTime": "2030-01-01T00:00:00+00:00"}', 1893456000),
        ('{"window_start_time": "2030-01-01T00:00:00Z"}', 1893456000),
        ('{"error": "no notifications"}', None),
        ("NONE", None),
        ("[]", None),
        (503, None),
    ],
)
def test_planned_maintenance(metadata, answer, opens):
    metadata.values["upcoming-maintenance"] = answer
    assert cloud.planned_maintenance(cloud.MetadataClient(metadata.address)) == opens


def test_the_hottest_plausible_sensor_counts(root):
    assert sysfs.hottest(root) is None
    for name, text in {
        "0/temp1": 41000,
        "1/temp2": 67500,
        "1/temp3": 255000,
        "2/temp1": "",
    }.items():
        write(root / f"sys/class/hwmon/hwmon{name}_input", text)
    assert sysfs.hottest(root) == 67.5


def test_the_executor_and_the_doctor_load_no_accelerator_library():
    code = "import podyard_executor.agent, podyard.doctor, sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "podyard_executor.hardware.tpu.host" in loaded
    assert not {"jax", "jaxlib", "libtpu", "tpu_info", "grpc"} & set(loaded)
