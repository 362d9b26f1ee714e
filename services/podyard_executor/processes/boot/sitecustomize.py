"""Teaches JAX about Podyard in every Python process of a job, with no change to the job's code.

This folder is first on a job's PYTHONPATH. The job may run in any environment, so nothing here
imports Podyard, and JAX is touched only if the job imports it. That is why this file names two of
JAX's private modules itself; every other private name is in `worker/devices/jax_internals.py`.
"""

import functools
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType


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


#: For each module, its patch, and what a job is told if its JAX is too different for that.
_PATCHES = {
    "jax._src.clusters.cluster": (
        _add_cluster,
        "pass PODYARD_WORLD_SIZE and PODYARD_RANK to jax.distributed.initialize() yourself",
    ),
    "jax._src.distributed": (
        _bind_gloo,
        "collectives between CPU hosts need each host's name to resolve to its address",
    ),
}


class _PatchingFinder:
    """An import hook that patches each module in `_PATCHES` as soon as it has been executed."""

    @staticmethod
    def find_spec(
        name: str, path: "Sequence[str] | None", target: object = None
    ) -> "importlib.machinery.ModuleSpec | None":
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


def _run_shadowed() -> None:
    """Run the environment's own sitecustomize, which this file hides, if there is one."""
    others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _PatchingFinder())
_run_shadowed()
