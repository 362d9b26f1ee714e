"""CPU devices stand in for libtpu's described ones, since XLA cannot describe a CPU."""

import jax
import numpy as np
import pytest

from podyard_executor.common import tpu_wiring
from podyard_executor.common.protocol import Context
from podyard_executor.worker.devices import deviceless_tpu
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import SingleProcessGang


@pytest.mark.parametrize(("wiring", "factor"), [("ring,ring,line", 2), ("line,line,line", 3)])
def test_what_is_compiled_for_a_slice_is_used_only_on_its_wiring(
    tmp_path, monkeypatch, wiring, factor
):
    monkeypatch.setattr(deviceless_tpu, "tpu_devices", lambda *_: jax.devices()[:2])
    monkeypatch.setenv(tpu_wiring.VARIABLE, "")
    context = Context("j-1", None, "a", "", (), str(tmp_path))
    gang = deviceless_tpu.DescribedGang("v5e-16x16", 1)
    mesh = jax.sharding.Mesh(np.array(gang.devices), ("rows",))
    ones = jax.device_put(np.ones(2), jax.NamedSharding(mesh, jax.P("rows")))

    def obtain(cache, factor):
        return cache.for_mesh("scale", mesh, jax.jit(lambda x: factor * x).lower(ones).compile)

    obtain(Executables(context, gang, ahead=True), 2)
    monkeypatch.setenv(tpu_wiring.VARIABLE, wiring)
    assert obtain(Executables(context, SingleProcessGang()), 3)(ones)[0] == factor
