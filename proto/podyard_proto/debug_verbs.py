"""Looking inside a running job: its stacks, a profile, and commands beside a worker.

The user sends a verb to the scheduler, which checks that the job is theirs and asks its hosts on
`subjects.ask`. A profile and a command outlast one request. So each has an id of the user's
choice, a repeated request starts nothing new, and the user asks again until it is done.
"""

from typing import Annotated

from msgspec import Meta

from podyard_proto.base import Count, Message, Name, Value
from podyard_proto.files import Size, Tickets

#: The verb of `subjects.ask` for all of a host's requests here. One subject keeps them in order.
HOST_VERB = "inside"
MOST_PROFILED_STEPS = 1000

Steps = Annotated[int, Meta(ge=1, le=MOST_PROFILED_STEPS)]
Word = Annotated[str, Meta(pattern=r"^[^\x00]*$")]
Words = Annotated[tuple[Word, ...], Meta(min_length=1)]


class Stacks(Message, frozen=True):
    """Answered by `StackGroups`."""

    job_id: Name


class Stack(Value, frozen=True):
    """What one thread is doing."""

    #: `worker`, or the name of a process that the worker started.
    process: str
    thread: str
    #: Outermost first, as `train.py:12 in loss`. A process that is not Python has only its state.
    frames: tuple[str, ...]
    is_main: bool = False
    #: Whether it is one of Podyard's or Python's own threads, in none of the job's code.
    is_background: bool = False


class StackGroup(Stack, frozen=True):
    """A stack, and the ranks that have it."""

    ranks: tuple[Count, ...] = ()


class StackGroups(Message, frozen=True):
    #: The workers' main threads come first, and among those the one that most ranks have.
    groups: tuple[StackGroup, ...]
    #: A line for each rank that gave no stacks, and for groups that did not fit.
    problems: tuple[str, ...] = ()


class Profile(Message, frozen=True):
    """Starts a profile, or asks how far it is. Answered by `Profiled`."""

    job_id: Name
    request_id: Name
    steps: Steps = 3
    #: By default, every rank.
    rank: Count | None = None
    #: The hosts that the first answer named. With these, nothing is started.
    hosts: tuple[Name, ...] = ()


class RankProfile(Message, frozen=True):
    """One worker's part in a profile. It is done once it has a `last_step` or an `error`."""

    host: Name
    rank: Count
    #: The trace has at least these steps whole.
    first_step: int | None = None
    last_step: int | None = None
    error: str = ""
    #: Where the trace is on its host.
    folder: str = ""


class Profiled(Message, frozen=True):
    #: Empty while the job's workers have yet to start.
    ranks: tuple[RankProfile, ...]
    #: For the traces, once every rank is done.
    tickets: Tickets | None = None


class Exec(Message, frozen=True):
    """Starts a command beside a worker, once that is in the log. Answered by `ExecStarted`."""

    job_id: Name
    request_id: Name
    command: Words
    rank: Count = 0


class ExecStarted(Message, frozen=True):
    host: Name


class ReadExec(Message, frozen=True):
    """Answered by `ExecOutput`. A command that nobody has asked about for a minute is killed."""

    job_id: Name
    request_id: Name
    host: Name
    #: How many bytes of each stream have been received. The host drops those.
    stdout: Size = 0
    stderr: Size = 0
    kill: bool = False


class ExecOutput(Message, frozen=True):
    stdout: bytes = b""
    stderr: bytes = b""
    #: Comes with the last of the output. As in a shell, a signal gives 128 plus its number.
    exit_code: int | None = None
    #: Why Podyard killed the command, if it did.
    reason: str = ""


class HostStacks(Message, frozen=True):
    """A host's answer to `Stacks`."""

    #: `None` while the job is only loading there.
    rank: Count | None
    stacks: tuple[Stack, ...]


HostRequest = Stacks | Profile | Exec | ReadExec
