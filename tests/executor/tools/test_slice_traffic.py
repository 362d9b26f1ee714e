import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from podyard_executor.tools.slice_traffic import bytes_between_slices
from support import compiler_counts, solo  # noqa: F401  (`solo` asks JAX for four devices.)

SLICE_OF = 0, 0, 1, 1
#: Written by hand, after the form in XLA's profiler tests.
FOR_A_TPU = """HloModule step

%layer (p: f32[8]) -> f32[8] {
  %send.1 = (bf16[8,128]{1,0:T(8,128)(2,1)}, u32[]{:S(2)}, token[]) send(%x, %t), SLICES
  %recv.1 = (bf16[8,128]{1,0}, u32[], token[]) recv(%t), SLICES
  %print = (f32[99], u32[], token[]) send(%y, %t), is_host_transfer=true
}

ENTRY %main (p: f32[8]) -> f32[8] {
  %sum = f32[8]{0} all-reduce(%p), replica_groups={{0,1},{2,3}}, to_apply=%add
  %send = (f32[4]{0}, u32[], token[]) send(%sum, %t), SLICES
  %loop = f32[8] while(%p), body=%layer, backend_config={"known_trip_count":{"n":"3"}}
}
""".replace("SLICES", 'frontend_attributes={_xla_megascale_transfer_type="ALL_REDUCE"}')


def test_on_a_tpu_the_sends_to_other_slices_count_each_time_they_run():
    assert bytes_between_slices(FOR_A_TPU, SLICE_OF) == 4 * 4 + 3 * 8 * 128 * 2


@pytest.mark.parametrize(
    ("collective", "floats"),
    [
        (lambda x: jax.lax.psum(x, "chips"), 0),
        (lambda x: jax.lax.psum(x, "slices"), 64),
        (lambda x: jax.lax.psum(x, ("slices", "chips")), 32),
        (lambda x: jax.lax.all_gather(x, "slices", tiled=True), 64),
        (lambda x: jax.lax.all_to_all(x, ("slices", "chips"), 0, 0, tiled=True), 64),
        (lambda x: jax.lax.fori_loop(0, 5, lambda _, x: jax.lax.psum(x, "slices"), x), 5 * 64),
    ],
)
def test_on_cpus_the_collectives_that_cross_slices_count(collective, floats):
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("slices", "chips"))
    spec = PartitionSpec(mesh.axis_names)
    mapped = jax.shard_map(collective, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    like = jax.ShapeDtypeStruct((4 * 64,), jnp.float32, sharding=NamedSharding(mesh, spec))
    text = jax.jit(mapped).lower(like).compile().as_text()
    assert bytes_between_slices(text, SLICE_OF) == 4 * floats


@pytest.mark.slow
def test_train_hands_other_slices_little_more_than_a_pmean():
    ratios = compiler_counts.train_ratios(jax.devices()[:4], 256, 1, slices=2, levels=(2, 2))
    assert 1 <= ratios.bytes_between_slices <= 1.6
