"""What tests share: real servers and clusters, and ways to wait for them."""

from support.nats import NatsServer
from support.waiting import eventually, free_port, wait_until

__all__ = ["NatsServer", "eventually", "free_port", "wait_until"]
