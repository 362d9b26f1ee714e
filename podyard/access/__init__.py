"""Who may connect to a cluster, and the NATS configuration that holds them to their roles."""
