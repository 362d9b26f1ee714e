"""Membership's decisions, with no bus: time is an input, and the test plays the executors."""

import pytest
from msgspec import structs

from podyard_membership.core import Membership
from podyard_proto import features, subjects
from podyard_proto import membership as events
from podyard_proto.hosts import Checkpoint, Exit, Heartbeat, JobReport, WorkerReport
from podyard_proto.inventory import HostInfo, Share, Software
from podyard_proto.job import JobSpec
from podyard_proto.layout import Placed
from podyard_shared.shell.core import Absent, Reconnected, Report


class World:
    platform = "cpu"

    def __init__(self, hosts="abc", **spec):
        self.core, self.now, self.log, self.desired = Membership(b"secret", "/root"), 1000.0, [], {}
        self.spec = JobSpec(program="a:b", steps=100, **spec)
        self.reports = dict.fromkeys(hosts)
        self.allocation, self.leaving, self.software = 0, {}, {}
        self.beat()
        self.place(hosts)

    def turn(self, *messages):
        turn = self.core.decide(messages, self.now)
        self.log += turn.events
        self.desired |= {subject.split(".")[-2]: sent for subject, sent in turn.sends}

    def beat(self):
        def heartbeat(name, report):
            leaving, jobs = self.leaving.get(name, ""), (report,) if report else ()
            software = self.software.get(name, Software("1", "1", features.known()))
            info = HostInfo(name, 1, platform=self.platform, software=software)
            return Heartbeat("boot", info, 1, leaving=leaving, jobs=jobs)

        self.turn(*(Report(name, heartbeat(name, r)) for name, r in self.reports.items()))

    def wait(self, seconds):
        for _ in range(int(seconds * 2)):
            self.now += 0.5
            self.beat()

    def place(self, hosts, ready=True):
        self.allocation += 1
        shares = tuple(Share(host, (0,)) for host in hosts)
        self.turn(Placed("j", self.allocation, "ann", self.spec, shares, 1, "placed"))
        if ready:
            self.say(hosts, port=1)

    def say(self, hosts, **fields):
        for host in hosts:
            report = self.reports.get(host) or JobReport("j")
            self.reports[host] = structs.replace(report, allocation=self.allocation, **fields)
        self.beat()

    def work(self, hosts, step=5, exit=None, **fields):
        number = self.last(events.GenerationStarted).generation.number
        usual = {"phase": "reducing", "step_s": 0.1, "partition_s": 0.1}
        worker = WorkerReport(number, 1, step=step, steps_taken=step, exit=exit, **usual | fields)
        self.say(hosts, worker=worker)

    def last(self, kind):
        return next((event for event in reversed(self.log) if isinstance(event, kind)), None)


@pytest.mark.parametrize("culprit", "abc")
@pytest.mark.parametrize("kind", ["killed", "error", "device"])
def test_the_root_cause_is_blamed_even_when_it_is_reported_last(culprit, kind):
    world = World(retries=1)
    world.work(set("abc") - {culprit}, exit=Exit("collective", "connection reset", 1))
    assert world.last(events.GenerationEnded) is None
    world.work(culprit, exit=Exit(kind, "why", 2))
    ended = world.last(events.GenerationEnded)
    assert (ended.cause, ended.hosts) == (kind, (culprit,))
    assert world.core.state.jobs["j"].errors == (kind == "error")
    assert world.last(events.GenerationStarted).generation.number == 2


def test_an_error_that_a_lost_host_caused_uses_no_retry():
    world = World()
    del world.reports["c"]
    world.work("ab", exit=Exit("error", "exited with code 1"))
    world.turn(Absent(subjects.ping("c")))
    assert world.last(events.GenerationEnded).cause == "lost"
    assert world.last(events.Finished) is None


def test_all_workers_start_from_the_newest_step_that_anybody_holds():
    world = World()
    world.say("ac", snapshots=(3, 4))
    world.say("b", snapshots=(4, 5))
    world.work("abc", exit=Exit("killed"))
    source = world.last(events.GenerationStarted).generation.source
    assert (source.step, [peer.host for peer in source.peers]) == (5, ["b"])


def test_a_joining_host_prepares_while_the_others_keep_stepping():
    world = World("ab")
    world.work("ab")
    world.reports["c"] = None
    world.beat()
    world.place("abc", ready=False)
    world.wait(5)
    assert world.last(events.GenerationStopping) is None
    assert world.desired["c"].assignments[0].generation is None
    world.say("c", port=1)
    assert world.desired["a"].assignments[0].ending == "stop"


def test_survivors_go_on_while_a_replacement_loads():
    world = World()
    world.say("ab", snapshots=(5,))
    world.work("ab", exit=Exit("collective"))
    del world.reports["c"]
    world.reports["d"] = None
    world.beat()
    world.turn(Absent(subjects.ping("c")))
    world.place("abd", ready=False)
    assert list(world.core.state.jobs["j"].members) == ["a", "b"]
    world.say("d", port=1)
    world.work("ab", exit=Exit("stopped"))
    assert list(world.core.state.jobs["j"].members) == ["a", "b", "d"]


def test_a_leaving_host_saves_what_only_it_holds():
    world = World("a")
    world.reports["b"] = None
    world.leaving = {"a": "SIGTERM"}
    world.beat()
    world.place("b", ready=False)
    world.say("a", snapshots=(5,))
    world.work("a", exit=Exit("stopped"))
    assert world.desired["a"].assignments[0].save.step == 5


def test_every_host_hears_while_a_save_is_awaited():
    world = World("ab")
    world.say("ab", snapshots=(100,))
    world.work("ab", step=100, exit=Exit("finished"))
    assert [world.desired[host].assignments[0].is_being_saved for host in "ab"] == [True, True]


@pytest.mark.parametrize(
    ("held", "warning"),
    [
        ({"snapshots": (25,)}, None),
        ({}, "from step 30 to its start"),
        ({"written": (Checkpoint(10, 1, "/ten"),)}, "from step 30 to its checkpoint of step 10"),
    ],
)
def test_a_job_that_has_no_snapshot_left_is_told_how_far_it_goes_back(held, warning):
    world = World("a")
    world.say("a", **held)
    world.work("a", step=30, exit=Exit("killed"))
    assert world.last(events.GenerationStarted).generation.number == 2
    warned = world.last(events.Warned)
    assert warned.text.endswith(warning) if warning else warned is None


def test_chips_are_freed_only_once_their_worker_is_gone():
    world = World()
    world.work("abc")
    world.place("ab")
    assert world.last(events.Freed) is None
    world.work("abc", exit=Exit("stopped"))
    assert world.last(events.Freed) == events.Freed("j", "c", 2)


def test_silence_counts_only_while_membership_hears_the_bus():
    world = World()
    del world.reports["c"]
    world.wait(20)
    world.now += 3600
    world.turn(Reconnected(), Absent(subjects.ping("c")))
    world.wait(29)
    assert world.last(events.HostChanged) is None
    world.wait(2)
    assert world.last(events.HostChanged) == events.HostChanged(
        "c", "lost", "it was silent for 30s"
    )


def test_a_job_that_keeps_dying_backs_off_and_then_fails():
    world, pauses = World("a"), []
    while not world.last(events.Finished):
        world.work("a", step=0, exit=Exit("crashed", "crashed with SIGSEGV"))
        died_at = world.now
        world.wait(10)
        pauses.append(world.last(events.GenerationStarted).time - died_at)
    assert pauses[:-1] == [0, 0.5, 1, 2, 4]
    assert (
        "6 times in a row with no progress: rank 0 on a crashed"
        in world.last(events.Finished).reason
    )


def test_a_tpu_that_does_not_start_is_given_minutes_unless_its_host_is_replaced(monkeypatch):
    monkeypatch.setattr(World, "platform", "tpu")
    world, pauses = World("ab"), []
    world.place("a")
    for _ in range(3):
        world.work("ab", step=0, exit=Exit("device", "TPU initialization failed"))
        died_at = world.now
        world.wait(70)
        pauses.append(world.last(events.GenerationStarted).time - died_at)
    assert pauses == [15, 30, 60]
    world.work("a", step=0, exit=Exit("device", "TPU initialization failed"))
    world.place("b")
    world.wait(2)
    assert world.last(events.GenerationStarted).time == world.now


def test_a_generation_is_told_of_the_failures_that_lost_work():
    world = World("a")
    for step, kind in ((5, "killed"), (0, "crashed"), (9, "stopped")):
        world.wait(10)
        world.work("a", step=step, exit=Exit(kind))
    generation = world.last(events.GenerationStarted).generation
    assert (generation.failures, generation.ran_s) == (1, 20)
    assert generation.members[0].pod == "default"


@pytest.mark.parametrize(("steps", "state"), [(0, "quarantined"), (5, "ready")])
def test_a_job_that_steps_until_it_is_stopped_breaks_a_hosts_row_of_failures(steps, state):
    world = World("ab")
    host = world.core.state.hosts["a"]
    host.failed += ["earlier", "later"]
    world.work("ab", step=steps, exit=Exit("stopped"))
    world.work("b", exit=Exit("collective"))
    world.work("a", exit=Exit("crashed", "crashed with SIGSEGV"))
    assert host.state == state


def test_one_slow_worker_is_named_and_none_is_when_all_are_slow():
    world = World()
    world.work("abc", step=20, partition_s=0.3)
    world.wait(20)
    assert world.last(events.HostAvoided) is None
    world.work("ac", step=20)
    world.wait(6)
    assert world.last(events.HostAvoided).host == "b"
    assert [world.desired[host].assignments[0].dump for host in "abc"] == [False, True, False]


def test_a_long_first_compile_is_no_hang():
    world = World()
    world.work("abc", step=0, phase="starting", phase_s=1000)
    world.wait(1)
    assert world.last(events.GenerationStopping) is None
    world.work("ac", phase_s=61)
    world.work("b", phase="computing", phase_s=61)
    world.wait(1)
    assert world.last(events.GenerationStopping).hosts == ("b",)


def test_a_job_completes_only_with_its_checkpoint_committed_and_pruned():
    world = World("ab")
    world.say("ab", snapshots=(100,))
    world.work("ab", step=100, exit=Exit("finished"))
    assert world.desired["a"].assignments[0].save.step == 100
    world.say("a", written=(Checkpoint(100, 1, "/final"),))
    assert world.last(events.Finished) is None
    world.say("a", pruned="/final")
    assert world.last(events.Finished).state == "completed"


def test_a_final_checkpoint_that_cannot_be_written_fails_the_job_in_the_end():
    world = World("a")
    world.say("a", snapshots=(100,), save_error="No space left on device")
    world.work("a", step=100, exit=Exit("finished"))
    world.wait(100)
    assert world.last(events.Warned).text == "No space left on device"
    assert world.last(events.Finished) is None
    world.wait(21)
    assert world.last(events.Finished).reason == "No space left on device"


def test_a_job_does_not_start_over_when_no_checkpoint_can_be_read():
    world = World("a")
    world.say(
        "a", written=(Checkpoint(10, 1, "/ten"), Checkpoint(20, 1, "/twenty")), pruned="/twenty"
    )
    world.work("a", exit=Exit("killed"))
    for path in ("/twenty", "/ten"):
        assert world.last(events.GenerationStarted).generation.source.checkpoint == path
        world.work("a", step=0, exit=Exit("unreadable", "timed out"))
    assert "none of its checkpoints can be read" in world.last(events.Finished).reason


def test_hosts_that_do_not_share_the_checkpoint_folder_are_named():
    world = World()
    world.say("ab", folder_mark="one")
    world.wait(1)
    assert world.last(events.Warned) is None
    world.say("c", folder_mark="another")
    world.wait(1)
    assert "/root/j is not shared between b and c" in world.last(events.Warned).text


def test_replaying_the_log_gives_the_same_state():
    world = World()
    world.work("abc", exit=Exit("killed"))
    world.place("ab")
    again = Membership(b"another", "/elsewhere")
    for event in world.log:
        again.apply(event)
    assert (again.state.jobs, again.state.hosts) == (world.core.state.jobs, world.core.state.hosts)


@pytest.mark.parametrize(("changed", "spec"), [("a", {}), ("abc", {"project": True})])
def test_no_generation_starts_on_executors_that_differ_or_lack_a_field(changed, spec):
    world = World(**spec)
    world.software = dict.fromkeys(changed)
    world.work("abc", exit=Exit("killed", "why", 1))
    world.wait(5)
    assert world.last(events.GenerationStarted).generation.number == 1
    world.software = {}
    world.wait(1)
    assert world.last(events.GenerationStarted).generation.number == 2
