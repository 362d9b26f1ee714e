"""What tests share: real servers and clusters, and ways to wait for them."""

from support.cluster import PODYARD, Cluster, is_gone, podyard, write_files
from support.nats import NatsServer
from support.ports import free_port
from support.waiting import eventually, wait_until

__all__ = [
    "PODYARD",
    "Cluster",
    "NatsServer",
    "eventually",
    "free_port",
    "is_gone",
    "podyard",
    "wait_until",
    "write_files",
]
