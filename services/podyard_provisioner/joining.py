"""How the hosts of a new pod are let into the cluster."""

from dataclasses import dataclass, field

from nats.aio.client import Client

from podyard_proto.parsing import InvalidInput
from podyard_provisioner.orders import Create
from podyard_shared.bus.login import Login


@dataclass(frozen=True)
class Ticket:
    """All that a pod's hosts need in order to join. Its jobs may be able to read it."""

    #: Empty if the source names none.
    url: str = field(repr=False)


class Admission:
    """Gives out the tickets for new pods. `url` is the one by which the provisioner connects."""

    def __init__(self, url: str) -> None:
        self._url = url

    def check(self) -> None:
        """Raise `InvalidInput` if new hosts could not be let in."""
        if Login.read(self._url).secrets.keys() & {"nkeys_seed_str", "user_credentials"}:
            raise InvalidInput(
                "this cluster is secured with keys, and the provisioner cannot give new hosts any; "
                "remove [provision] from the config file, and add hosts with `podyard access add`"
            )

    async def ticket(self, client: Client, order: Create) -> Ticket:
        settings = order.site.settings
        # The provisioner's own URL may hold a password, so it never leaves this machine.
        return Ticket(settings.url or (self._url if settings.provider == "local" else ""))
