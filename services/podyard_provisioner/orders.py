"""What the core asks of providers, and what it hears back. None of it is stored."""

from typing import Literal

from podyard_proto.base import Message, Value
from podyard_shared.settings.provision import PodSource

#: After a `passing` fault, nobody knows whether the call took effect.
Failure = Literal["stock_out", "quota", "regional_quota", "refused", "passing"]
#: `waiting` is for capacity, and costs nothing. A `dead` pod will never work again.
Condition = Literal["waiting", "running", "dead", "deleting"]

#: Every order is answered within this time, if only by a passing fault.
TIMEOUT_S = 300.0


class ProviderError(Exception):
    """A call failed. The message is shown to users, and `failure` says what follows from it."""

    def __init__(self, failure: Failure, message: str) -> None:
        super().__init__(message)
        self.failure = failure


class Site(Value, frozen=True, cache_hash=True):
    """One zone of one source. A source with no zones has one site, whose zone is empty."""

    source: str
    settings: PodSource
    zone: str

    @property
    def key(self) -> str:
        return f"{self.source}/{self.zone}"

    def __str__(self) -> str:
        return f"{self.source} in {self.zone}" if self.zone else self.source


class ListedPod(Value, frozen=True):
    """One pod in a provider's list."""

    name: str
    #: The labels that it was made with.
    owner: str
    source: str = ""
    state: Condition = "running"
    detail: str = ""
    #: Set for a dead pod that was never made.
    failure: Failure | None = None
    pids: tuple[int, ...] = ()


class Create(Message, frozen=True):
    """Make the pod, unless it exists."""

    site: Site
    pod: str
    owner: str


class Delete(Message, frozen=True):
    """Begin to delete the pod, if it exists."""

    site: Site
    pod: str


class Survey(Message, frozen=True):
    """List all the site's pods that have an owner's label, in every state."""

    site: Site


class Revoke(Message, frozen=True):
    """Withdraw the pod's token and its hosts' keys."""

    site: Site
    pod: str


Order = Create | Delete | Survey | Revoke


class Answer(Message, frozen=True):
    """What came of an order."""

    order: Order
    found: tuple[ListedPod, ...] = ()
    failure: Failure | None = None
    detail: str = ""
