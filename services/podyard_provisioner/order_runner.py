"""Carrying out the core's orders, beside its turns."""

import asyncio
import logging
from collections.abc import Callable

from nats.aio.client import Client

from podyard_proto.trimming import trim_text
from podyard_provisioner import orders
from podyard_provisioner.joining import Admission
from podyard_provisioner.orders import Answer, Create, Delete, Order, ProviderError, Revoke
from podyard_provisioner.providers.base import Provider
from podyard_provisioner.providers.command import CommandProvider
from podyard_provisioner.providers.local import LocalProvider
from podyard_provisioner.providers.tpu import TpuProvider
from podyard_shared.shell.core import Input, Report

log = logging.getLogger(__name__)

#: The most calls of one kind at once. Each kind has its own, so that slow deletes delay no create.
_AT_ONCE = 16
_DETAIL_CHARS = 300


class OrderRunner:
    """Makes the calls to providers, and hands each answer to the core.

    The core has at most one order under way for each pod and each site, which bounds the queue.
    """

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._providers: dict[str | None, Provider] = {
            "local": LocalProvider(),
            "command": CommandProvider(),
            "tpu": TpuProvider(),
        }
        self._orders: asyncio.Queue[Order] = asyncio.Queue()
        self._permits = {kind: asyncio.Semaphore(_AT_ONCE) for kind in Order.__args__}

    def accept(self, order: Order) -> None:
        self._orders.put_nowait(order)

    async def run(self, client: Client, offer: Callable[[Input], None]) -> None:
        async def carry_out(order: Order) -> None:
            offer(Report("provider", await self.answer(client, order)))

        async with asyncio.TaskGroup() as calls:
            while True:
                calls.create_task(carry_out(await self._orders.get()))

    async def answer(self, client: Client, order: Order) -> Answer:
        provider = self._providers[order.site.settings.provider]
        try:
            async with asyncio.timeout(orders.TIMEOUT_S), self._permits[type(order)]:
                if isinstance(order, Create):
                    await provider.create(order, await self._admission.ticket(client, order))
                elif isinstance(order, Delete):
                    await provider.delete(order)
                elif isinstance(order, Revoke):
                    await self._admission.revoke(client, order.pod)
                else:
                    return Answer(order, tuple(await provider.survey(order.site)))
                return Answer(order)
        except ProviderError as error:
            failure, detail = error.failure, str(error)
        except TimeoutError:
            failure, detail = "passing", "the call timed out"
        except Exception as error:
            log.exception("a provider crashed")
            failure, detail = "passing", repr(error)
        detail = trim_text(detail, _DETAIL_CHARS)
        call = {"call": type(order).__name__, "site": str(order.site), "error": detail}
        log.warning("a provider's call failed", extra=call)
        return Answer(order, failure=failure, detail=detail)
