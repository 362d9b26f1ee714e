"""Telling a `Yard` what a program's workers did, and reading the metrics that result."""

from podyard_proto import membership
from podyard_proto.accounting import Goodput, Spent
from podyard_proto.hosts import Generation, Member, Peer
from podyard_proto.output import Progress
from podyard_scheduler.metrics import cluster
from podyard_shared.shell.core import Report

PROGRAM = {"program": "train:program", "command": None, "steps": 100}


def end(yard, job, cause, ago=0, step=10, **parts):
    timed = Goodput(**{name: float(seconds) for name, seconds in parts.items()})
    spent = Spent(timed, yard.now - ago) if parts else None
    number = yard.status(job).generation
    yard.tell(membership.GenerationEnded(job, number, cause, "", yard.now, step, spent=spent))


def restart(yard, job):
    shares = yard.core.state.jobs[job].shares
    members = tuple(Member(share, Peer(share.host, "", 0)) for share in shares)
    generation = Generation(yard.status(job).generation + 1, members, 0)
    yard.tell(membership.GenerationStarted(job, generation, yard.now, ""))


def report(yard, job, step, **parts):
    spent, number = Spent(Goodput(**parts), yard.now), yard.status(job).generation
    yard.tell(Report(job, Progress(job, step, 100, yard.now, number, {}, 0, 0, 1, spent=spent)))


def scrape(yard):
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in cluster.collect(yard.core.index, yard.now)
        for sample in family.samples
    }
