"""Compiled programs, kept across generations and shared between a job's hosts.

Rank 0 compiles what nobody has, and the others fetch it. That saves their time, and it makes
every host run the very same code, which a GPU's autotuner would not. What is compiled also goes to
the job's storage, where a later generation on new hosts finds it.

The files are pickles, so they are taken only from the job's own folder, its own peers, and storage
that bears its signature.
"""

import contextlib
import functools
import importlib.metadata
import os
import pickle
import platform
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jax
import jaxlib.version
import numpy as np
import xxhash
from jax.experimental import serialize_executable
from jax.sharding import Mesh
from jax.tree_util import PyTreeDef

from podyard_executor.common import peers, tpu_wiring
from podyard_executor.common.protocol import Context
from podyard_executor.common.snapshot_slots import Damaged
from podyard_executor.worker.devices import jax_internals
from podyard_executor.worker.devices.executable_store import ExecutableStore
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.reporting.stopwatch import stopwatch
from podyard_shared import atomic

#: A compiled program that is loaded on its devices, ready to be called.
Executable = Callable[..., Any]

_PEERS_ASKED = 3
_FILES_KEPT = 256
#: What changes the code that a program compiles to, and can differ from one host to the next.
_VARIABLES = "XLA_FLAGS", "LIBTPU_INIT_ARGS", "TPU_LIBRARY_PATH", tpu_wiring.VARIABLE
_OPTIONS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)


class _Serialized(NamedTuple):
    """What a file of the cache holds. It is pickled as a plain tuple."""

    payload: bytes
    inputs: PyTreeDef
    outputs: PyTreeDef
    #: The ids of the devices that it was compiled for.
    device_ids: list[int]


class Executables:
    """A job's cache of compiled programs on this host, filled from peers, storage or compiling.

    A program's `name` must tell it from every other program of the job.
    """

    def __init__(self, context: Context, gang: Gang, *, ahead: bool = False) -> None:
        """With `ahead`, programs are only compiled for a later generation, and cannot be called."""
        self._context, self._ahead = context, ahead
        self.gang = gang
        self._folder = Path(context.executables)
        self._storage = None
        if folder := os.environ.get("PODYARD_CHECKPOINT_DIR"):
            self._storage = ExecutableStore(folder, context.token, self._folder.with_name("stored"))

    def wait_until_stored(self) -> None:
        """Wait, for a bounded time, until what has been compiled is in the job's storage."""
        if self._storage:
            self._storage.wait_until_written()

    @stopwatch.timing("compile")
    def for_each_device(self, name: str, traced: jax.stages.Traced) -> list[Executable]:
        """A single-device program, loaded on each local device."""
        local = self.gang.local
        if not _is_tpu(local[0]):
            data = self._obtain(name, [], _compiling(traced, local[0]), shared=True)
            return [_load(data, [d]) if data else _compiling(traced, d)() for d in local]
        # A TPU's program may know of its slice, so each host compiles its own, all at once.
        data = self._obtain(name, local[:1], _compiling(traced, local[0]), shared=False)
        if not data:
            return [_compiling(traced, device)() for device in local]
        return [
            _load(data, local[:1]),
            *(self._on_other_chip(name, traced, data, d) for d in local[1:]),
        ]

    def _on_other_chip(
        self, name: str, traced: jax.stages.Traced, data: bytes, chip: jax.Device
    ) -> Executable:
        """The program that `data` has for this host's first TPU chip, loaded on another."""
        if self._programs_can_move:
            return _load_relocated(data, [chip])
        return _load(self._obtain(name, [chip], _compiling(traced, chip), shared=False), [chip])

    @functools.cached_property
    def _programs_can_move(self) -> bool:
        """Whether one chip's program runs on the others. PJRT offers that; libtpu may refuse."""
        first, *others = self.gang.local
        traced = jax.jit(lambda number: number + 1).trace(np.int32(0))
        data = self._obtain("move-trial", [first], _compiling(traced, first), shared=False)
        try:
            for chip in others:
                result = _load_relocated(data, [chip])(jax.device_put(np.int32(1), chip))
                if result.devices() != {chip} or int(result) != 2:
                    raise ValueError(f"the result on {chip} is wrong")
        except (RuntimeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            print(
                f"podyard: compiling for each chip, since no program moves: {cause}",
                file=sys.stderr,
            )
            return False
        return True

    @stopwatch.timing("compile")
    def for_mesh(
        self,
        name: str,
        mesh: Mesh,
        build: Callable[[], jax.stages.Compiled],
        *,
        shared: bool = True,
    ) -> Executable:
        """A program over a mesh. `build` compiles it, and is called only if no copy is found.

        If it is `shared`, every worker must ask for it, and all get rank 0's copy. On CPU it can be
        loaded on any mesh of the same shape, so a copy that was compiled ahead will do.
        """
        devices, name = list(mesh.devices.flat), f"{name}-{'x'.join(map(str, mesh.axis_sizes))}"
        movable = devices[0].platform == "cpu"
        data = self._obtain(name, [] if movable else devices, build, shared=shared)
        if self._ahead:
            return _not_loaded
        if not data:
            return jax_internals.taking_small_types(build())
        return _load_relocated(data, devices) if movable else _load(data, devices)

    def _obtain(
        self,
        name: str,
        devices: Sequence[jax.Device],
        build: Callable[[], jax.stages.Compiled],
        *,
        shared: bool,
    ) -> bytes:
        """A serialized program: from this host's cache, a peer's or storage, else newly compiled.

        `devices` are those that it is tied to, if any. It is empty if it cannot be serialized.
        """
        gang = self.gang
        tied_to = [(device.id, getattr(device, "coords", None)) for device in devices]
        key = xxhash.xxh3_128_hexdigest(repr((name, tied_to, _platform(gang.local[0]))).encode())
        data = self._read(key)
        # Two compilations of one program can differ, and JAX 0.12's collectives then hang. So a
        # worker drops its own copy unless it is the same as rank 0's.
        if shared and gang.rank and gang.wait_for_key(f"compiled/{name}") != _digest(data):
            data = None
            (self._folder / key).unlink(missing_ok=True)
        # Of a shared program, rank 0's copy is the one that counts.
        storage = None if shared and gang.rank else self._storage
        if data is None:
            data = self._fetch(key) if shared or not devices else None
            data = storage.read(key) if storage and data is None else data
            data = _serialize(build()) if data is None else data
            self._store(key, data)
            if gang.rank == 0:
                # A process that compiles ahead may have written the file meanwhile. Peers will
                # fetch that file, so rank 0 must run it too.
                data = self._read(key) or data
        if shared and gang.rank == 0:
            gang.set_key(f"compiled/{name}", _digest(data))
        if storage and data:
            storage.write(key, data)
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

    def _store(self, key: str, data: bytes) -> None:
        # If the disk is full, the only cost is that a later generation compiles again.
        with contextlib.suppress(OSError):
            if not (self._folder / key).exists():
                for old in sorted(self._folder.iterdir(), key=os.path.getmtime)[:-_FILES_KEPT]:
                    old.unlink()
                atomic.write(self._folder / key, data)


def _is_tpu(device: jax.Device) -> bool:
    return bool(device.platform == "tpu")


def _compiling(traced: jax.stages.Traced, device: jax.Device) -> Callable[[], jax.stages.Compiled]:
    def build() -> jax.stages.Compiled:
        with jax.default_device(device):
            lowered: jax.stages.Lowered = traced.lower()
            return jax_internals.taking_small_types(lowered.compile())

    return build


def _not_loaded(*_: object) -> NoReturn:
    raise RuntimeError("a program that is compiled ahead cannot be called")


def _digest(data: bytes | None) -> str:
    return "none" if data is None else xxhash.xxh3_128_hexdigest(data)


@functools.cache
def _cpu_features() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return ""


def _platform(device: jax.Device) -> tuple[str, ...]:
    """All that an executable must have in common with the host that loads it."""
    features = _cpu_features() if device.platform == "cpu" else ""
    compiler = device.client.platform_version
    if device.platform == "tpu":
        # A TPU that is only described has another kind of client, but the same compiler.
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            compiler = importlib.metadata.version("libtpu")
    versions = jax.__version__, jaxlib.version.__version__, compiler, platform.python_version()
    flags = (os.environ.get(name, "") for name in _VARIABLES)
    options = (str(getattr(jax.config, name, "")) for name in _OPTIONS)
    return *versions, device.device_kind, features, *flags, *options


def _serialize(compiled: jax.stages.Compiled) -> bytes:
    """Empty if the program cannot be used by another process."""
    if jax_internals.has_host_callbacks(compiled):
        return b""  # Its callbacks are addresses in this process.
    try:
        device_ids = jax_internals.device_ids(compiled)
        return pickle.dumps((*serialize_executable.serialize(compiled), device_ids))
    except (ValueError, TypeError, RuntimeError, AttributeError, pickle.PicklingError):
        return b""


def _load(data: bytes, devices: Sequence[jax.Device]) -> Executable:
    """Loads a program on the devices that it was compiled for, or on any one CPU or GPU."""
    if len(devices) == 1 and not _is_tpu(devices[0]):
        return _load_relocated(data, devices)
    stored = _Serialized(*pickle.loads(data))
    loaded: Executable = serialize_executable.deserialize_and_load(
        stored.payload, stored.inputs, stored.outputs, devices[0].client, devices
    )
    return loaded


def _load_relocated(data: bytes, devices: Sequence[jax.Device]) -> Executable:
    return jax_internals.load_on_other_devices(*_Serialized(*pickle.loads(data)), devices)
