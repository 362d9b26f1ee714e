"""Answers to the clients' requests `hosts`, `cordon`, `drain`, `undrain` and `forget`."""

from podyard_membership import liveness
from podyard_membership.context import TurnContext
from podyard_membership.state import State
from podyard_proto import membership as events
from podyard_proto import subjects
from podyard_proto.base import Message
from podyard_proto.host_verbs import Cordon, Drain, Forget, HostList, Hosts, HostStatus, Undrain
from podyard_proto.parsing import suggest
from podyard_proto.replies import Refused
from podyard_shared.paging import by_position, fill_page
from podyard_shared.shell.core import Command

VERBS: dict[str, type[Message]] = {
    "hosts": Hosts,
    "cordon": Cordon,
    "drain": Drain,
    "undrain": Undrain,
    "forget": Forget,
}

_PAGE = 250


def answer(context: TurnContext, command: Command) -> Message:
    state, request = context.state, command.request
    if isinstance(request, Hosts):
        page = fill_page(by_position(sorted(state.hosts), request.cursor), max_items=_PAGE)
        return HostList(tuple(_status(state, name) for name in page.items), page.cursor)
    assert isinstance(request, Cordon | Drain | Undrain | Forget)
    # A server with the accounts of an earlier release lets any user send the newer verbs.
    if isinstance(request, Cordon) and command.user != subjects.ADMIN:
        return Refused("invalid", f"only an admin may cordon a host, as the user {subjects.ADMIN}")
    if isinstance(request, Forget) and command.user not in (subjects.ADMIN, "provisioner"):
        return Refused("invalid", "only an admin can forget a host")
    if (host := state.hosts.get(request.host)) is None:
        hint = suggest(request.host, sorted(state.hosts)[:_PAGE])[:300]
        return Refused("not_found", f"there is no host {request.host}; {hint}")
    if isinstance(request, Forget):
        if host.state != "lost" or host.jobs:
            return Refused("invalid", "only a lost host with no jobs can be forgotten")
        last = _status(state, request.host)
        liveness.forget(context, request.host)
        return last
    if isinstance(request, Cordon):
        if not host.cordon:
            reason = f"cordoned by {request.by or command.user}"
            context.emit(events.HostCordoned(request.host, reason))
    elif isinstance(request, Drain):
        # A drain replaces a quarantine, which might otherwise end by itself and free the host.
        if not (host.held and host.held.hold == "draining"):
            context.emit(events.HostHeld(request.host, "draining", f"drained by {command.user}"))
        for job_id in _status(state, request.host).not_resumable:
            text = f"{request.host} was drained; this command is not `resumable`, so it starts over"
            context.warn(state.jobs[job_id], "restart", text)
    else:
        if host.held:
            context.emit(events.HostHeld(request.host, None, f"undrained by {command.user}"))
        if host.cordon:
            context.emit(events.HostCordoned(request.host, ""))
    liveness.update_state(context, host)
    return _status(state, request.host)


def _status(state: State, name: str) -> HostStatus:
    host = state.hosts[name]
    # A host that only copies another's snapshots is doing nothing that it must finish.
    jobs = sorted(job_id for job_id in host.jobs if not state.jobs[job_id].keepers.get(name))
    not_resumable = tuple(j for j in jobs if not state.jobs[j].can_resume)
    reason = host.reason or host.cordon
    return HostStatus(
        name, host.state, reason, host.info, tuple(jobs), not_resumable, bool(host.cordon)
    )
