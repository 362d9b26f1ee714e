import pytest

from podyard_executor.common.protocol import Loaded
from podyard_executor.job.precompile import next_sizes
from podyard_proto.hosts import Generation, Member, Peer
from podyard_proto.inventory import HostInfo, Share
from podyard_proto.job import Elastic, JobSpec, Resources

CPU = HostInfo("a", 1)
V5E = HostInfo("a", 4, platform="tpu", kind="v5e")


def compiled(host, workers, rank=0, topology=None, most=64, loaded=None):
    share = Share("a", tuple(range(host.chips)))
    generation = Generation(1, (Member(share, Peer("a", "127.0.0.1", 0)),) * workers, 0)
    elastic = Elastic(min_workers=1, max_workers=most)
    spec = JobSpec(program="a:b", elastic=elastic, resources=Resources(topology=topology))
    orders = next_sizes(spec, host, generation, rank, loaded or Loaded(max_devices=256))
    return [(order.devices, order.slice, order.slices) for order in orders]


@pytest.mark.parametrize(("rank", "devices"), [(0, [2, 4]), (1, [2]), (2, [])])
def test_rank_0_compiles_both_neighbours_and_rank_1_the_smaller(rank, devices):
    assert compiled(CPU, 3, rank) == [(count, "", 1) for count in devices]


def test_only_sizes_that_the_job_and_its_program_allow_are_compiled():
    assert compiled(CPU, 2, most=2) == []
    assert compiled(CPU, 4, loaded=Loaded(8, device_counts=(1, 4, 8))) == [(1, "", 1), (8, "", 1)]
    assert compiled(HostInfo("a", 1, platform="gpu"), 3) == []


def test_a_tpu_job_compiles_for_the_next_legal_slices():
    assert compiled(V5E, 8) == [(16, "v5e-4x4", 1), (64, "v5e-8x8", 1)]
    assert compiled(V5E, 64) == [(128, "v5e-8x16", 1)]


def test_a_job_of_whole_slices_compiles_for_one_slice_less_and_more():
    assert compiled(V5E, 8, topology="4x4") == [(16, "v5e-4x4", 1), (48, "v5e-4x4", 3)]
