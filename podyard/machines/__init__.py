"""Setting up the machines of a secured cluster, with one command for each.

`control` is the machine with NATS and the services, and `host` one that joins with a token. Either
runs in the foreground, or as one of the `units` that `systemd` installs.
"""
