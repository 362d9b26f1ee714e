import contextlib

import jax

# These tests spread their work over four devices. The number is fixed once a backend is open.
with contextlib.suppress(RuntimeError):
    jax.config.update("jax_num_cpu_devices", 4)
