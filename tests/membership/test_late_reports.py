"""What membership believes from a host that restarts, or comes back after it was given up on."""

from podyard_membership.core import Membership
from podyard_proto import membership as events
from podyard_proto.hosts import Checkpoint, Exit, Heartbeat, JobReport, WorkerReport
from podyard_proto.inventory import HostInfo, Share
from podyard_proto.job import JobSpec
from podyard_proto.layout import Placed
from podyard_proto.parsing import parse
from podyard_shared.settings.cluster import ClusterSettings
from podyard_shared.shell.core import Configured, Report

COMMAND, PROGRAM = JobSpec(command=("true",)), JobSpec(program="a:b", steps=9)
FINISHED = WorkerReport(1, step=9, steps_taken=9, exit=Exit("finished"))


class Story:
    """A job in its first generation, on the host `a`."""

    def __init__(self, spec, **settings):
        self.core, self.now, self.log, self.spec = Membership(b"", "/c"), 1000.0, [], spec
        self.tell(Configured(parse(ClusterSettings, {"failure_timeout": 2} | settings)))
        self.beat("a")
        self.place(1, "a")

    def tell(self, *messages):
        self.log += self.core.decide(messages, self.now).events

    def beat(self, host, boot="1", version=0, **report):
        jobs = (JobReport("j", **report),) if report else ()
        self.tell(Report(host, Heartbeat(boot, HostInfo(host, 1), 1, version, jobs=jobs)))

    def place(self, allocation, *hosts):
        shares = tuple(Share(host, (0,)) for host in hosts)
        self.tell(Placed("j", allocation, "ada", self.spec, shares, 1, ""))
        for host in hosts:
            self.beat(host, allocation=allocation, port=1)

    def wait(self, seconds):
        for _ in range(2 * seconds):
            self.now += 0.5
            self.tell()

    def stored(self, kind):
        return [event for event in self.log if isinstance(event, kind)]


def test_a_restarted_executor_is_believed_about_its_last_worker():
    story = Story(PROGRAM)
    story.beat("a", boot="2", worker=FINISHED, written=(Checkpoint(9, 1, "/c/9"),))
    story.beat("a", boot="2", worker=FINISHED, allocation=1, port=1, pruned="/c/9")
    assert story.stored(events.Finished) == [events.Finished("j", "completed", "", 9)]
    assert len(story.stored(events.GenerationStarted)) == 1


def test_a_lost_host_may_still_bring_the_result_while_nothing_has_replaced_it():
    story = Story(COMMAND)
    story.wait(3)
    story.place(2)
    assert story.stored(events.GenerationEnded)[0].cause == "lost"
    story.beat("a", worker=FINISHED)
    assert [event.state for event in story.stored(events.Finished)] == ["completed"]


def test_a_replaced_host_commits_neither_checkpoint_nor_outcome():
    story = Story(PROGRAM)
    story.wait(3)
    story.beat("b")
    story.place(2, "b")
    late = {"worker": FINISHED, "written": (Checkpoint(9, 1, "/c/9"),)}
    story.beat("a", **late)
    story.place(3, "b", "a")  # Not even once it has the job again.
    story.beat("a", allocation=3, port=1, **late)
    assert story.stored(events.GenerationStarted)[1].generation.number == 2
    assert not story.stored(events.CheckpointCommitted | events.Finished)


def test_a_host_that_stays_lost_is_forgotten_and_may_join_anew():
    story = Story(COMMAND, retention={"lost_hosts": 5})
    story.wait(9)
    assert "a" in story.core.state.hosts, "its job still names it"
    story.place(2)
    story.wait(1)
    assert not story.core.state.hosts
    story.beat("a", version=7)
    assert story.core.state.hosts["a"].state == "ready"


def test_an_executor_that_is_ahead_of_a_restored_log_takes_no_work():
    story = Story(COMMAND)
    story.beat("a", version=10_000)
    host = story.core.state.hosts["a"]
    assert (host.state, host.reason[-10:]) == ("quarantined", "restart it")
