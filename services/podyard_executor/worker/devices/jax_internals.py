"""Every private name of JAX that Podyard uses. Look here first when a new JAX breaks something.

There is one exception. `processes/boot/sitecustomize.py` patches two of JAX's private modules, and
cannot import this one, because it runs in users' own environments, which may not have Podyard.
"""

import gc
import io
import pickle
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax._src import api, compiler, distributed, xla_bridge
from jax.tree_util import PyTreeDef
from jaxlib import xla_client


class CoordinationClient(Protocol):
    """What we use of the client of JAX's coordination service, which rank 0 runs."""

    def wait_at_barrier(self, name: str, timeout_ms: int, /) -> None: ...
    def key_value_set(self, key: str, value: str, /, *, allow_overwrite: bool) -> None: ...
    def blocking_key_value_get(self, key: str, timeout_ms: int, /) -> str: ...
    def key_value_dir_get(self, folder: str, /) -> list[tuple[str, str]]: ...
    def key_value_delete(self, key: str, /) -> None: ...


def coordination_client() -> CoordinationClient:
    """The client that `jax.distributed.initialize` made."""
    client: CoordinationClient | None = distributed.global_state.client
    assert client is not None, "this process has joined no gang"
    return client


def backend_is_open() -> bool:
    """Whether this process has opened any devices. One that has cannot be forked."""
    return xla_bridge.backends_are_initialized()


def skip_plugins() -> None:
    """Keep JAX from searching every installed package for the plugins of accelerators."""
    xla_bridge._plugins_registered = True


def close_backends() -> None:
    """Free all arrays, and drop JAX's clients. Each shuts down once nothing else refers to it."""
    for array in jax.live_arrays():
        array.delete()
    api.clear_backends()
    jax.clear_caches()
    gc.collect()


def has_host_callbacks(compiled: jax.stages.Compiled) -> bool:
    """Whether the program calls back into Python, as `jax.debug.print` does."""
    return bool(_unloaded(compiled).host_callbacks)


def device_ids(compiled: jax.stages.Compiled) -> list[int]:
    """The ids of the devices that the program was compiled for, in the order of its mesh."""
    return [device.id for device in _unloaded(compiled).device_list]


def load_on_other_devices(
    payload: bytes,
    inputs: PyTreeDef,
    outputs: PyTreeDef,
    compiled_for: Sequence[int],
    devices: Sequence[jax.Device],
) -> jax.stages.Compiled:
    """Loads what `serialize_executable.serialize` gave, with `devices` in place of `compiled_for`.

    JAX's own loader ties a program to the devices that it was compiled for.
    """
    stored = _RelocatingUnpickler(payload, compiled_for, devices).load()
    # Newer JAX puts a version first, and the arrays that the program closes over last.
    unloaded, arguments, no_kwargs, constants = stored[1:5] if len(stored) > 3 else (*stored, [])
    loaded = jax.stages.Compiled(
        unloaded.load(), constants, inputs.unflatten(arguments), outputs, no_kwargs=no_kwargs
    )
    return taking_small_types(loaded)


def taking_small_types(compiled: jax.stages.Compiled) -> jax.stages.Compiled:
    """The program, no longer refusing CPU arrays whose values have under 8 bits, such as int4.

    Such an array reports a layout without its packing, which JAX compares with the program's.
    """
    executable: Any = compiled._executable
    if jax.default_backend() == "cpu":
        executable._xla_in_layouts = [
            None if getattr(layout, "sub_byte_element_size_in_bits", 0) else layout
            for layout in executable._xla_in_layouts
        ]
    return compiled


def _unloaded(compiled: Any) -> Any:
    return compiled._executable._unloaded_executable


class _RelocatingUnpickler(pickle.Unpickler):
    """Resolves the references in JAX's pickle of a program: its code, devices and client."""

    def __init__(
        self, payload: bytes, compiled_for: Sequence[int], devices: Sequence[jax.Device]
    ) -> None:
        super().__init__(io.BytesIO(payload))
        self._devices = tuple(devices)
        self._by_old_id = dict(zip(compiled_for, devices, strict=True))

    def persistent_load(self, reference: Any) -> Any:
        devices, client = self._devices, self._devices[0].client
        match reference:
            case ("exec", code, *_):
                assignment = np.array([[device.id for device in devices]])
                options = compiler.get_compile_options(1, len(devices), assignment, backend=client)
                return client.deserialize_executable(code, xla_client.DeviceList(devices), options)
            case ("device", old_id, *_):
                return self._by_old_id.get(old_id, devices[0])
        return client
