"""The membership service's verbs."""

from podyard_proto.base import Count, Message, Name
from podyard_proto.inventory import HostInfo
from podyard_proto.states import HostState


class Hosts(Message, frozen=True):
    """Answered by a `HostList`, by name, a page at a time."""

    cursor: Count = 0


class Drain(Message, frozen=True):
    """Answered by a `HostStatus`, as is `Undrain`, which also lifts any other hold."""

    host: Name


class Cordon(Message, frozen=True):
    """Give a host no new jobs, and let its own finish. Answered by a `HostStatus`.

    Only the user `admin` may send it, so any other admin takes that name and gives their own here.
    """

    host: Name
    by: Name | None = None


class Undrain(Message, frozen=True):
    host: Name


class Forget(Message, frozen=True):
    """Take a lost host off the map at once. Answered by its last `HostStatus`."""

    host: Name


class HostStatus(Message, frozen=True):
    host: Name
    state: HostState
    reason: str
    info: HostInfo
    #: The jobs that hold chips on it. A draining host with none can be switched off.
    jobs: tuple[Name, ...]
    #: Those of them that are commands and not `resumable`, and so start over if they are moved.
    not_resumable: tuple[Name, ...] = ()
    #: It takes no new jobs, even while it is `ready`.
    cordoned: bool = False

    @property
    def shown_state(self) -> str:
        return "cordoned" if self.cordoned and self.state == "ready" else self.state


class HostList(Message, frozen=True):
    hosts: tuple[HostStatus, ...]
    cursor: Count | None = None
