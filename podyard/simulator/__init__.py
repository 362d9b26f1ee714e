"""Replays a trace through the real scheduler and layout cores."""

from podyard.simulator.engine import simulate
from podyard.simulator.pools import Pool
from podyard.simulator.results import Outcome, Result
from podyard.simulator.traces import Fault, TraceJob, from_history, read_faults, read_trace

__all__ = [
    "Fault",
    "Outcome",
    "Pool",
    "Result",
    "TraceJob",
    "from_history",
    "read_faults",
    "read_trace",
    "simulate",
]
