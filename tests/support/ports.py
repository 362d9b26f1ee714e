"""Loopback ports that stay free until a test's server has started, and while it restarts.

They are below those of the kernel and of local clusters, and test processes that run side by side
take different ones.
"""

import contextlib
import itertools
import os
import random
import socket

from podyard.access.roster import ROUTE_OFFSET

_FIRST, _LANES = 10_000, 8
_lane = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % _LANES
_own = range(_FIRST + _lane, _FIRST + ROUTE_OFFSET, _LANES)
_in_turn = itertools.cycle(random.SystemRandom().sample(_own, len(_own)))


def free_port():
    """A port that is free, as is the one that a NATS server on it would use for its routes."""
    for port in itertools.islice(_in_turn, len(_own)):
        with contextlib.suppress(OSError):
            for wanted in (port, port + ROUTE_OFFSET):
                socket.create_server(("127.0.0.1", wanted)).close()
            return port
    raise AssertionError(f"no port of {_own} is free")
