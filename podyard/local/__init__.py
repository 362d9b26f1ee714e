"""A whole cluster on this machine: nats-server, the control services and executors."""
