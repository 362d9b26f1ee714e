"""The map that the scheduler plans on, and that layout keeps its ledger in."""

from podyard_shared.fleet.fleet import Fleet
from podyard_shared.fleet.need import Need
from podyard_shared.fleet.shortfall import Shortfall

__all__ = ["Fleet", "Need", "Shortfall"]
