"""Who may connect to a secured cluster, and the requests that change it.

Gatekeepers answer them: one runs beside each NATS server. No message here holds a secret, since
whoever asks makes the key and sends only its public half.
"""

from typing import Annotated, Literal

from msgspec import Meta

from podyard_proto.base import Count, Message, Name, Value
from podyard_proto.subjects import ROOT, token

Role = Literal[
    "user", "admin", "host", "sensor", "feed", "service", "system", "gatekeeper", "token"
]
PublicKey = Annotated[str, Meta(pattern=r"^U[A-Z2-7]{55}$(?!\n)", description="a user's nkey")]

MAX_TOKEN_HOSTS = 4096
MAX_TOKEN_S = 30 * 86400

LIST_STREAM = "PODYARD_ACCESS"
LIST_SUBJECT = f"{ROOT}.access-list"
#: Only admins and gatekeepers may send the first. The provisioner may send the other two.
SYNC_SUBJECT = f"{ROOT}.access.sync"
TOKEN_SUBJECT = f"{ROOT}.access.token"
RELEASE_SUBJECT = f"{ROOT}.access.release"


def join_subject(token_name: str) -> str:
    """The one subject on which the holder of a token may publish."""
    return f"{ROOT}.join.{token(token_name, 'token name')}"


def catch_up_subject(server: str) -> str:
    """Where one server's gatekeeper is asked to put the newest list in force."""
    return f"{ROOT}.gatekeeper.{token(server, 'server name')}"


class Allowance(Value, frozen=True):
    """What a token is good for."""

    hosts: Count
    expires_at: float
    #: How many hosts have joined with it.
    used: Count = 0


class Principal(Value, frozen=True, omit_defaults=True):
    """A user, host, sensor, service or token that may connect."""

    role: Role
    #: The public half of its nkey.
    key: PublicKey
    #: Of a token, and of each host that joined with one.
    pod: Name | None = None
    allowance: Allowance | None = None


class AccessList(Value, frozen=True):
    """All who may connect. Of two lists, the one with the higher revision is the newer."""

    revision: int
    principals: dict[Name, Principal]
    #: Keys that were revoked, oldest first, so that a stale copy of the list cannot bring one back.
    revoked: tuple[PublicKey, ...] = ()


class Sync(Message, frozen=True):
    """Merge an admin's copy into the cluster's list. Answered by `Synced`."""

    principals: dict[Name, Principal]
    revoked: tuple[PublicKey, ...] = ()


class Synced(Message, frozen=True):
    list: AccessList
    #: By address, why the list is not yet in force on a server.
    behind: dict[str, str]


class MakeToken(Message, frozen=True):
    """Let hosts of a pod join with this key. Answered by `TokenMade`."""

    key: PublicKey
    pod: Name
    hosts: Annotated[int, Meta(ge=1, le=MAX_TOKEN_HOSTS)]
    valid_for_s: Annotated[float, Meta(gt=0, le=MAX_TOKEN_S)]


class TokenMade(Message, frozen=True):
    name: Name
    expires_at: float
    url: str
    #: The certificate of the cluster's authority, in PEM form.
    authority: str


class ReleasePod(Message, frozen=True):
    """Withdraw a pod's tokens, and the keys of the hosts that joined with them."""

    pod: Name


class PodReleased(Message, frozen=True):
    names: tuple[Name, ...]


class Join(Message, frozen=True):
    """Make this key a host's. Answered by `Joined`; a repeat gets the same answer."""

    key: PublicKey
    #: The pod that the host believes it is in.
    pod: Name | None = None
    #: It must be the pod's name, a dash and more. By default it ends in the first free number.
    name: Name | None = None


class Joined(Message, frozen=True):
    name: Name
    pod: Name
