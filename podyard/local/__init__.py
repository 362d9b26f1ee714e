"""A whole cluster on this machine: nats-server, the control services and executors.

- The cluster's *shape* is what `podyard up` was asked for. Its *plan* is the processes that follow
  from that (`planning`). The cluster's *folder* holds both, with its logs and data (`folder`).
- The *supervisor* is the process that starts the plan's processes, and restarts them
  (`supervisor`). `processes` finds them again and ends them.
- A *temporary* cluster is made for one `podyard run` (`temporary`).

`cluster` brings it all up and down, and `nats_server` finds the server's program.
"""
