"""The hosts, what jobs have taken of each, and where another job would fit.

The scheduler plans on a `Fleet`, and layout keeps its ledger in one. Each module imports only from
those listed after it:

- `fleet`: `Fleet` answers the questions of placement, with the help of the next three.
- `placement_policies`: which of the free places a job gets.
- `cheapest_victims`: which jobs would have to go for a job to fit.
- `shortfall`: why a job does not fit.
- `occupancy`: what is taken of every host, and whether a job fits.
- `host_index`: which hosts there are, and which are *eligible* for a job when they are empty.
- `host_load`: what is taken of one host.
- `need`: what one worker of a job needs.

A set of hosts is an integer with one bit for each host. A *share* is what one job holds on one
host. A job's *size* is its number of workers. A host is *usable* if it may take jobs, *idle* if it
also holds none, and *able* if it has room for a worker of the job in question. A *cordoned* host is
usable only for the jobs that are on it.
"""

from podyard_shared.fleet.fleet import Fleet
from podyard_shared.fleet.need import Need
from podyard_shared.fleet.shortfall import Shortfall

__all__ = ["Fleet", "Need", "Shortfall"]
