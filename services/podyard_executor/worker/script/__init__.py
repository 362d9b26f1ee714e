"""A command that keeps its own loop: `podyard.report` and `podyard.CheckpointManager`.

A *script* is the Python process of a command that uses either. It runs in the job's environment,
with any JAX, and Podyard sees it only in those calls. Its *link* is its connection to the executor,
over which it gets the same slots and orders as a program's worker, and sends the same reports.

    manager           `podyard.CheckpointManager`: Orbax's, with snapshots between its writes
    script_snapshots  the manager's snapshots: the one that a generation starts from, and new ones
    votes             how a gang agrees on the `save` at which it snapshots or stops
    snapshot_format   what a snapshot holds of a `save`: a table of contents, and arrays
    restoring         from those to what Orbax's `restore` would have given
    writing           from those to a step in Orbax's layout, with no script running
    iterators         when a Grain iterator's position holds for another number of workers
    commit_fence      keeps a replaced host from committing a step
    executor_link     the connection, and `podyard.report`; it needs no JAX
    step_log          from calls of `report` to progress and history
    template          imports what the script did last time, and forks its next start
"""
