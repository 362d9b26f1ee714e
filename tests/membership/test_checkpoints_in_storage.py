"""What membership makes of checkpoints that it did not log, and of storage that fails."""

from membership.test_late_reports import PROGRAM, Story
from podyard_membership.jobs.restart_backoff import MAX_STALLS
from podyard_proto import membership as events
from podyard_proto.hosts import Checkpoint, Exit, WorkerReport

KNOWN = Checkpoint(2, 1, "/c/2")


def restarted(found=()):
    """A job with one checkpoint, whose executor has lost all that it had in memory."""
    story = Story(PROGRAM, failure_timeout=3600)
    story.beat("a", worker=WorkerReport(1, step=2, steps_taken=2), written=(KNOWN,))
    story.beat("a", boot="2")
    story.beat("a", boot="2", allocation=1, port=1, found=found)
    return story


def newest(story):
    return story.stored(events.GenerationStarted)[-1].generation


def fail_to_read(story, *, is_passing, **report):
    exit = Exit("unreadable", "HTTP 503", is_passing=is_passing)
    worker = WorkerReport(newest(story).number, exit=exit)
    story.beat("a", boot="2", allocation=1, port=1, worker=worker, pruned="/c/2", **report)
    story.wait(31)


def test_a_job_goes_on_from_checkpoints_that_are_newer_than_its_log():
    found = KNOWN, Checkpoint(4, 1, "/c/4"), Checkpoint(6, 5, "/c/6")
    story = restarted(found)
    assert (newest(story).number, newest(story).source.checkpoint) == (6, "/c/6")
    fail_to_read(story, is_passing=False, found=found)
    assert newest(story).source.checkpoint == "/c/4", "what is damaged is not found again"


def test_storage_that_fails_discards_nothing_and_in_the_end_fails_the_job():
    story = restarted()
    for _ in range(MAX_STALLS + 1):
        assert newest(story).source.checkpoint == KNOWN.path
        fail_to_read(story, is_passing=True)
    assert not story.stored(events.SourceDiscarded)
    (finished,) = story.stored(events.Finished)
    assert finished.state == "failed" and "HTTP 503" in finished.reason
