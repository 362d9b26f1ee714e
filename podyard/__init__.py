"""Elastic JAX training on shared TPU, GPU and CPU hosts.

Workers import this package too, so each name is loaded only when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from podyard.checkpoint_loading import load
    from podyard.client import AsyncClient, Client
    from podyard.errors import PodyardError
    from podyard_executor.worker.script.executor_link import report
    from podyard_executor.worker.script.manager import CheckpointManager
    from podyard_proto.parsing import InvalidInput
    from podyard_scheduler.forecast.rule_of_thumb import QueueState, adjust_eta
    from podyard_shared.current_job import job
    from podyard_shared.programs import Every, Map, Mean, Pipeline, Run, Step, Stream, Train

__all__ = [
    "AsyncClient",
    "CheckpointManager",
    "Client",
    "Every",
    "InvalidInput",
    "Map",
    "Mean",
    "Pipeline",
    "PodyardError",
    "QueueState",
    "Run",
    "Step",
    "Stream",
    "Train",
    "adjust_eta",
    "job",
    "load",
    "report",
]

_HOMES = {
    "AsyncClient": "podyard.client",
    "CheckpointManager": "podyard_executor.worker.script.manager",
    "Client": "podyard.client",
    "Every": "podyard_shared.programs",
    "InvalidInput": "podyard_proto.parsing",
    "Map": "podyard_shared.programs",
    "Mean": "podyard_shared.programs",
    "Pipeline": "podyard_shared.programs",
    "PodyardError": "podyard.errors",
    "QueueState": "podyard_scheduler.forecast.rule_of_thumb",
    "Run": "podyard_shared.programs",
    "Step": "podyard_shared.programs",
    "Stream": "podyard_shared.programs",
    "Train": "podyard_shared.programs",
    "adjust_eta": "podyard_scheduler.forecast.rule_of_thumb",
    "job": "podyard_shared.current_job",
    "load": "podyard.checkpoint_loading",
    "report": "podyard_executor.worker.script.executor_link",
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("podyard")
    if name not in _HOMES:
        raise AttributeError(f"module 'podyard' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted(_HOMES)
