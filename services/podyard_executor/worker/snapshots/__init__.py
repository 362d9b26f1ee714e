"""Snapshots: a program's state in host memory, from which the next generation starts.

A snapshot is kept in a *slot*, an anonymous file that the executor holds open, so it outlives its
worker (see `common.snapshot_slots`). A slot is first *filled* with the arrays, and then *sealed*
with a header and a checksum; only a sealed slot counts. While a checkpoint is being written from a
slot, the slot is *pinned*, and nothing may overwrite it.

Devices wait only while the arrays are copied off them (`body`), which is a snapshot's *stall*. The
rest runs behind the next steps. Workers that hold the same arrays are *twins*, and each copies only
its *portion* of them (`shared_portions`). `interval` says when the next snapshot is due.

There are two formats:

    replicated  every worker has the whole state, so any one host's snapshot is enough
    sharded     a worker has only the shards on its devices. Those are its *part* of the snapshot,
                and another host keeps a *copy* of it. A *cut* lists the *holders* of every part of
                one step's snapshot, and a *round* is the gang's taking of one such snapshot

Code outside this package uses `base.Snapshotter` and `formats`, and never asks which it has.
"""
