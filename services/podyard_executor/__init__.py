"""The executor: the agent on each host, which runs that host's share of every job.

Membership sends it the host's whole *desired state*, which has one *assignment* for each job. The
executor makes the host match that, and its *heartbeats* say what is really there. It never imports
JAX, because a chip has one owner, and that must be a worker.

The executor's own process runs these. Each imports only those below it:

- `agent`: the main loop, with desired state in and heartbeats out.
- `job`: one job on this host, with its worker, its checkpoints and its output.
- `workspace`: the code and packages that a job needs before it starts.
- `hardware`: finding the host's chips, and reading their health.
- `processes`: starting and ending trees of processes.
- `common`: what the executor and its child processes both use.

Two packages run in child processes, and only they import JAX: `worker` runs a user's program, and
each of the `tools` answers one question.
"""
