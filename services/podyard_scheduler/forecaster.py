"""Running forecasts beside the core, which they read and never change.

The `Estimator` that holds their results lives out here too. The core is given only its `wait`
function, for the start estimates in job statuses.
"""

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
from podyard_scheduler.forecast.estimator import Estimator, Wait, wait_by_rule_of_thumb
from podyard_scheduler.forecast.predictions import forecast
from podyard_scheduler.inputs import user_requests
from podyard_scheduler.reports.dry_run import dry_run
from podyard_shared import bus
from podyard_shared.shell.core import Input

log = logging.getLogger(__name__)
T = TypeVar("T")

_SLICE_S = 0.001
_REST_S = 0.003
_POLL_S = 0.05
#: A forecast is made again at this age, even if nothing has been submitted, started or ended.
_STALE_S = 5.0
_DRY_RUNS = 64
#: No client repeats a request sooner than this, or pauses for longer between two tries.
_REPEAT_S = 0.9


class BackgroundForecaster:
    """Forecasts for the live service, in slices so short that no decision waits for them."""

    def __init__(self, core: Scheduler, estimator: Estimator) -> None:
        self._core, self._estimator = core, estimator
        self._one_dry_run = asyncio.Lock()
        #: The dry runs under way, by user and request.
        self._dry_runs: dict[tuple[str, bytes], asyncio.Task[Estimate | Refused]] = {}

    async def keep_forecasting(self, _: Client, _offer: Callable[[Input], None]) -> None:
        """Keep the forecast fresh while jobs wait, resting for as long as each one took."""
        core, seen, made_at = self._core, None, -math.inf
        while True:
            await asyncio.sleep(_POLL_S)
            index, began = core.index, time.monotonic()
            changes = index.version, index.state.submissions, len(index.subqueues), id(index)
            if len(index.live_jobs) == len(index.holders) and not index.urgent:
                continue
            if changes != seen or began - made_at > _STALE_S:
                seen, made_at = changes, began
                try:
                    made = await _in_slices(forecast(index, time.time()))
                    self._estimator.adopt(core.index, made, time.time())
                except Exception:
                    # A forecast works on copies, so scheduling is unharmed and must go on.
                    log.exception("a forecast failed")
                    await asyncio.sleep(_STALE_S)
                await asyncio.sleep(time.monotonic() - began)

    async def estimate(self, _: Client, user: str, request: DryRun) -> Estimate | Refused:
        """Answer a dry run. A client repeats a slow request, and its repeats share one run."""
        key = user, bus.encode(request)
        if key not in self._dry_runs:
            if len(self._dry_runs) >= _DRY_RUNS:
                return Refused("unavailable", "too many dry runs are under way; try again")
            loop, began = asyncio.get_running_loop(), time.monotonic()

            def forget(_: object) -> None:
                if time.monotonic() - began < _REPEAT_S:
                    del self._dry_runs[key]
                else:  # The client may be between two tries, and must not start it all again.
                    loop.call_later(_REPEAT_S, self._dry_runs.pop, key)

            self._dry_runs[key] = loop.create_task(self._dry_run(user, parse(JobSpec, request.job)))
            self._dry_runs[key].add_done_callback(forget)
        return await asyncio.shield(self._dry_runs[key])

    async def _dry_run(self, user: str, spec: JobSpec) -> Estimate | Refused:
        async with self._one_dry_run:
            core = self._core
            try:
                user_requests.check(core.index, user, spec)
            except user_requests.Refusal as refusal:
                return refusal.reply
            return await _in_slices(dry_run(core.index, self._estimator, user, spec, time.time()))


class ReplayForecaster:
    """Forecasts for a replay, whose simulated clock leaves no background to run them in."""

    def __init__(self, core: Scheduler) -> None:
        self._core, self._estimator = core, Estimator()

    def wait(self, job_id: str, now: float) -> Wait:
        """The start estimate for a job that has just been submitted."""
        index = self._core.index
        live = index.live_jobs[job_id]
        wait = self._estimator.wait_on_demand(index, live, now)
        return wait or wait_by_rule_of_thumb(index, live, now)


async def _in_slices(work: Generator[None, None, T]) -> T:
    while True:
        until = time.monotonic() + _SLICE_S
        try:
            # The first step copies the index. It must run before any `await`, while the arguments
            # of `work` still agree with the state.
            next(work)
            while time.monotonic() < until:
                next(work)
        except StopIteration as done:
            result: T = done.value
            return result
        await asyncio.sleep(_REST_S)
