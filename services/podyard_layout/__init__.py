"""The layout service: it knows the hosts, and alone commits who holds each chip.

- The *map* is every host with its place, its health and its heat. `inventory` makes one host's
  entry, and `host_sync` keeps all of them up to date.
- The *ledger* is the stored state: the map, and each job's *holding* of shares (`ledger`). A share
  that a job has lost is *releasing* until its host confirms that it is free.
- A *placement* is an allocation that layout has committed, with its rank order and mesh (`meshes`).
- A *zone* is a set of hosts that are cooled together. Its *heat* is cool, warm, critical or unknown
  (`heat_levels`).
- A *move* gives a running job other hosts. Layout proposes it, and the scheduler decides. Moves
  open a box for a waiting job (`defragmentation`) or leave a warm zone (`heat_moves`), both within
  `move_rules`.

`core` makes the decisions and `service` hands it to the shell. `views` shows the state, and
`emulation` makes up pods for local clusters and the simulator.
"""
