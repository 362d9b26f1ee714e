"""A throw-away run on a whole TPU pod, which tells each host where its chips are."""

import jax

from podyard_executor.tools import serving


def chip_coordinates(_: object) -> list[list[int]]:
    devices = jax.local_devices()
    # libtpu ends on every host once one leaves, so none answers before all have started.
    everyone = jax.pmap(lambda one: jax.lax.psum(one, "chips"), "chips")
    everyone(jax.numpy.ones(len(devices))).block_until_ready()
    return [list(device.coords) for device in devices]


if __name__ == "__main__":
    serving.serve(chip_coordinates)
