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

from podyard_executor.common import peers
from podyard_executor.common.protocol import Context
from podyard_executor.common.slots import Damaged
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.reporting.stopwatch import stopwatch

Executable = Callable[..., Any]

_PEERS_ASKED = 3
_FILES_KEPT = 256


class Executables:
    def __init__(self, context: Context, gang: Gang) -> None:
        self._context = context
        self.gang = gang
        self._folder = Path(context.executables)

    @stopwatch.timing("compile")
    def for_each_device(self, name: str, traced: Any) -> list[Executable]:
        """A single-device program, loaded on each local device."""
        local = self.gang.local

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

    @stopwatch.timing("compile")
    def for_mesh(
        self, name: str, mesh: Any, build: Callable[[], Any], *, shared: bool = True
    ) -> Executable:
        """A program over a mesh. Unless it is `shared`, only some of the workers ask for it.

        On CPU it may move to any mesh of that shape, so one that was compiled ahead will do.
        """
        devices, name = list(mesh.devices.flat), f"{name}-{'x'.join(map(str, mesh.axis_sizes))}"
        movable = devices[0].platform == "cpu"
        data = self._obtain(name, [] if movable else devices, build, shared=shared)
        if not data:
            built: Executable = build()
            return built
        return _move(data, devices) if movable else _load(data, devices)

    def _obtain(
        self, name: str, devices: Sequence[Any], build: Callable[[], Any], *, shared: bool
    ) -> bytes:
        """The stored form of a program; empty for one that has none."""
        gang = self.gang
        places = [(device.id, getattr(device, "coords", None)) for device in devices]
        key = xxhash.xxh3_128_hexdigest(repr((name, places, _target(gang.local[0]))).encode())
        data = self._read(key)
        # Two compilations of one program can differ, and JAX 0.12's collectives then hang.
        if shared and gang.rank and gang.hear(f"compiled/{name}") != _digest(data):
            data = None
            (self._folder / key).unlink(missing_ok=True)
        if data is None:
            data = self._fetch(key) if shared or not devices else None
            data = _dump(build()) if data is None else data
            self._keep(key, data)
            if gang.rank == 0:  # Compiling ahead may have come first, and the file is what counts.
                data = self._read(key) or data
        if shared and gang.rank == 0:
            gang.tell(f"compiled/{name}", _digest(data))
        return data

    def _read(self, key: str) -> bytes | None:
        try:
            return (self._folder / key).read_bytes()
        except OSError:
            return None

    def _fetch(self, key: str) -> bytes | None:
        others = [peer for peer in self.gang.peers if peer.host != self._context.host]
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
                partial = self._folder / f"partial-{os.getpid()}"
                partial.write_bytes(data)
                partial.rename(self._folder / key)


def _digest(data: bytes | None) -> str:
    return "none" if data is None else xxhash.xxh3_128_hexdigest(data)


@functools.cache
def _target(device: Any) -> tuple[str, ...]:
    """All that an executable must have in common with the host that loads it."""
    features = ""
    if device.platform == "cpu":
        with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
            features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    versions = jax.__version__, device.client.platform_version, platform.python_version()
    flags = (os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"))
    return *versions, device.device_kind, features, *flags


def _dump(compiled: Any) -> bytes:
    if compiled._executable._unloaded_executable.host_callbacks:
        return b""  # It points into this process.
    try:
        places = [device.id for device in compiled._executable._unloaded_executable.device_list]
        return pickle.dumps((*serialize_executable.serialize(compiled), places))
    except (ValueError, TypeError, RuntimeError, AttributeError, pickle.PicklingError):
        return b""


class _Unpickler(pickle.Unpickler):
    """JAX's own loader ties a program to the devices that compiled it; this one moves it."""

    def __init__(self, data: bytes, places: Sequence[int], devices: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._devices = tuple(devices)
        self._moved = dict(zip(places, devices, strict=True))

    def persistent_load(self, pid: Any) -> Any:
        devices, client = self._devices, self._devices[0].client
        if pid[0] == "exec":
            assignment = np.array([[device.id for device in devices]])
            options = compiler.get_compile_options(1, len(devices), assignment, backend=client)
            return client.deserialize_executable(pid[1], xla_client.DeviceList(devices), options)
        return self._moved.get(pid[1], devices[0]) if pid[0] == "device" else client


def _load(data: bytes, devices: Sequence[Any]) -> Executable:
    if len(devices) == 1 and devices[0].platform != "tpu":
        return _move(data, devices)
    payload, inputs, outputs, _ = pickle.loads(data)
    loaded: Executable = serialize_executable.deserialize_and_load(
        payload, inputs, outputs, devices[0].client, devices
    )
    return loaded


def _move(data: bytes, devices: Sequence[Any]) -> Executable:
    payload, inputs, outputs, places = pickle.loads(data)
    stored = _Unpickler(payload, places, devices).load()
    # Newer JAX puts a version first, and the arrays that the program closes over last.
    unloaded, arguments, no_kwargs, constants = stored[1:5] if len(stored) > 3 else (*stored, [])
    return jax.stages.Compiled(
        unloaded.load(), constants, inputs.unflatten(arguments), outputs, no_kwargs=no_kwargs
    )
