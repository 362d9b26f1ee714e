"""The socket on which a command's script reaches its executor.

Descriptors do not survive every way of starting Python, such as `uv run`. So the script connects
by an address in its environment, proves itself with the secret beside it, and is passed the slots.
"""

import asyncio
import contextlib
import hmac
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import msgspec

from podyard_executor.common import protocol, script_files
from podyard_executor.common.protocol import Attach
from podyard_proto.limits import CHILD_MESSAGE_BYTES

_GREETING_S = 5.0
#: How long the rest of a script's messages may take, once its command has ended.
_DRAIN_S = 1.0

OnScript = Callable[[Attach, asyncio.StreamReader, asyncio.StreamWriter], Coroutine[Any, Any, None]]


class LinkServer:
    """Lets one script at a time attach to one worker. Use it with `async with`."""

    def __init__(self, slots: Callable[[], Sequence[int]], on_script: OnScript) -> None:
        """`on_script` runs for as long as a script is attached."""
        self._slots, self._on_script = slots, on_script
        self._secret, name = secrets.token_hex(16), f"podyard-{secrets.token_hex(8)}"
        is_linux = sys.platform == "linux"
        self._address = f"\0{name}" if is_linux else os.path.join(tempfile.gettempdir(), name)
        self._attached: asyncio.Task[None] | None = None
        #: What the command needs in its environment.
        self.variables = {
            script_files.LINK_VARIABLE: script_files.link_text(self._address, self._secret)
        }

    async def __aenter__(self) -> "LinkServer":
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(self._address)
        self._socket.listen()
        self._socket.setblocking(False)
        self._accepting = asyncio.create_task(self._accept())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._socket.close()
        if not self._address.startswith("\0"):
            os.unlink(self._address)
        if self._attached:
            await asyncio.wait([self._attached], timeout=_DRAIN_S)
            self._attached.cancel()

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            connection, _ = await loop.sock_accept(self._socket)
            with connection, contextlib.suppress(OSError, msgspec.DecodeError):
                async with asyncio.timeout(_GREETING_S):
                    attach = protocol.decode_child_message(await loop.sock_recv(connection, 4096))
                is_free = self._attached is None or self._attached.done()
                if is_free and isinstance(attach, Attach) and self._knows_secret(attach):
                    socket.send_fds(connection, [b"A"], self._slots())
                    streams = await asyncio.open_unix_connection(
                        sock=connection.dup(), limit=CHILD_MESSAGE_BYTES
                    )
                    self._attached = asyncio.create_task(self._on_script(attach, *streams))

    def _knows_secret(self, attach: Attach) -> bool:
        return hmac.compare_digest(attach.secret.encode(), self._secret.encode())
