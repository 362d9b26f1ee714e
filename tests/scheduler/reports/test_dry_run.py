"""What a dry run may touch."""

from podyard_proto.job_verbs import DryRun, Estimate, Queues
from podyard_scheduler.forecaster import BackgroundForecaster
from support.yard import Yard


async def test_a_dry_run_does_not_create_the_queue_that_it_names():
    yard = Yard()
    forecaster = BackgroundForecaster(yard.core, yard.estimator)
    job = {"command": ["true"], "queue": "new", "time_limit": 60}
    assert isinstance(await forecaster.estimate(None, "ann", DryRun(job)), Estimate)
    assert [queue.name for queue in yard.ask(Queues()).queues] == ["default"]
