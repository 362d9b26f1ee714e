"""What a dry run may touch."""

import asyncio

from podyard_proto.job_verbs import DryRun, Estimate, Queues
from podyard_scheduler.forecaster import BackgroundForecaster
from support.yard import Yard


async def test_a_dry_run_does_not_create_the_queue_that_it_names():
    yard = Yard()
    forecaster = BackgroundForecaster(yard.core, yard.estimator)
    job = {"command": ["true"], "queue": "new", "time_limit": 60}
    assert isinstance(await forecaster.estimate(None, "ann", DryRun(job)), Estimate)
    assert [queue.name for queue in yard.ask(Queues()).queues] == ["default"]


async def test_the_repeats_of_a_slow_dry_run_share_its_work(monkeypatch):
    yard, runs = Yard(), []

    def slow(*_):
        runs.append(1)
        while not done.is_set():
            yield
        return Estimate("slow")

    done = asyncio.Event()
    monkeypatch.setattr("podyard_scheduler.forecaster.dry_run", slow)
    forecaster = BackgroundForecaster(yard.core, yard.estimator)
    asked = [forecaster.estimate(None, "ann", DryRun({"command": ["true"]})) for _ in range(5)]
    asyncio.get_running_loop().call_later(0.02, done.set)
    assert await asyncio.gather(*asked) == [Estimate("slow")] * 5
    assert len(runs) == 1
