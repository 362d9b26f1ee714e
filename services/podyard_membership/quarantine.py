"""Keeping work off a host that seems to be broken, though it is alive."""

from podyard_membership.context import TurnContext
from podyard_membership.liveness import update_state
from podyard_membership.state import Host
from podyard_proto import membership as events


def impose_if_failing(context: TurnContext, host: Host, dying: str = "") -> None:
    """Quarantine a host that has failed too many different jobs in a row.

    `dying` is a job that has just died on it. That may be its own doing, so it only ever counts as
    the last of a row.
    """
    settings, failed = context.settings, list(host.failed)
    if failed and dying and dying not in failed:
        failed.append(dying)
    if len(failed) < settings.quarantine_after or host.held:
        return
    # With no other host to try, the jobs are as likely to be at fault.
    if any(other.takes_work and other is not host for other in context.state.hosts.values()):
        reason = f"it failed {len(failed)} jobs in a row: {', '.join(failed)}"
        impose(context, host, reason, context.now + settings.quarantine_for)


def impose(context: TurnContext, host: Host, reason: str, until: float | None = None) -> None:
    context.emit(events.HostHeld(host.info.name, "quarantined", reason, until))
    update_state(context, host)
