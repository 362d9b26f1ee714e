import os
import subprocess
import sys
from math import prod

import pytest

from podyard_proto.hosts import Exit
from podyard_proto.inventory import Share
from podyard_proto.job import JobSpec
from support.hardware import add_tpus, placements

SPEC = JobSpec(program="train:program")


@pytest.fixture
def host(root, discover, metadata):
    def host(kind, topology, chips=4, **tpu_env):
        add_tpus(root, kind, chips)
        metadata.describe(f"{kind}-0", 1, 0, TOPOLOGY=topology, **tpu_env)
        return discover()

    return host


def test_a_box_is_told_its_own_shape_and_hosts(host):
    generation, _ = list(placements("v5e-64", 4))[-1]
    addresses = [member.peer.address for member in generation.members]
    variables = host("v5e", "8x8", ALT="true", ENABLE_ICI_RESILIENCY="true").environment(
        generation, 2, SPEC
    )
    assert {name: value for name, value in variables.items() if value is not None} == {
        "JAX_PLATFORMS": "tpu,cpu",
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": "v5litepod-16",
        "TPU_TOPOLOGY": "4x4",
        "TPU_TOPOLOGY_WRAP": "false,false,false",
        "TPU_TOPOLOGY_ALT": "false",
        "TPU_VISIBLE_CHIPS": "0,1,2,3",
        "TPU_VISIBLE_DEVICES": "0,1,2,3",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "2,2,1",
        "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1",
        "TPU_PROCESS_BOUNDS": "2,2,1",
        "TPU_HOST_BOUNDS": "2,2,1",
        "CLOUD_TPU_TASK_ID": "2",
        "TPU_WORKER_ID": "2",
        "TPU_WORKER_HOSTNAMES": ",".join(addresses),
        "TPU_PROCESS_ADDRESSES": ",".join(f"{address}:8471" for address in addresses),
        "TPU_PROCESS_PORT": "8471",
        "TPU_RUNTIME_METRICS_PORTS": "8431",
        "PODYARD_TPU_WIRING": "line,line,line",
    }
    assert variables["MEGASCALE_NUM_SLICES"] is None


@pytest.mark.parametrize("name", ["ALT", "TPU_TOPOLOGY_ALT"])
def test_nothing_that_the_cloud_says_of_a_whole_pod_is_overridden(host, name):
    [(generation, _)] = placements("v4-4x4x8", 32)
    variables = host("v4", "4x4x8", **{name: "true"}).environment(generation, 0, SPEC)
    assert {name: value for name, value in variables.items() if value is not None} == {
        "JAX_PLATFORMS": "tpu,cpu",
        "TPU_RUNTIME_METRICS_PORTS": "8431",
        "PODYARD_TPU_WIRING": "ring,ring,ring,twisted",
    }
    assert not {"TPU_HOST_BOUNDS", "TPU_WORKER_ID", "TPU_SKIP_MDS_QUERY"} & variables.keys()


def test_a_cube_of_a_larger_pod_still_routes_around_faulty_links(host):
    [(generation, _)] = placements("v4-4x4x4", 16)
    tpu = host("v4", "4x4x8", ENABLE_ICI_RESILIENCY="true")
    variables = tpu.environment(generation, 0, SPEC)
    assert (variables["TPU_TOPOLOGY"], variables["ENABLE_ICI_RESILIENCY"]) == ("4x4x4", "true")


def test_each_of_several_slices_counts_its_workers_from_zero(host):
    [(generation, _)] = placements("v5p-16", 4, pods=2, kind="v5p", topology="2x2x2")
    tpu, addresses = host("v5p", "2x2x2"), [member.peer.address for member in generation.members]
    for rank in range(4):
        variables, (slice_id, worker) = tpu.environment(generation, rank, SPEC), divmod(rank, 2)
        assert variables["MEGASCALE_SLICE_ID"] == str(slice_id)
        assert variables["TPU_WORKER_ID"] == str(worker)
        assert variables["TPU_WORKER_HOSTNAMES"] == ",".join(addresses[2 * slice_id :][:2])
        assert variables["MEGASCALE_COORDINATOR_ADDRESS"] == f"{addresses[0]}:8081"
        assert (variables["MEGASCALE_NUM_SLICES"], variables["MEGASCALE_PORT"]) == ("2", "8081")


@pytest.mark.parametrize(("devices", "bounds"), [(1, "1,1,1"), (2, "1,2,1"), (4, "2,2,1")])
def test_jobs_that_share_a_host_share_no_chip_or_port(host, devices, bounds):
    tpu = host("v6e", "2x4", 8)
    jobs = [tpu.environment(g, 0, SPEC) for g, _ in placements("v6e-8", 1, devices=devices)]
    assert sorted(",".join(job["TPU_VISIBLE_CHIPS"] for job in jobs).split(",")) == list("01234567")
    for name in ("TPU_PROCESS_PORT", "TPU_RUNTIME_METRICS_PORTS"):
        assert len({job[name] for job in jobs}) == len(jobs)
    for job in jobs:
        assert (job["TPU_CHIPS_PER_PROCESS_BOUNDS"], job["TPU_PROCESS_BOUNDS"]) == (bounds, "1,1,1")
        assert prod(map(int, job["TPU_TOPOLOGY"].split("x"))) == devices
        assert job["TPU_PROCESS_ADDRESSES"].endswith(f":{job['TPU_PROCESS_PORT']}")
        assert job["ALLOW_MULTIPLE_LIBTPU_LOAD"] == "1"


@pytest.mark.parametrize("kind", ["v4", "v7x"])
def test_whoever_has_a_chip_open_holds_it(root, discover, kind):
    nodes = add_tpus(root, kind)
    tpu, whole = discover(metadata_address="off"), Share("here", (0, 1, 2, 3))
    with (root / "dev/vfio/0").open():  # The network card's.
        assert tpu.holders(whole) == []
    with nodes[-1].open():
        assert tpu.holders(whole) == [os.getpid()]


def test_a_neighbours_worker_is_no_holder_of_part_of_a_host(root, discover):
    nodes = add_tpus(root, "v5e")
    tpu = discover(metadata_address="off")
    with nodes[0].open() as node:
        waiting = sys.executable, "-IS", "-c", "import sys; sys.stdin.read()"
        neighbour = subprocess.Popen(waiting, stdin=subprocess.PIPE, pass_fds=[node.fileno()])
        assert tpu.holders(Share("here", (3,))) == [os.getpid()]
    with neighbour:
        assert tpu.holders(Share("here", (3,))) == []
        assert tpu.holders(Share("here", (0, 1, 2, 3))) == [neighbour.pid]


def test_a_chip_that_does_not_start_is_the_hosts_fault(host):
    tpu = host("v4", "2x2x1")
    assert (
        tpu.classify_exit(Exit("error", "code 1\nCouldn't open iommu group /dev/vfio/2")).kind
        == "device"
    )
    assert tpu.classify_exit(Exit("error", "ZeroDivisionError")).kind == "error"
    assert tpu.classify_exit(Exit("finished", "No accelerator found")).kind == "finished"
