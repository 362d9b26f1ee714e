"""Snapshots: a program's state in host memory, from which the next generation starts.

A snapshot is kept in a *slot*, an anonymous file that the executor holds open, so it outlives its
worker (see `common.slots`). A slot is first *filled* with the arrays, and then *sealed* with a
header and a checksum; only a sealed slot counts. While a checkpoint is being written from a slot,
the slot is *pinned*, and nothing may overwrite it.

There are two formats:

    replicated  every worker has the whole state, so any one host's snapshot is enough
    sharded     a worker has only the shards on its devices. Those are its *part* of the snapshot,
                and another host keeps a *copy* of it. A *cut* lists the *holders* of every part of
                one step's snapshot, and a *round* is the gang's taking of one such snapshot

Code outside this package uses `base.Snapshotter` and `formats`, and never asks which it has.
"""
