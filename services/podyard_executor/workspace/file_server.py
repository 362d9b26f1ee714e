"""Serving stored outputs and checkpoints to their owners, who may have no access to storage.

The scheduler says which user may read which folder, and the bus proves who asks.
"""

import asyncio
import contextlib
import os
import secrets
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

import msgspec
import xxhash
from nats.aio.client import Client
from nats.aio.msg import Msg

from podyard_proto import files, limits, subjects
from podyard_proto.base import Message
from podyard_proto.parsing import InvalidInput
from podyard_proto.replies import Refused
from podyard_shared import bus, storage
from podyard_shared.outputs import is_plain_path
from podyard_shared.paging import fill_page
from podyard_shared.shell.intake import MALFORMED, reply_address
from podyard_shared.storage.local import LocalLocation

_THREADS = 8
#: Replies share the connection with heartbeats, which must never wait behind many megabytes.
_AT_ONCE = 32
_TICKETS = 4096
_TICKET_S = 3600.0
_PAGE_FILES = 5000

_Request = files.ListFiles | files.ReadFile | files.SumFile


class _Grant(NamedTuple):
    user: str
    folder: storage.Location
    expires: float


class FileServer:
    """Issues tickets for the scheduler, and answers the users who hold them."""

    def __init__(self, client: Client, host: str) -> None:
        self._client, self._host = client, host
        self._grants: OrderedDict[str, _Grant] = OrderedDict()
        self._threads = ThreadPoolExecutor(_THREADS)
        self._answering: set[asyncio.Task[None]] = set()

    async def serve(self) -> None:
        heard = subjects.ask(self._host, "open"), subjects.files(subjects.ANY, self._host)
        subscriptions = [await self._client.subscribe(s, cb=self._on_request) for s in heard]
        try:
            await asyncio.Event().wait()
        finally:
            for subscription in subscriptions:
                with contextlib.suppress(*bus.BUS_ERRORS):
                    await subscription.unsubscribe()
            await bus.cancel(*self._answering)
            self._threads.shutdown(wait=False, cancel_futures=True)

    async def _on_request(self, message: Msg) -> None:
        if not (reply_to := reply_address(message)):
            return
        if len(self._answering) >= _AT_ONCE:
            await bus.send(self._client, reply_to, Refused("unavailable", f"{self._host} is busy"))
            return
        task = asyncio.create_task(self._reply(message, reply_to))
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)

    async def _reply(self, message: Msg, reply_to: str) -> None:
        try:
            answer = await self._answer(message)
        except (*MALFORMED, InvalidInput) as error:
            answer = Refused("invalid", str(error)[:500])
        except (FileNotFoundError, PermissionError) as error:
            answer = Refused("not_found", f"{self._host}: {error}")
        except OSError as error:
            answer = Refused("unavailable", f"{self._host}: {error}")
        if isinstance(answer, Message):
            await bus.send(self._client, reply_to, answer)
        elif self._client.is_connected:
            with contextlib.suppress(*bus.BUS_ERRORS):  # With no answer, the user asks again.
                await self._client.publish(reply_to, answer)

    async def _answer(self, message: Msg) -> Message | bytes:
        loop = asyncio.get_running_loop()
        if message.subject == subjects.ask(self._host, "open"):
            order = msgspec.json.decode(message.data, type=files.OpenFolder)
            folder = await loop.run_in_executor(self._threads, _open, order)
            token = secrets.token_hex(16)
            self._grants[token] = _Grant(order.user, folder, time.monotonic() + _TICKET_S)
            if len(self._grants) > _TICKETS:
                self._grants.popitem(last=False)
            return files.FolderOpened(token)
        request: _Request = msgspec.json.decode(message.data, type=_Request)
        grant, user = self._grants.get(request.token), message.subject.split(".")[-2]
        if grant is None or grant.user != user or grant.expires < time.monotonic():
            return Refused("conflict", f"{self._host} has no such ticket for {user[:80]}")
        return await loop.run_in_executor(self._threads, _read, grant.folder, request)


def _open(order: files.OpenFolder) -> storage.Location:
    folder = storage.locate(order.folder, {**os.environ, **order.env})
    if isinstance(folder, LocalLocation) and folder.path.is_symlink():
        raise PermissionError(f"{folder} is a link")
    if not (_file(folder, order.having).is_file() if order.having else folder.children()):
        raise FileNotFoundError(f"there is no {folder / order.having}")
    return folder


def _read(folder: storage.Location, request: _Request) -> Message | bytes:
    if isinstance(request, files.ListFiles):
        page = fill_page(
            enumerate(islice(folder.files(), request.cursor, None), request.cursor + 1),
            max_items=_PAGE_FILES,
            max_size=limits.CHUNK_BYTES,
            size_of=lambda file: len(ascii(file)),
        )
        sizes = {path.encode(errors="replace").decode(): size for path, size in page.items}
        return files.FilePage(sizes, page.cursor)
    data = _file(folder, request.path).read(request.offset, request.offset + request.size)
    if isinstance(request, files.SumFile):
        return files.Checksum(xxhash.xxh3_64_hexdigest(data))
    return b"".join((files.DATA_MARK, xxhash.xxh3_64_digest(data), data))


def _file(folder: storage.Location, path: str) -> storage.Location:
    """A file of the folder. A path that leads anywhere else is refused."""
    if not is_plain_path(path):
        raise InvalidInput(f"{path[:200]!r} is not a path inside the folder")
    if isinstance(folder, LocalLocation):
        inside = os.path.join(os.path.realpath(folder.path), path)
        if os.path.realpath(inside) != inside:
            raise PermissionError(f"{path[:200]!r} is a link, or is behind one")
    return folder / path
