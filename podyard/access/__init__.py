"""Who may connect to a cluster, and the NATS configuration that holds them to their roles.

- A *principal* is a name with a key. Its *role* decides which subjects it may use (`roles`).
- The *roster* is the cluster's servers and principals (`roster`).
- The *authority* signs the servers' TLS certificates (`certificates`).

`folder` keeps all of these on disk, and `reload` has running servers take up a change.
"""
