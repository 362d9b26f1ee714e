"""Looking inside this host's jobs, when the scheduler asks on behalf of their users.

`server` takes the requests. `stacks` collects what a worker's processes are doing, `profiles` has a
worker record JAX's trace, and `commands` runs a user's command beside a worker. None of them stops
a worker, or waits on one that is hung.
"""
