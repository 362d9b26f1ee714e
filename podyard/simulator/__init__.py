"""`podyard simulate`: replays a trace through the real scheduler and layout cores.

- A *trace* is a list of jobs, each with its time of submission, run time and size. A *fault trace*
  says when nodes are down (`traces`, which reads CSV with `tables`).
- A *workload log* is a trace as another scheduler wrote it (`workload_logs`).
- A *pool* is the simulated cluster, and a *node* is the part of it that fails together (`pools`).
- A *replay* runs a trace on a pool in simulated time (`engine`), and gives an *outcome* for each
  job (`results`, drawn by `plots`).
"""

from podyard.simulator.engine import simulate
from podyard.simulator.pools import Pool
from podyard.simulator.results import Outcome, Result
from podyard.simulator.traces import Fault, TraceJob, from_history, read_faults, read_trace
from podyard.simulator.workload_logs import Skipped

__all__ = [
    "Fault",
    "Outcome",
    "Pool",
    "Result",
    "Skipped",
    "TraceJob",
    "from_history",
    "read_faults",
    "read_trace",
    "simulate",
]
