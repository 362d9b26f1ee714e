"""A job's outputs and checkpoint as files, and how a user reads them with no access to storage.

The user sends the verb `fetch`. The scheduler checks that the job is theirs, finds hosts that can
read its folders, and has each issue a *ticket* for one folder and that user. The user then reads
from those hosts on `subjects.files`, so no service carries the bytes.
"""

from typing import Annotated

from msgspec import Meta

from podyard_proto import limits
from podyard_proto.base import Count, Digest, Message, Name, Path, Value

Size = Annotated[int, Meta(ge=0, le=2**62)]
#: The first byte of the reply to a `ReadFile`. The XXH3 of the data follows in 8 bytes, and then
#: the data. A user chooses both the data and the reply's subject, so it must never be valid JSON.
DATA_MARK = b"\0"


class OutputFile(Value, frozen=True):
    #: From the job's working folder, with slashes.
    path: Path
    size: Size
    sha256: Digest


class OutputList(Value, frozen=True):
    """All that one host has kept of a job. It is stored as NAME.json, beside the folder NAME."""

    format: int
    #: Of the host's last worker.
    rank: Count
    generation: Count
    #: In order of path.
    files: tuple[OutputFile, ...]
    #: A line for each file that was not kept, with the reason.
    left_out: tuple[str, ...] = ()


class KeptOutputs(Value, frozen=True):
    """The start of an `OutputList`, which is small enough for a heartbeat."""

    name: Name
    rank: Count
    generation: Count
    files: tuple[OutputFile, ...]
    #: Whether the list has more files than these.
    more: bool = False
    #: What was left out, as a warning for the status.
    left_out: str = ""


class Fetch(Message, frozen=True):
    """Answered by `Tickets` for the job's outputs, or for its newest checkpoint."""

    job_id: Name
    checkpoint: bool = False
    #: With `checkpoint`, the one that `keep_best` kept in place of the newest.
    best: bool = False


class Ticket(Value, frozen=True):
    host: Name
    token: str
    #: For outputs, the name of an `OutputList`. For a checkpoint, the subfolder into which the
    #: files belong, if any.
    name: str = ""


class Tickets(Message, frozen=True):
    #: Where the files are stored.
    folder: str
    tickets: tuple[Ticket, ...]
    #: A line for each part that no host can read.
    missing: tuple[str, ...] = ()
    #: Whether they are for the best checkpoint. A scheduler that predates `Fetch.best` ignores it.
    best: bool = False


class OpenFolder(Message, frozen=True):
    """From the scheduler to a host, on `subjects.ask`; answered by a `FolderOpened`."""

    user: Name
    folder: Path
    #: A file that the folder must have. With none, it must not be empty.
    having: str = ""
    #: Those of the job's variables that say how to reach its storage.
    env: dict[str, str] = {}


class FolderOpened(Message, frozen=True):
    token: str


class ListFiles(Message, frozen=True):
    """Answered by a `FilePage`. A ticket that the host no longer knows is a `conflict`."""

    token: str
    cursor: Count = 0


class FilePage(Message, frozen=True):
    #: The size of each file, by path.
    files: dict[str, Size]
    #: For the next page; `None` on the last.
    cursor: Count | None = None


class ReadFile(Message, frozen=True):
    """Answered by bytes, as `DATA_MARK` says. Fewer than were asked for mean the file's end."""

    token: str
    path: Path
    offset: Size = 0
    size: Annotated[int, Meta(ge=1, le=limits.CHUNK_BYTES)] = limits.CHUNK_BYTES


class SumFile(Message, frozen=True):
    """Answered by a `Checksum` of the range, so that what was fetched before need not be again."""

    token: str
    path: Path
    offset: Size
    size: Annotated[int, Meta(ge=1, le=limits.SUMMED_BYTES)]


class Checksum(Message, frozen=True):
    #: 64 bits, in hex.
    xxh3: str
