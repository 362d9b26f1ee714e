"""The socket between the executor and a template or one of its children."""

import socket
import threading
from collections.abc import Iterator
from typing import BinaryIO

from podyard_executor.common import protocol
from podyard_executor.common.protocol import Order
from podyard_proto.base import Message


class Channel:
    """This process's end of a socket to the executor. Any thread may send on it."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lines: BinaryIO = connection.makefile("rb")
        self._lock = threading.Lock()

    def send(self, message: Message) -> None:
        with self._lock:
            self._connection.sendall(protocol.encode(message))

    def orders(self) -> Iterator[Order]:
        """Each order as it comes, until the executor closes its end."""
        return (protocol.decode_order(line) for line in self._lines if line.strip())
