"""The rules by which a cluster's access list changes.

Each function takes a list and returns the next, or raises `InvalidInput` with the reason for a
refusal. None reads a clock or touches the bus, and none sets the revision.
"""

import base64
import binascii
import itertools
from collections.abc import Callable

import msgspec
import nkeys
from msgspec.structs import replace

from podyard.access import roles
from podyard_proto import limits, subjects
from podyard_proto.access import AccessList, Allowance, Join, MakeToken, Principal, Sync
from podyard_proto.parsing import InvalidInput
from podyard_shared.wording import counted

#: A copy of the list that is older than this many revocations could bring a key back.
REVOKED_KEPT = 2000
#: The list travels as one message, and revocations must always fit in it.
_LIST_BYTES = limits.MESSAGE_BYTES * 3 // 4
#: A pod's name leaves room for its hosts' numbers.
_POD_CHARS = 58


def merge(listed: AccessList, copy: Sync) -> AccessList:
    """Take up what an admin added and revoked. A name that is taken keeps the key that it has."""
    revoked = tuple(dict.fromkeys((*listed.revoked, *copy.revoked)))
    gone = set(revoked)
    listed = replace(
        _without(listed, lambda one: one.key in gone and one.role not in ("system", "gatekeeper")),
        revoked=revoked[-REVOKED_KEPT:],
    )
    for name, one in copy.principals.items():
        # Tokens and their hosts come only from the gatekeepers, which may have dropped them since.
        if not one.pod and one.key not in gone and not _is_taken(listed, name):
            listed = _add(listed, name, one)
    return listed


def token_name(key: str) -> str:
    return f"token-{key[-12:].lower()}"


def make_token(listed: AccessList, request: MakeToken, now: float) -> AccessList:
    if len(request.pod) > _POD_CHARS:
        raise InvalidInput(f"a pod's name has at most {_POD_CHARS} characters")
    if holder_of(listed, request.key) == token_name(request.key):
        return listed
    allowance = Allowance(request.hosts, now + request.valid_for_s)
    token = Principal("token", request.key, request.pod, allowance)
    return _add(listed, token_name(request.key), token)


def join(listed: AccessList, name_of_token: str, request: Join, now: float) -> AccessList:
    token = listed.principals.get(name_of_token)
    if not (token and token.allowance and token.pod) or token.allowance.expires_at <= now:
        raise InvalidInput("the token has expired; `podyard access token` makes a new one")
    if request.pod not in (None, token.pod):
        raise InvalidInput(f"the token is for the pod {token.pod}, not for {request.pod}")
    host = Principal("host", request.key, token.pod)
    if host in listed.principals.values():
        return listed  # The host is asking again, because it missed the answer.
    allowance = token.allowance
    if allowance.used >= allowance.hosts:
        raise InvalidInput(f"the token is used up: it was for {counted(allowance.hosts, 'host')}")
    numbered = (f"{token.pod}-{number}" for number in itertools.count())
    name = request.name or next(name for name in numbered if not _is_taken(listed, name))
    if not name.startswith(f"{token.pod}-"):
        raise InvalidInput(f"the token is for hosts named {token.pod}-..., not for {name}")
    used = replace(token, allowance=replace(allowance, used=allowance.used + 1))
    return _add(replace(listed, principals=listed.principals | {name_of_token: used}), name, host)


def release_pod(listed: AccessList, pod: str) -> AccessList:
    return _without(listed, lambda one: one.pod == pod)


def expire(listed: AccessList, now: float) -> AccessList:
    """A token that is used up stays until now, so that its holder hears why it is refused."""
    return _without(listed, lambda one: bool(one.allowance and one.allowance.expires_at <= now))


def holder_of(listed: AccessList, key: str) -> str | None:
    return next((name for name, one in listed.principals.items() if one.key == key), None)


def _add(listed: AccessList, name: str, principal: Principal) -> AccessList:
    """A server does not start with a malformed key, or one that two have, so none gets past."""
    subjects.token(name, "name")
    if _is_taken(listed, name):
        raise InvalidInput(f"the name {name} is taken; to give it a new key, revoke it first")
    if not _is_well_formed(principal.key):
        raise InvalidInput(f"the key for {name} is not a user's nkey")
    if holder_of(listed, principal.key) or principal.key in listed.revoked:
        raise InvalidInput(f"the key for {name} is in use, or was revoked")
    if principal.role == "service" and not roles.is_service(name):
        raise InvalidInput(f"there is no service named {name}")
    principals = listed.principals | {name: principal}
    if len(msgspec.json.encode(principals)) > _LIST_BYTES:
        raise InvalidInput(f"the access list is full, with {len(listed.principals):,} names")
    return replace(listed, principals=principals)


def _without(listed: AccessList, leaves: Callable[[Principal], bool]) -> AccessList:
    kept = {name: one for name, one in listed.principals.items() if not leaves(one)}
    return replace(listed, principals=kept)


def _is_taken(listed: AccessList, name: str) -> bool:
    # Some file systems take Alice and alice for one folder.
    return name in listed.principals or name.lower() in map(str.lower, listed.principals)


def _is_well_formed(key: str) -> bool:
    """An nkey is a byte for its kind, 32 bytes, and their CRC-16."""
    raw = base64.b32decode(key)
    return raw[0] == nkeys.PREFIX_BYTE_USER and raw[-2:] == _crc(raw[:-2])


def _crc(data: bytes) -> bytes:
    return binascii.crc_hqx(data, 0).to_bytes(2, "little")
