"""Who may connect to a cluster, and the NATS configuration that holds them to their roles.

- A *principal* is a name with a key. Its *role* decides which subjects it may use (`roles`).
- The *roster* is the cluster's servers and principals (`roster`).
- The *authority* signs the servers' TLS certificates (`certificates`).
- The *access list* is the cluster's own record of its principals. A *gatekeeper* beside each server
  keeps it, by the rules of `admission`, and puts it in force there (`server_folder`, `reload`).
- A *token* is a principal whose only right is to ask a gatekeeper for a host's key.

`folder` is the admin's copy of all this, and `syncing` brings it and the cluster into step.
"""
