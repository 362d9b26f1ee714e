"""Compiled programs, kept across generations and shared between a job's hosts.

Rank 0 compiles what nobody has, and the others fetch it. That saves their time, and it makes
every host run the very same code, which a GPU's autotuner would not.

The files are pickles, so they are taken only from the job's own folder and its own peers.
"""

import contextlib
import functools
import io
import os
import pickle
import platform
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xxhash
from jax._src import compiler
from jax.experimental import serialize_executable
from jaxlib import xla_client

from podyard_executor import peers
from podyard_executor.protocol import Context
from podyard_executor.snapshots import Damaged
from podyard_executor.worker.gang import Gang

Executable = Callable[..., Any]

_PEERS_ASKED = 3
_FILES_KEPT = 256


class Executables:
    def __init__(self, context: Context, gang: Gang) -> None:
        self._context = context
        self._gang = gang
        self._folder = Path(context.executables)

    def for_each_device(self, name: str, traced: Any) -> list[Executable]:
        """A single-device program, loaded on each local device."""
        local = self._gang.local

        def compile_on(device: Any) -> Any:
            with jax.default_device(device):
                return traced.lower().compile()

        if local[0].platform == "tpu":
            # Nothing shows that a TPU executable may move to another chip, so none does.
            built = [
                (self._obtain(name, [d], functools.partial(compile_on, d), shared=False), d)
                for d in local
            ]
            return [_load(data, [d]) if data else compile_on(d) for data, d in built]
        data = self._obtain(name, [], functools.partial(compile_on, local[0]), shared=True)
        return [_load(data, [d]) if data else compile_on(d) for d in local]

    def for_all_devices(self, name: str, build: Callable[[], Any]) -> Executable:
        """A program over the whole gang. `name` and the devices must decide what it is."""
        devices = self._gang.devices
        data = self._obtain(name, devices, build, shared=True)
        return _load(data, devices) if data else build()

    def _obtain(
        self, name: str, devices: Sequence[Any], build: Callable[[], Any], *, shared: bool
    ) -> bytes:
        """The stored form of a program; empty for one that has none."""
        gang = self._gang
        places = [(device.id, getattr(device, "coords", None)) for device in devices]
        key = xxhash.xxh3_128_hexdigest(repr((name, places, _target(gang.local[0]))).encode())
        data = self._read(key)
        if data is None and shared:
            if gang.rank:
                gang.hear(f"compiled/{name}")
            data = self._fetch(key)
        if data is None:
            data = _dump(build())
        self._keep(key, data)
        if shared and gang.rank == 0:
            gang.tell(f"compiled/{name}")
        return data

    def _read(self, key: str) -> bytes | None:
        try:
            return (self._folder / key).read_bytes()
        except OSError:
            return None

    def _fetch(self, key: str) -> bytes | None:
        others = [peer for peer in self._gang.peers if peer.host != self._context.host]
        for peer in others[:_PEERS_ASKED]:
            with contextlib.suppress(Damaged):
                return peers.fetch_executable(self._context, peer, key)
        return None

    def _keep(self, key: str, data: bytes) -> None:
        # With a full disk we only compile again.
        with contextlib.suppress(OSError):
            if not (self._folder / key).exists():
                for old in sorted(self._folder.iterdir(), key=os.path.getmtime)[:-_FILES_KEPT]:
                    old.unlink()
                (self._folder / "partial").write_bytes(data)
                (self._folder / "partial").rename(self._folder / key)


@functools.cache
def _target(device: Any) -> tuple[str, ...]:
    """All that an executable must have in common with the host that loads it."""
    features = ""
    if device.platform == "cpu":
        with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
            features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    versions = jax.__version__, device.client.platform_version, platform.python_version()
    return *versions, device.device_kind, features, os.environ.get("XLA_FLAGS", "")


def _dump(compiled: Any) -> bytes:
    if compiled._executable._unloaded_executable.host_callbacks:
        return b""  # It points into this process.
    try:
        return pickle.dumps(serialize_executable.serialize(compiled))
    except (ValueError, TypeError, RuntimeError, AttributeError, pickle.PicklingError):
        return b""


class _Unpickler(pickle.Unpickler):
    """JAX's own loader ties a program to the device that compiled it; this one moves it."""

    def __init__(self, data: bytes, device: Any) -> None:
        super().__init__(io.BytesIO(data))
        self._device = device

    def persistent_load(self, pid: Any) -> Any:
        device = self._device
        if pid[0] == "exec":
            options = compiler.get_compile_options(
                1, 1, np.array([[device.id]]), backend=device.client
            )
            devices = xla_client.DeviceList((device,))
            return device.client.deserialize_executable(pid[1], devices, options)
        return device if pid[0] == "device" else device.client


def _load(data: bytes, devices: Sequence[Any]) -> Executable:
    payload, inputs, outputs = pickle.loads(data)
    if len(devices) > 1 or devices[0].platform == "tpu":
        loaded: Executable = serialize_executable.deserialize_and_load(
            payload, inputs, outputs, devices[0].client, devices
        )
        return loaded
    unloaded, arguments, no_kwargs = _Unpickler(payload, devices[0]).load()
    return jax.stages.Compiled(
        unloaded.load(), [], inputs.unflatten(arguments), outputs, no_kwargs=no_kwargs
    )
