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
from typing import Any


def _add_cluster(module: Any) -> None:
    """A bare `jax.distributed.initialize()` takes its rank only from a cluster that it detects."""
    members = {
        "name": "podyard",
        "is_env_present": lambda: "PODYARD_RANK" in os.environ,
        "get_coordinator_address": lambda **_: os.environ["JAX_COORDINATOR_ADDRESS"],
        "get_process_count": lambda: int(os.environ["PODYARD_WORLD_SIZE"]),
        "get_process_id": lambda: int(os.environ["PODYARD_RANK"]),
    }
    # It registers itself, and comes before JAX's own detectors, which are not yet imported.
    type("PodyardCluster", (module.ClusterEnv,), members)


def _bind_gloo(module: Any) -> None:
    """Gloo would listen on whatever the host's name resolves to."""
    if make := getattr(module._jax, "make_gloo_tcp_collectives", None):
        address = os.environ.get("PODYARD_ADDRESS")
        module._jax.make_gloo_tcp_collectives = functools.partial(make, hostname=address)


_PATCHES = {"jax._src.clusters.cluster": _add_cluster, "jax._src.distributed": _bind_gloo}


class _Finder:
    @staticmethod
    def find_spec(name: str, path: "Sequence[str] | None", target: object = None) -> Any:
        if name not in _PATCHES:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                try:
                    _PATCHES[name](module)
                except AttributeError as error:
                    print(f"podyard: this JAX is not supported: {error}", file=sys.stderr)

            spec.loader.exec_module = execute_and_patch
        return spec


def _run_shadowed() -> None:
    """The environment's own sitecustomize, if it has one, still runs."""
    others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _Finder())
_run_shadowed()
