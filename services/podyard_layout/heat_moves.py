"""Moves that take a running job out of a warm zone. Layout only proposes them."""

from podyard_layout.inventory import zone_of
from podyard_layout.ledger import Ledger
from podyard_layout.move_rules import MoveRules
from podyard_proto.layout import Move, MovesProposed
from podyard_proto.parsing import format_duration
from podyard_shared.settings.layout import LayoutSettings

#: A warm zone is taken to slow its jobs by this much, and to stay warm for as long again.
WARM_SLOWDOWN = 0.1


def leave_heat(ledger: Ledger, settings: LayoutSettings, now: float) -> MovesProposed | None:
    """One job's move out of a zone that has been warm long enough to justify it."""
    state, fleet, rules = ledger.state, ledger.fleet, MoveRules(ledger, settings, now)
    patience = settings.move_cost / WARM_SLOWDOWN
    zones = {zone for zone, since in state.hot_since.items() if now - since > patience}
    if not zones or not settings.optimize:
        return None
    warm = [name for name, host in state.hosts.items() if host.heat in ("warm", "critical")]
    for job_id, holding in state.jobs.items():
        asked = holding.proposed and rules.is_recent(holding.proposed.time)
        if asked or not rules.may_move(holding):
            continue
        within = sorted(zones.intersection(zone_of(fleet.info(s.host)) for s in holding.shares))
        if not within:
            continue
        if shares := fleet.find(rules.need(holding), len(holding.shares), holding.shares, warm):
            since = format_duration(now - state.hot_since[within[0]])
            reason = f"moves out of zone {within[0]}, which has been warm for {since}"
            move = Move(job_id, holding.allocation, shares)
            return MovesProposed(None, (move,), (), reason, now)
    return None
