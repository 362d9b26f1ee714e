"""A throw-away run on a whole TPU pod, which tells each host where its chips are."""

import jax

from podyard_executor.common.tool_messages import ChipCoordinates
from podyard_executor.tools import request_loop


def chip_coordinates(_: None) -> ChipCoordinates:
    devices = jax.local_devices()
    # libtpu ends on every host once one host leaves. This collective is a barrier, so that no host
    # answers, and is ended, before all have started.
    barrier = jax.pmap(lambda one: jax.lax.psum(one, "chips"), "chips")
    barrier(jax.numpy.ones(len(devices))).block_until_ready()
    return ChipCoordinates([list(device.coords) for device in devices])


if __name__ == "__main__":
    request_loop.serve(None, chip_coordinates)
