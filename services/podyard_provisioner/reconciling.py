"""Keeping the providers' pods and the log's pods the same.

A pod is deleted only while its provider's list shows it with this cluster's label, and forgotten
only once a whole list, begun after its last call had ended, does not.
"""

import re

import msgspec

from podyard_proto import provisioner as events
from podyard_proto.base import NAME_PATTERN
from podyard_provisioner import zones
from podyard_provisioner.context import TurnContext
from podyard_provisioner.orders import (
    TIMEOUT_S,
    Answer,
    Create,
    Delete,
    Failure,
    Revoke,
    Site,
    Survey,
)
from podyard_provisioner.state import Pod

#: How often a site is surveyed: while a pod there is changing or in trouble, and otherwise.
_WATCHFUL_S = 5.0
_QUIET_S = 30.0
#: The pause before a call about a pod is repeated.
_RETRY_S = 5.0
_CREATE_TRIES = 5
#: A provider's list may take this long to show a new pod.
_LIST_LAG_S = 60.0
#: An order that has had no answer for this long is taken for lost.
_LOST_S = TIMEOUT_S + 30
_is_name = re.compile(NAME_PATTERN).match


def hear(context: TurnContext, answer: Answer) -> None:
    order = answer.order
    if isinstance(order, Survey):
        _surveyed(context, order.site, answer)
    elif pod := context.state.pods.get(order.pod):
        watch = context.watches[pod.name]
        watch.called_at, watch.answered_at, watch.trouble = None, context.now, answer.detail
        context.sites[pod.site].is_urgent |= not answer.failure
        if isinstance(order, Create):
            _created(context, pod, answer)
        elif isinstance(order, Revoke):
            watch.is_revoked = not answer.failure


def _created(context: TurnContext, pod: Pod, answer: Answer) -> None:
    watch = context.watches[pod.name]
    if answer.failure is None:
        context.emit(events.PodAccepted(pod.name, context.now))
        return
    watch.faults += 1
    is_final = answer.failure != "passing" or watch.faults >= _CREATE_TRIES
    # A call can fail though the pod was made. If there is a sign of it, its hosts decide.
    if is_final and pod.state == "requested":
        _refuse(context, pod, answer.failure, answer.detail)
    elif is_final:
        context.emit(events.PodAccepted(pod.name, context.now))


def _refuse(context: TurnContext, pod: Pod, failure: Failure, detail: str) -> None:
    context.leave(pod, "refused", zones.block(context, pod.site, failure, detail))


def _surveyed(context: TurnContext, site: Site, answer: Answer) -> None:
    state, watch = context.state, context.sites[site]
    watch.called_at, watch.answered_at = None, context.now
    watch.trouble = answer.detail if answer.failure else ""
    if answer.failure:
        return
    ours = {found.name: found for found in answer.found if found.owner == state.owner}
    watch.foreign = tuple(found.name for found in answer.found if found.name not in ours)
    for name, found in ours.items():
        # Sources that share a zone see each other's pods, and each takes up its own.
        is_for_here = found.source == site.source or found.source not in context.sources
        if name not in state.pods and is_for_here and _is_name(name):
            source = found.source if _is_name(found.source) else site.source
            settings = msgspec.to_builtins(site.settings)
            reason = "it has this cluster's label, but was not in the log"
            context.emit(
                events.PodRequested(name, source, site.zone, settings, reason, context.now, True)
            )
    for pod in state.pods.values():
        if pod.site == site:
            seen = context.watches[pod.name]
            seen.found = ours.get(pod.name)
            seen.is_absent = seen.found is None and pod.name in watch.settled


def follow_provider(context: TurnContext, pod: Pod) -> None:
    """Act on what the newest list says of a pod that is not leaving."""
    watch, view = context.watches[pod.name], context.view(pod)
    found = watch.found
    if found and found.failure:
        if not view.is_alive:
            _refuse(context, pod, found.failure, found.detail)
    elif found and found.state in ("dead", "deleting"):
        what = "preempted" if pod.site.settings.spot else "ended"
        context.leave(pod, "preempted", f"it was {what} ({found.detail or found.state})")
    elif found and found.state == "running" and pod.state == "requested":
        context.emit(events.PodJoining(pod.name, pod.reason, context.now))
    elif watch.is_absent and not view.is_alive:
        if pod.state != "requested":
            context.leave(pod, "preempted", "its provider no longer has it")
        elif context.is_past(pod.accepted_at or 0, _LIST_LAG_S):
            _refuse(context, pod, "refused", "the request was taken, but no pod came of it")


def finish_leaving(context: TurnContext, pod: Pod) -> None:
    """Delete a pod that is leaving and drained, then shut its hosts out, then close its record."""
    watch = context.watches[pod.name]
    if context.is_deleted(pod) and not watch.is_revoked:
        _call(context, pod, Revoke(pod.site, pod.name), is_first=not watch.trouble)
    elif watch.is_absent:
        context.emit(events.PodReturned(pod.name, pod.reason, context.now))
        del context.watches[pod.name]
    elif watch.found and watch.found.state != "deleting":
        _call(context, pod, Delete(pod.site, pod.name), is_first=watch.answered_at < pod.since)


def ask_providers(context: TurnContext) -> None:
    """Order the pods that no provider has accepted yet, and the surveys that are due."""
    by_site: dict[Site, list[Pod]] = {
        site: [] for source in context.sources for site in context.sites_of(source)
    }
    for pod in context.state.pods.values():
        by_site.setdefault(pod.site, []).append(pod)
        if _is_unconfirmed(pod):
            _call(context, pod, Create(pod.site, pod.name, context.state.owner))
    for site in context.sites.keys() - by_site.keys():
        del context.sites[site]
    for site, pods in by_site.items():
        _survey_if_due(context, site, pods)


def _is_unconfirmed(pod: Pod) -> bool:
    return pod.accepted_at is None and pod.state in ("requested", "joining")


def _is_calling(context: TurnContext, called_at: float | None) -> bool:
    return called_at is not None and not context.is_past(called_at, _LOST_S)


def _call(
    context: TurnContext, pod: Pod, order: Create | Delete | Revoke, is_first: bool = False
) -> None:
    watch = context.watches[pod.name]
    is_due = is_first or context.is_past(watch.answered_at, _RETRY_S)
    if is_due and not _is_calling(context, watch.called_at):
        watch.called_at = context.now
        context.turn.orders.append(order)


def _survey_if_due(context: TurnContext, site: Site, pods: list[Pod]) -> None:
    watch = context.sites[site]
    is_calm = not watch.trouble and all(
        pod.state == "ready" and context.watches[pod.name].down_since is None for pod in pods
    )
    is_due = context.is_past(watch.answered_at, _QUIET_S if is_calm else _WATCHFUL_S)
    if (is_due or watch.is_urgent) and not _is_calling(context, watch.called_at):
        watch.called_at, watch.is_urgent = context.now, False
        watch.settled = frozenset(
            pod.name
            for pod in pods
            if not _is_unconfirmed(pod)
            and not _is_calling(context, context.watches[pod.name].called_at)
        )
        context.turn.orders.append(Survey(site))
