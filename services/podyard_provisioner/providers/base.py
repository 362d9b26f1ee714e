"""What every provider does."""

from typing import Protocol

from podyard_provisioner.joining import JoinDetails
from podyard_provisioner.orders import Create, Delete, ListedPod, Site
from podyard_shared.settings.provision import PodSource


class Provider(Protocol):
    """Makes, deletes and lists pods. Any call may be cut short and repeated, by another process."""

    async def create(self, order: Create, ticket: JoinDetails) -> None:
        """Ask for the pod, with its labels, unless it exists. It need not be ready on return."""

    async def delete(self, order: Delete) -> None:
        """Begin to delete the pod and all that belongs to it. One that is gone is no error."""

    async def survey(self, site: Site) -> list[ListedPod]:
        """Every labelled pod of the site, in any state. A list that may be partial is an error."""


def price_flags(settings: PodSource) -> list[str]:
    """The executor's flags by which jobs are charged their part of the pod's price."""
    price = settings.price_per_hour
    return [] if price is None else ["--price-per-hour", str(price / settings.host_count)]
