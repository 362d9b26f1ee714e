"""Teaches JAX about Podyard in every Python process of a job, with no change to the job's code.

This folder is first on a job's PYTHONPATH. The job may run in any environment, so nothing here
imports Podyard, and JAX is touched only if the job imports it. That is why this file names some of
JAX's private modules itself; every other private name is in `worker/devices/jax_internals.py`.
"""

import functools
import importlib.machinery
import importlib.util
import os
import sys
import time
from collections.abc import Sequence
from types import FunctionType, ModuleType, SimpleNamespace

#: Each import of a command's process, after the changes to its environment since the one before.
podyard_journal: "list[tuple[str, dict[str, str | None]]]" = []
_MOST_IMPORTS = 50_000
_MOST_CACHED_BYTES = 2**30
#: The cache is tested from here on. With it, a restarted script under JAX 0.5 corrupted its heap.
_OLDEST_CACHING_JAX = (0, 10)
_COORDINATOR_WAIT_S = 60


def _add_cluster(module: ModuleType) -> None:
    """Let a bare `jax.distributed.initialize()` detect Podyard, and take its rank from there."""
    members = {
        "name": "podyard",
        "is_env_present": lambda: "PODYARD_RANK" in os.environ,
        "get_coordinator_address": lambda **_: os.environ["JAX_COORDINATOR_ADDRESS"],
        "get_process_count": lambda: int(os.environ["PODYARD_WORLD_SIZE"]),
        "get_process_id": lambda: int(os.environ["PODYARD_RANK"]),
    }
    # JAX registers each subclass. Ours comes first, as JAX's own are not yet imported.
    type("PodyardCluster", (module.ClusterEnv,), members)


def _bind_gloo(module: ModuleType) -> None:
    """Make Gloo listen on the host's address, and not on whatever its name resolves to."""
    # In older releases, such as 0.5, jaxlib's extension module has another name.
    jaxlib = getattr(module, "_jax", None) or module.xla_extension
    if make := getattr(jaxlib, "make_gloo_tcp_collectives", None):
        address = os.environ.get("PODYARD_ADDRESS")
        jaxlib.make_gloo_tcp_collectives = functools.partial(make, hostname=address)


def _wait_for_coordinator(module: ModuleType) -> None:
    """Call rank 0 only once it listens, since a refusal would cost a second of gRPC's back-off."""
    jaxlib = getattr(module, "_jax", None) or module.xla_extension
    make = jaxlib.get_distributed_runtime_client

    def wait_and_make(address: str, *more: object, **named: object) -> object:
        import socket

        _leave_note("joined")
        host, _, port = address.rpartition(":")
        deadline = time.monotonic() + _COORDINATOR_WAIT_S
        while address == os.environ.get("JAX_COORDINATOR_ADDRESS") and time.monotonic() < deadline:
            try:
                socket.create_connection((host.strip("[]"), int(port)), timeout=1).close()
                break
            except (ConnectionError, socket.timeout):  # noqa: UP041
                time.sleep(0.003)
            except OSError:
                break
        return make(address, *more, **named)

    jaxlib.get_distributed_runtime_client = wait_and_make


def _join_gang(module: ModuleType) -> None:
    _bind_gloo(module)
    _wait_for_coordinator(module)


def _note_if_alone(module: ModuleType) -> None:
    """Let the executor know if a worker opens its devices as process 0 of 1."""
    usual = module._init_backend

    def init_and_note(platform: str) -> object:
        backend = usual(platform)
        if platform == os.environ.get("JAX_PLATFORMS", "").partition(",")[0]:
            is_alone = backend.device_count() == backend.local_device_count()
            _leave_note("alone" if is_alone else "joined")
        return backend

    module._init_backend = init_and_note  # type: ignore[attr-defined]


def _leave_note(name: str) -> None:
    folder = os.environ.get("PODYARD_NOTES")
    if folder and os.path.isdir(folder):
        with open(os.path.join(folder, name), "w"):
            pass


def _cache_on_every_rank(module: ModuleType) -> None:
    """Let every process write all its programs to the host's own cache. JAX lets only process 0."""
    usual = module._cache_write
    as_process_0 = SimpleNamespace(global_state=SimpleNamespace(process_id=0))

    def write(key: str, seconds: float, *more: object, **named: object) -> object:
        folder = module.config.compilation_cache_dir.value or ""
        if os.path.basename(os.path.dirname(folder)) != "jax-cache":
            return usual(key, seconds, *more, **named)  # The job has a cache of its own.
        version = sys.modules["jax"].__version_info__
        if version < _OLDEST_CACHING_JAX:
            return None
        if sum(entry.stat().st_size for entry in os.scandir(folder)) > _MOST_CACHED_BYTES:
            return None
        names = {**vars(module), "distributed": as_process_0}
        seconds = max(seconds, module.config.persistent_cache_min_compile_time_secs.value)
        return FunctionType(usual.__code__, names, None, usual.__defaults__)(
            key, seconds, *more, **named
        )

    _ = module.config.compilation_cache_dir, module.config.persistent_cache_min_compile_time_secs
    module._cache_write = write  # type: ignore[attr-defined]


#: For each module, its patch, and what a job is told if its JAX is too different for that.
_PATCHES = {
    "jax._src.clusters.cluster": (
        _add_cluster,
        "pass PODYARD_WORLD_SIZE and PODYARD_RANK to jax.distributed.initialize() yourself",
    ),
    "jax._src.distributed": (
        _join_gang,
        "collectives between CPU hosts need each host's name to resolve to its address",
    ),
    "jax._src.xla_bridge": (_note_if_alone, "workers that fail to join each other go unnoticed"),
    "jax._src.compiler": (_cache_on_every_rank, "only process 0 keeps its compiled programs"),
}


_environment = dict(os.environ) if "PODYARD_LINK" in os.environ else None
# The encoded variables can be compared a hundred times faster than `os.environ` itself.
_encoded = dict(getattr(os.environ, "_data", {}))


def _note_import(name: str) -> None:
    global _environment, _encoded
    if _environment is not None and len(podyard_journal) < _MOST_IMPORTS:
        changes = {}
        if getattr(os.environ, "_data", None) != _encoded:
            before, _environment = _environment, dict(os.environ)
            _encoded = dict(getattr(os.environ, "_data", {}))
            keys = {*before, *_environment}
            changes = {k: _environment.get(k) for k in keys if _environment.get(k) != before.get(k)}
        podyard_journal.append((name, changes))


class _PatchingFinder:
    """An import hook that patches each module in `_PATCHES` as soon as it has been executed."""

    @staticmethod
    def find_spec(
        name: str, path: "Sequence[str] | None", target: object = None
    ) -> "importlib.machinery.ModuleSpec | None":
        _note_import(name)
        if name not in _PATCHES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                patch, otherwise = _PATCHES[name]
                try:
                    patch(module)
                except AttributeError:
                    print(f"podyard: with this version of JAX, {otherwise}", file=sys.stderr)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _answer_for_stacks() -> None:
    """Install `stack_dumps`, which is loaded by its path since Podyard may not be importable."""
    path = os.path.join(os.path.dirname(os.path.dirname(__file__)), "stack_dumps.py")
    spec = importlib.util.spec_from_file_location("podyard_stack_dumps", path)
    if spec and spec.loader and "PODYARD_STACKS" in os.environ:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        module.install()


class _HostFinder:
    """The last resort for `import podyard`, in an environment that does not have it: the host's."""

    @staticmethod
    def find_spec(
        name: str, path: "Sequence[str] | None", target: object = None
    ) -> "importlib.machinery.ModuleSpec | None":
        # These have compiled parts, so the host's serve only the same version of Python.
        is_needed = name in ("msgspec", "psutil", "xxhash") and "podyard_executor" in sys.modules
        if path is None and (is_needed or name.partition("_")[0] == "podyard"):
            folders = filter(None, os.environ.get("PODYARD_PATH", "").split(os.pathsep))
            return importlib.machinery.PathFinder.find_spec(name, list(folders))
        return None


def _run_shadowed() -> None:
    """Run the environment's own sitecustomize, which this file hides, if there is one."""
    others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_answer_for_stacks()
sys.meta_path.insert(0, _PatchingFinder())
sys.meta_path.append(_HostFinder())
_run_shadowed()
