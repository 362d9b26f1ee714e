"""Forecasts beside the turns: in slices so short, and so far apart, that no decision waits."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Generator
from typing import TypeVar

from nats.aio.client import Client

from podyard_proto.job import JobSpec
from podyard_proto.job_verbs import DryRun, Estimate
from podyard_proto.parsing import parse
from podyard_proto.replies import Refused
from podyard_scheduler.core import Scheduler
from podyard_scheduler.forecast.dry_run import dry_run
from podyard_scheduler.forecast.estimator import forecast
from podyard_scheduler.inputs import verbs
from podyard_shared.shell.core import Input

log = logging.getLogger(__name__)
T = TypeVar("T")

_SLICE_S = 0.001
_REST_S = 0.003
_POLL_S = 0.05
#: A forecast is made again at this age, even if nothing has been submitted, started or ended.
_STALE_S = 5.0


class Foresight:
    def __init__(self, core: Scheduler) -> None:
        self._core = core
        self._one_dry_run = asyncio.Lock()

    async def keep_forecasting(self, _: Client, offer: Callable[[Input], None]) -> None:
        core, seen, made_at = self._core, None, -math.inf
        while True:
            await asyncio.sleep(_POLL_S)
            board, began = core.board, time.monotonic()
            changes = board.version, board.state.submissions, len(board.lanes), id(board)
            if len(board.entries) == len(board.holders) and not board.urgent:
                continue
            if changes != seen or began - made_at > _STALE_S:
                seen, made_at = changes, began
                try:
                    made = await _slowly(forecast(board, time.time()))
                    core.estimator.adopt(core.board, made, time.time())
                except Exception:
                    # It works on copies, so scheduling itself is unharmed and must go on.
                    log.exception("a forecast failed")
                    await asyncio.sleep(_STALE_S)
                await asyncio.sleep(time.monotonic() - began)

    async def estimate(self, _: Client, user: str, request: DryRun) -> Estimate | Refused:
        spec = parse(JobSpec, request.job)
        async with self._one_dry_run:
            core = self._core
            try:
                verbs.check(core.board, user, spec)
            except verbs.Refusal as refusal:
                return refusal.reply
            return await _slowly(dry_run(core.board, core.estimator, user, spec, time.time()))


async def _slowly(work: Generator[None, None, T]) -> T:
    while True:
        until = time.monotonic() + _SLICE_S
        try:
            # The first step copies the board, so nothing may come between the call and it.
            next(work)
            while time.monotonic() < until:
                next(work)
        except StopIteration as done:
            result: T = done.value
            return result
        await asyncio.sleep(_REST_S)
