"""How a checkpoint's lead has another host write a share of it.

The lead's writer sends a request to the peer's executor. About once a second the peer then sends a
line on how things stand, and the lead answers with an empty one. So each side notices when the
other has gone. The peer keeps its snapshot, and does not exit, until the lead hangs up.
"""

import asyncio
import contextlib
import socket
import threading
from concurrent.futures import Future

import msgspec

from podyard_executor.common.peers import PeerRequest
from podyard_executor.common.protocol import Context, ShareRequest
from podyard_proto.hosts import Peer

_SILENCE_S = 20.0
_INTERVAL_S = 1.0
_LINE_BYTES = 4096
#: Any other line is the reason why the share was not written.
_WORKING, _WRITTEN = b"working\n", b"written\n"


class Helper:
    """The lead's line to one peer that writes a share."""

    def __init__(self, context: Context, peer: Peer, share: ShareRequest) -> None:
        self._request = PeerRequest(context.job_id, context.token, stop=0, share=share)
        self._peer = peer
        #: Why the peer did not write its share; empty if it did.
        self.failure: Future[str] = Future()
        # The thread ends with the writer's process, which hangs up.
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        try:
            cause = self._talk()
        except OSError as error:
            cause = str(error)
        if not self.failure.done():
            self.failure.set_result(cause)

    def _talk(self) -> str:
        address = self._peer.address, self._peer.port
        with socket.create_connection(address, _SILENCE_S) as connection:
            connection.sendall(msgspec.json.encode(self._request) + b"\n")
            lines = connection.makefile("rb")
            while (line := lines.readline(_LINE_BYTES)) in (_WORKING, _WRITTEN):
                if line == _WRITTEN and not self.failure.done():
                    self.failure.set_result("")
                connection.sendall(b"\n")
        return line.decode(errors="replace").strip() if line.endswith(b"\n") else "it hung up"


async def report(
    failure: asyncio.Future[str], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """Tell the lead how a share stands, until it has failed or the lead has gone."""
    with contextlib.suppress(OSError, ValueError):
        while not (failure.done() and failure.result()):
            is_written = failure.done()
            writer.write(_WRITTEN if is_written else _WORKING)
            if not await asyncio.wait_for(reader.readline(), _SILENCE_S):
                return
            if not is_written:
                await asyncio.wait([failure], timeout=_INTERVAL_S)
                continue
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(reader.read(1), _INTERVAL_S)
                return
        writer.write(" ".join(failure.result().split()).encode()[: _LINE_BYTES - 1] + b"\n")
