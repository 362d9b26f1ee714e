"""Which running jobs may be moved, for whatever reason, and what they need where they go."""

from dataclasses import dataclass

from msgspec import structs

from podyard_layout.ledger import Holding, Ledger
from podyard_shared.fleet import Need
from podyard_shared.settings.layout import LayoutSettings


@dataclass(frozen=True)
class MoveRules:
    """The rules for every move, as they stand at one moment."""

    ledger: Ledger
    settings: LayoutSettings
    now: float

    def may_move(self, holding: Holding) -> bool:
        placed = holding.placed
        return (
            placed.spec.can_resume
            and placed.spec.reservation != "exclusive"
            and len(holding.shares) >= placed.min_workers
            and not holding.releasing
            and all(share.host in self.ledger.state.hosts for share in holding.shares)
            and not self.is_recent(holding.moved_at)
        )

    def is_recent(self, time: float | None) -> bool:
        return time is not None and self.now - time < self.settings.move_cooldown

    def need(self, holding: Holding) -> Need:
        """The need that gives a job the kind and number of devices that it has now."""
        share = holding.shares[0]
        info = self.ledger.fleet.info(share.host)
        need = Need.of(holding.placed.spec, self.settings.placement)
        return structs.replace(
            need, kind=info.kind, devices=len(share.chips) * info.devices_per_chip
        )
