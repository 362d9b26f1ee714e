"""How the hosts of a new pod are let into the cluster, and shut out again."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from nats.aio.client import Client

from podyard_proto.parsing import InvalidInput
from podyard_provisioner.orders import Create, ProviderError
from podyard_shared import bus
from podyard_shared.bus import join_tokens
from podyard_shared.bus.login import Login

_LONGEST_TOKEN_S = 30 * 86400.0


@dataclass(frozen=True)
class JoinDetails:
    """What a pod's hosts need in order to join."""

    #: For `podyard join`, on a secured cluster. Jobs can read it, but by then it is used up.
    token: str = field(default="", repr=False)
    #: On any other cluster, the provisioner's own URL. It must not leave this machine.
    url: str = field(default="", repr=False)


class Admission:
    """Gives out the tickets for new pods. `url` is the one by which the provisioner connects."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._is_secured = bool(url) and "nkeys_seed_str" in Login.read(url).secrets

    async def ticket(self, client: Client, order: Create) -> JoinDetails:
        if not self._is_secured:
            return JoinDetails(url=self._url)
        settings = order.site.settings
        # A pod may wait that long for capacity, and its hosts may then take as long again.
        valid_for_s = min(2 * settings.start_timeout, _LONGEST_TOKEN_S)
        with _as_provider_errors():
            token = await join_tokens.make_token(
                client, order.pod, settings.host_count, valid_for_s
            )
        return JoinDetails(token.text)

    async def revoke(self, client: Client, pod: str) -> None:
        if self._is_secured:
            with _as_provider_errors():
                await join_tokens.release_pod(client, pod)


@contextlib.contextmanager
def _as_provider_errors() -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise ProviderError("refused", str(error)) from None
    except bus.Unreachable as error:
        raise ProviderError("passing", str(error)) from None
