import pytest

from podyard_membership.context import LastHeartbeat, Observations, TurnContext
from podyard_membership.jobs import between_generations, outputs
from podyard_membership.state import State
from podyard_proto import membership as events
from podyard_proto.files import KeptOutputs, OutputFile
from podyard_proto.hosts import Exit, JobReport, WorkerReport
from podyard_proto.inventory import HostInfo, Share
from podyard_proto.job import JobSpec
from podyard_proto.layout import Placed, Withdrawn
from podyard_shared.settings.cluster import ClusterSettings
from podyard_shared.shell.core import Turn

KEPT = KeptOutputs("rank-0", 0, 1, (OutputFile("model", 3, "0" * 64),))


class Copying:
    """A job whose only worker has finished, and whose host is copying its outputs."""

    def __init__(self):
        self.state = State()
        self.context = TurnContext(self.state, Observations(), ClusterSettings(), 0, Turn())
        self.state.apply(events.HostJoined(HostInfo("a", 1), "boot", 1))
        placed = Placed("j", 1, "ann", JobSpec(command=("x",)), (Share("a", (0,)),), 1, "")
        self.state.apply(events.Adopted(placed, 0, "/f", "t"))
        self.job, self.worker = self.state.jobs["j"], None
        self.report()
        self.worker = WorkerReport(1, exit=Exit("finished"))
        self.report(keeping=True)

    def report(self, **fields):
        report = JobReport("j", self.job.allocation, port=1, worker=self.worker, **fields)
        self.context.observed.heartbeats["a"] = LastHeartbeat(0, 0, {"j": report})
        outputs.record(self.context, self.job)
        between_generations.advance(self.context, self.job)


@pytest.fixture
def copying():
    return Copying()


def test_a_job_ends_only_after_its_outputs_are_logged(copying):
    assert copying.job.last.cause == "finished" and copying.job.outcome is None
    copying.report(outputs=KEPT)
    listed, finished = copying.context.turn.events[-2:]
    assert listed == events.OutputsListed("j", "/f/outputs", {"rank-0": "a"}, {"model": 3})
    assert finished.state == "completed"


def test_a_cancelled_job_frees_its_chips_but_keeps_its_folder_until_it_is_copied(copying):
    copying.state.apply(events.Adopted(Withdrawn("j", 2, "cancelled", ""), 0, "/f", "t"))
    copying.report(keeping=True)
    assert copying.job.hosts == {"a"} and not copying.job.releasing
    copying.report(outputs=KEPT)
    assert not copying.job.hosts and "rank-0" in copying.job.outputs


def test_a_host_that_is_lost_while_copying_is_named_and_not_waited_for(copying):
    copying.state.apply(events.HostChanged("a", "lost", "it is silent"))
    copying.report(keeping=True)
    assert copying.job.outcome.state == "completed"
    assert copying.job.warnings["outputs lost"].startswith("a stopped before")
