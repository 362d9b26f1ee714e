"""Every subject and stream. A name that would alter a subject is refused here."""

import re
from typing import Literal

from podyard_proto.base import NAME_PATTERN, NAME_RULE
from podyard_proto.parsing import InvalidInput

#: Every cluster runs these. The provisioner is optional, and no other service reads its log.
RequiredService = Literal["scheduler", "layout", "membership"]
Service = Literal[RequiredService, "provisioner"]
SERVICES: tuple[RequiredService, ...] = ("scheduler", "layout", "membership")
ALL_SERVICES: tuple[Service, ...] = (*SERVICES, "provisioner")

ROOT = "podyard.v1"
OUTPUT_STREAM = "PODYARD_OUTPUT"
ARCHIVE_STREAM = "PODYARD_ARCHIVE"
STATE_STREAM = "PODYARD_STATE"
BUNDLE_BUCKET = "podyard_bundles"
BUNDLE_STREAM = f"OBJ_{BUNDLE_BUCKET}"


class Wildcard(str):
    """Stands for any name. It is a type of its own so that no user's text can be one."""


ANY = Wildcard("*")

#: The scheduler answers every verb that is not listed here.
ANSWERED_BY: dict[str, Service] = {
    "hosts": "membership",
    "cordon": "membership",
    "drain": "membership",
    "undrain": "membership",
    "forget": "membership",
    "map": "layout",
}

#: The user who sees and controls every job. The server lets any admin act under this name.
ADMIN = "admin"
#: The server lets only admins send these.
ADMIN_VERBS = ("cordon", "drain", "undrain", "forget")
#: What hosts tell a job's user, as ROOT.KIND.USER.JOB.
RELAYED = ("progress", "partitions")

_is_name = re.compile(NAME_PATTERN).match


def token(name: str, what: str) -> str:
    if isinstance(name, Wildcard) or _is_name(name):
        return name
    raise InvalidInput(f"the {what} {name[:80]!r} is not allowed: use {NAME_RULE}")


def command(user: str, verb: str) -> str:
    return f"{ROOT}.cmd.{token(user, 'user name')}.{token(verb, 'verb')}"


def all_commands() -> str:
    return f"{ROOT}.cmd.>"


def inbox(user: str) -> str:
    return f"_INBOX.{token(user, 'user name')}"


def job(user: str, job_id: str) -> str:
    """A job's status, at each change of state or generation."""
    return f"{ROOT}.job.{token(user, 'user name')}.{token(job_id, 'job id')}"


def progress(user: str, job_id: str) -> str:
    return f"{ROOT}.progress.{token(user, 'user name')}.{token(job_id, 'job id')}"


def partitions(user: str, job_id: str) -> str:
    """Each worker's partitions and their states."""
    return f"{ROOT}.partitions.{token(user, 'user name')}.{token(job_id, 'job id')}"


def relay(host: str) -> str:
    """Where a secured server puts a host's `RELAYED` messages, for membership to check."""
    return f"{ROOT}.relay.{token(host, 'host name')}.*.*.*"


def bundle(host: str) -> str:
    """Where a host asks for the code of its jobs."""
    return f"{ROOT}.bundle.{token(host, 'host name')}"


def output(host: str, user: str, job_id: str, kind: Literal["lines", "metrics"] | Wildcard) -> str:
    """What a job's workers printed or measured; stored in `OUTPUT_STREAM`."""
    names = token(host, "host name"), token(user, "user name"), token(job_id, "job id")
    return f"{ROOT}.output.{'.'.join(names)}.{kind}"


def archived(user: str, job_id: str) -> str:
    """What is kept of a job that has ended; stored in `ARCHIVE_STREAM`."""
    return f"{ROOT}.archive.{token(user, 'user name')}.{token(job_id, 'job id')}"


def log(service: Service) -> str:
    return f"{ROOT}.log.{service}"


def log_stream(service: Service) -> str:
    return f"PODYARD_{service.upper()}"


def lease(service: Service) -> str:
    """Records with no events, by which a leader keeps its place. They share its log's stream."""
    return f"{ROOT}.lease.{service}"


def stored(service: Service) -> str:
    """The server repeats each record here, with its sequence, once it is stored."""
    return f"{ROOT}.stored.{service}.*"


def leader(service: Service, writer: str) -> str:
    """The server itself answers "no responders" here once that run of the service is gone."""
    return f"{ROOT}.leader.{service}.{token(writer, 'writer')}"


def state(service: Service, kind: Literal["head", "chunk"] | Wildcard) -> str:
    """A snapshot of a service's state; stored in `STATE_STREAM`."""
    return f"{ROOT}.state.{service}.{kind}"


def restoring() -> str:
    """Holds a message, in `STATE_STREAM`, from the start of a restore to its end."""
    return f"{ROOT}.state.restoring"


def demand() -> str:
    """What the scheduler reports to the provisioner."""
    return f"{ROOT}.provision.demand"


def supply() -> str:
    """What the provisioner reports to the scheduler."""
    return f"{ROOT}.provision.supply"


def heartbeat(host: str) -> str:
    return f"{ROOT}.heartbeat.{token(host, 'host name')}"


def desired(host: str) -> str:
    return f"{ROOT}.host.{token(host, 'host name')}.desired"


def ping(host: str) -> str:
    """The server itself answers "no responders" here once the host's executor is gone."""
    return f"{ROOT}.host.{token(host, 'host name')}.ping"


def ask(host: str, verb: str) -> str:
    """Where the scheduler asks a host for something on a user's behalf. Nobody else may."""
    return f"{ROOT}.ask.{token(host, 'host name')}.{token(verb, 'verb')}"


def files(user: str, host: str) -> str:
    """Where a user reads files from a host, with a ticket."""
    return f"{ROOT}.files.{token(user, 'user name')}.{token(host, 'host name')}"


def telemetry(host: str) -> str:
    return f"{ROOT}.telemetry.{token(host, 'host name')}"


def thermal(zone: str) -> str:
    return f"{ROOT}.thermal.{token(zone, 'zone name')}"
