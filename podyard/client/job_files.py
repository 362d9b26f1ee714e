"""Listing and reading a job's outputs or checkpoint, through the hosts that can reach them."""

import asyncio
import collections
import os
import re
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import NamedTuple, Self, TypeVar

import msgspec
import xxhash

from podyard.client.connection import Connection
from podyard.errors import PodyardError
from podyard_proto import files, limits, records, subjects
from podyard_proto.base import Message, Value
from podyard_proto.parsing import InvalidInput, format_duration, suggest
from podyard_proto.replies import Refused
from podyard_shared import bus, outputs

M = TypeVar("M", bound=Message)
IssueTickets = Callable[[], Awaitable[files.Tickets]]

#: The most chunks that are asked for at once. On a slow link it is fewer, so that a chunk takes no
#: longer than `_SLOW_S` and the server's pings, which wait behind the chunks, still come in time.
_WINDOW = 12
_SLOW_S = 1.0
_FIRST_PATIENCE_S = 5.0
_HEADER_BYTES = len(files.DATA_MARK) + 8


class JobFile(Value, frozen=True, omit_defaults=True):
    path: str
    size: int
    #: As its host recorded it. The files of a checkpoint have none.
    sha256: str = ""


class _Place(NamedTuple):
    """Where a file is read: with which ticket, and at which path in that ticket's folder."""

    name: str
    host: str
    path: str


class JobFiles:
    """The outputs of one job, or its checkpoint, as they were when they were listed.

    A request is repeated for as long as the client's `timeout`, with new tickets if need be, so
    reading outlasts the restart of a host or of the bus.
    """

    def __init__(self, connection: Connection, issue: IssueTickets) -> None:
        self._connection, self._issue = connection, issue
        self._tickets = files.Tickets("", ())
        self._renewing = asyncio.Lock()
        self._places: dict[str, _Place] = {}
        #: How many requests may be under way at once.
        self.window = 2
        #: By path, in order.
        self.files: dict[str, JobFile] = {}
        #: A line for each file that the job made and that was not kept.
        self.left_out: list[str] = []
        #: A line for each part that was kept, but cannot be had.
        self.missing: list[str] = []

    @classmethod
    async def open(cls, connection: Connection, job_id: str, checkpoint: bool, best: bool) -> Self:
        request = files.Fetch(job_id, checkpoint or best, best)
        self = cls(connection, lambda: connection.request("fetch", request, files.Tickets))
        await self._list(self._list_folders if request.checkpoint else self._list_outputs)
        if best and not self._tickets.best:
            raise PodyardError("the scheduler is too old to give the best checkpoint; upgrade it")
        return self

    @classmethod
    async def of_folders(cls, connection: Connection, issue: IssueTickets) -> Self:
        """All that is in the folders for which `issue` gives tickets, as if they were one."""
        self = cls(connection, issue)
        return await self._list(self._list_folders)

    async def _list(self, list_files: Callable[[], Awaitable[None]]) -> Self:
        self._tickets = await self._issue()
        self.missing += self._tickets.missing
        await list_files()
        return self

    def under(self, path: str | None) -> list[JobFile]:
        """The file at a path, or those in the folder there. Raises `InvalidInput` for none."""
        wanted = os.path.normpath(path or ".")
        if wanted == ".":
            return list(self.files.values())
        # A file on which the ranks differ is asked for by the name that the job gave it.
        by_rank = re.compile(rf"((generation-\d+/)?rank-\d+/)?{re.escape(wanted)}(/|\Z)")
        chosen = [file for name, file in self.files.items() if by_rank.match(name)]
        if not (chosen or self.missing):
            left_out = [line for line in self.left_out if f": {wanted} (" in line]
            hint = f"it was left out on {left_out[0]}" if left_out else "it has none at all"
            if self.files and not left_out:
                hint = suggest(wanted, list(self.files)[: limits.LISTED_OUTPUTS])
            raise InvalidInput(f"the job has no file {wanted!r}; {hint}")
        return chosen

    async def read(self, path: str, start: int = 0) -> AsyncGenerator[bytes]:
        """A file's bytes from `start` on, in chunks whose checksums have been checked."""
        file, place = self.files[path], self._places[path]
        offsets = collections.deque(range(start, file.size, limits.CHUNK_BYTES))
        asked = collections.deque[tuple[int, asyncio.Task[bytes]]]()
        try:
            while offsets or asked:
                while offsets and len(asked) < self.window:
                    size = min(limits.CHUNK_BYTES, file.size - offsets[0])
                    chunk = self._chunk(place, offsets.popleft(), size)
                    asked.append((size, asyncio.create_task(chunk)))
                data = await asked[0][1]
                if len(data) != asked.popleft()[0]:
                    raise PodyardError(f"{path} has changed in storage; try again", "conflict")
                yield data
        finally:
            await bus.cancel(*(task for _, task in asked))

    async def has(self, path: str, offset: int, data: bytes) -> bool:
        """Whether the file has these bytes there. Only a checksum travels."""
        place = self._places[path]
        request = files.SumFile("", place.path, offset, len(data))
        answer = _decode(await self._ask(place, request), files.Checksum)
        return answer.xxh3 == xxhash.xxh3_64_hexdigest(data)

    async def _list_outputs(self) -> None:
        lists, hosts = {}, {ticket.name: ticket.host for ticket in self._tickets.tickets}
        for name, host in hosts.items():
            try:
                data = await self._whole(_Place(name, host, f"{name}.json"))
                lists[name] = records.decode_stored(data, files.OutputList, f"{name}.json")
            except records.UnreadableLog as error:
                self.missing.append(str(error))
            else:
                self.left_out += (f"rank {lists[name].rank}: {one}" for one in lists[name].left_out)
        for path, (name, file) in outputs.merge(lists).items():
            place = _Place(name, hosts[name], f"{name}/{file.path}")
            self._add(JobFile(path, file.size, file.sha256), place)

    async def _list_folders(self) -> None:
        for ticket in self._tickets.tickets:
            folder = _Place(ticket.name, ticket.host, "")
            cursor: int | None = 0
            while cursor is not None:
                page = _decode(await self._ask(folder, files.ListFiles("", cursor)), files.FilePage)
                for path, size in page.files.items():
                    shown = f"{ticket.name}/{path}" if ticket.name else path
                    self._add(JobFile(shown, size), folder._replace(path=path))
                cursor = page.cursor
        self.files = dict(sorted(self.files.items()))

    def _add(self, file: JobFile, place: _Place) -> None:
        # A job can write to its own storage, so no name that comes from there is trusted.
        if not (outputs.is_plain_path(file.path) and outputs.is_plain_path(place.path)):
            self.missing.append(f"{file.path!r} is refused: it is not a path inside a folder")
        elif file.path not in self.files:
            self.files[file.path], self._places[file.path] = file, place

    async def _whole(self, place: _Place) -> bytes:
        data = b""
        while len(data) % limits.CHUNK_BYTES == 0 and len(data) < limits.OUTPUT_LIST_BYTES:
            if not (chunk := await self._chunk(place, len(data), limits.CHUNK_BYTES)):
                break
            data += chunk
        return data

    async def _chunk(self, place: _Place, offset: int, size: int) -> bytes:
        began = time.monotonic()
        reply = await self._ask(place, files.ReadFile("", place.path, offset, size))
        if time.monotonic() - began > _SLOW_S:
            self.window = max(1, self.window // 2)
        elif size == limits.CHUNK_BYTES or self.window < _WINDOW // 2:
            self.window = min(_WINDOW, self.window + 1)
        return reply[_HEADER_BYTES:]

    async def _ask(
        self, place: _Place, request: files.ListFiles | files.ReadFile | files.SumFile
    ) -> bytes:
        """The reply of a host, to a request that is yet to be given its token."""
        connection, patience = self._connection, _FIRST_PATIENCE_S
        deadline = time.monotonic() + connection.timeout
        while True:
            tickets = self._tickets
            named = [ticket for ticket in tickets.tickets if ticket.name == place.name]
            ticket = min(named, key=lambda ticket: ticket.host != place.host, default=None)
            refusal = Refused("conflict", "; ".join(tickets.missing))
            if ticket:
                data = bus.encode(msgspec.structs.replace(request, token=ticket.token))
                subject = subjects.files(connection.user, ticket.host)
                try:
                    reply = await (await connection.bus()).request(subject, data, timeout=patience)
                    if (refusal_or_none := _refusal(reply.data, request)) is None:
                        return reply.data
                    refusal = refusal_or_none
                except bus.BUS_ERRORS:
                    refusal = Refused("conflict", f"{ticket.host} does not answer")
                    self.window, patience = 1, patience * 2
            if refusal.code not in ("conflict", "unavailable"):
                raise PodyardError(refusal.message, refusal.code)
            if time.monotonic() > deadline:
                waited = format_duration(connection.timeout)
                raise PodyardError(f"nothing could be read for {waited}: {refusal.message}")
            await asyncio.sleep(0.2)
            if refusal.code == "conflict":
                await self._renew(tickets)

    async def _renew(self, stale: files.Tickets) -> None:
        async with self._renewing:
            if self._tickets is stale:
                tickets = await self._issue()
                if tickets.folder != stale.folder:
                    raise PodyardError("the job has a newer checkpoint; try again", "conflict")
                self._tickets = tickets


def _refusal(reply: bytes, request: Message) -> Refused | None:
    """Why a reply is not the answer to the request; `None` if it is."""
    if reply.startswith(files.DATA_MARK):
        checksum = xxhash.xxh3_64_digest(memoryview(reply)[_HEADER_BYTES:])
        is_whole = checksum == reply[len(files.DATA_MARK) : _HEADER_BYTES]
        return None if is_whole else Refused("unavailable", "a chunk was damaged on its way")
    try:
        return msgspec.json.decode(reply, type=Refused)
    except (msgspec.DecodeError, UnicodeDecodeError):
        is_due = not isinstance(request, files.ReadFile)
        return None if is_due else Refused("unavailable", "the reply cannot be read")


def _decode(data: bytes, kind: type[M]) -> M:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise PodyardError(f"the reply cannot be read: {error}", "unreadable") from None
