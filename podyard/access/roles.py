"""What each role may do on the bus.

The server checks no permission on a reply subject, so whoever shares an account with a stream or
a subscriber can have answers written to it. Hence every user, host, sensor, feed and token has
an account to itself, into which only its own subjects are imported. Services, gatekeepers and
admins share the account that holds the streams.
"""

from collections.abc import Mapping
from typing import Any

from podyard_proto import access, subjects
from podyard_proto.access import Principal
from podyard_proto.subjects import ALL_SERVICES, ANY, ROOT
from podyard_shared.bus import bundle_store

Config = dict[str, Any]

CONTROL = "control"
SYSTEM = "system"
GATEKEEPER = "podyard-gatekeeper"

#: What one service alone may publish, besides its own log, lease and snapshots.
_SENT_BY = {
    "scheduler": [
        f"{ROOT}.job.>",
        f"{ROOT}.archive.>",
        f"{bundle_store.PREFIX}.>",
        subjects.ask(ANY, ANY),
        subjects.demand(),
    ],
    "layout": [],
    "membership": [f"{ROOT}.host.>", *(f"{ROOT}.{kind}.>" for kind in subjects.RELAYED)],
    "provisioner": [
        subjects.supply(),
        access.TOKEN_SUBJECT,
        access.RELEASE_SUBJECT,
        *(subjects.command("provisioner", verb) for verb in ("drain", "forget")),
    ],
}
#: The first tokens, after the root, of what comes in from other accounts and goes out to them.
_INBOUND = (
    "cmd",
    "heartbeat",
    "telemetry",
    "thermal",
    "output",
    "relay",
    "bundle",
    "files",
    "join",
)
_OUTBOUND = ("job", "host", *subjects.RELAYED)


def is_service(name: str) -> bool:
    return name in _SENT_BY


def accounts(principals: Mapping[str, Principal]) -> dict[str, Config]:
    """The `accounts` block of the servers' configuration."""
    control: Config = {
        "jetstream": "enabled",
        "users": [],
        "imports": [],
        "exports": [{"service": f"{ROOT}.{first}.>"} for first in _INBOUND]
        + [{"stream": f"{ROOT}.{first}.>"} for first in _OUTBOUND],
    }
    found = {CONTROL: control}
    for name, principal in principals.items():
        account, login = f"{principal.role}-{name}", {"nkey": principal.key}
        match principal.role:
            case "system":
                found[SYSTEM] = {"users": [login]}
            case "admin" | "gatekeeper":
                control["users"].append(login)
            case "service":
                control["users"].append(login | {"permissions": _service(name)})
            case "user":
                found[account] = _user(name, login)
            case "sensor":
                found[account] = _own_account(login, sends=[subjects.thermal(name)])
            case "host":
                found[account] = _host(name, login)
                control["imports"] += [
                    {"service": {"account": account, "subject": subject}}
                    for subject in _answered_by(name)
                ]
            case "token":
                found[account] = _own_account(login, sends=[access.join_subject(name)])
            case "feed":
                found[account] = _feed(name, login)
    return found


def _service(name: str) -> Config:
    own = [f"{ROOT}.log.{name}", f"{ROOT}.lease.{name}"]
    own += [f"{ROOT}.state.{name}.>", f"{ROOT}.leader.{name}.>"]
    others = [f"_INBOX.{other}.>" for other in ALL_SERVICES if other != name]
    return {
        "publish": {
            "allow": [*own, *_SENT_BY[name], "$JS.>", "_INBOX.>", "_R_.>"],
            "deny": ["$JS.API.STREAM.DELETE.*", *others],
        },
        "subscribe": {"allow": [f"{ROOT}.>", f"{subjects.inbox(name)}.>"]},
    }


def _user(name: str, login: Config) -> Config:
    return _own_account(
        login,
        sends=[subjects.command(name, ANY), subjects.files(name, ANY)],
        hears=[f"{ROOT}.{kind}.{name}.*" for kind in ("job", *subjects.RELAYED)],
        never=[subjects.command(name, verb) for verb in subjects.ADMIN_VERBS],
    )


def _feed(name: str, login: Config) -> Config:
    """It may ask which jobs have ended, and the server passes that on as the admin's question."""
    own, admins = (subjects.command(user, "ended") for user in (name, subjects.ADMIN))
    account = _own_account(login, sends=[own])
    account["imports"] = [{"service": {"account": CONTROL, "subject": admins}, "to": own}]
    return account


def _host(name: str, login: Config) -> Config:
    sends = [subjects.heartbeat(name), subjects.telemetry(name), subjects.bundle(name)]
    sends.append(subjects.output(name, ANY, ANY, ANY))
    # A host's answer to a ping never leaves its account. None is needed, because membership acts
    # only when the server says that nobody listens.
    account = _own_account(login, sends, hears=[subjects.desired(name), subjects.ping(name)])
    allowed = account["users"][0]["permissions"]["publish"]["allow"]
    allowed += [subjects.ping(name), "_INBOX.>", "_R_.>"]
    account["users"][0]["permissions"]["subscribe"]["allow"] += _answered_by(name)
    account["exports"] = [{"service": one, "accounts": [CONTROL]} for one in _answered_by(name)]
    for kind in subjects.RELAYED:
        # These subjects name no host, so the server maps them to one that names the sender.
        relay = {"account": CONTROL, "subject": f"{ROOT}.relay.{name}.{kind}.>"}
        account["imports"].append({"service": relay, "to": f"{ROOT}.{kind}.>"})
        allowed.append(f"{ROOT}.{kind}.*.*")
    return account


def _answered_by(host: str) -> list[str]:
    """The requests that reach a host, by way of the services' account."""
    return [subjects.ask(host, ANY), subjects.files(ANY, host)]


def _own_account(
    login: Config, sends: list[str], hears: list[str] | None = None, never: list[str] | None = None
) -> Config:
    """An account for one principal, which imports only the subjects that it sends and hears.

    The imports are what isolates it. The permissions repeat them, so that a mistake gets an error.
    """
    permissions = {
        "publish": {"allow": list(sends), "deny": never or []},
        "subscribe": {"allow": [*(hears or []), "_INBOX.>"]},
    }
    imports = [{"service": {"account": CONTROL, "subject": subject}} for subject in sends]
    imports += [{"stream": {"account": CONTROL, "subject": subject}} for subject in hears or []]
    return {"users": [login | {"permissions": permissions}], "imports": imports}
