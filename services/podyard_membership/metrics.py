"""Membership's Prometheus metrics, and the list of executors for Prometheus to scrape."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import get_args

from prometheus_client import Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from podyard_membership.core import Membership
from podyard_proto import membership as events
from podyard_proto import states
from podyard_proto.base import Message
from podyard_proto.hosts import Heartbeat
from podyard_shared.shell.core import Input, Report, Turn

_is_address = re.compile(r"([\w.-]{1,253}|\[[0-9a-fA-F:.]{2,45}\]):\d{1,5}", re.ASCII).fullmatch


class MeteredMembership(Membership):
    """The core, with counters of its decisions. None is stored: a new leader counts from 0."""

    def __init__(self, secret: bytes, checkpoint_root: str) -> None:
        super().__init__(secret, checkpoint_root)
        self._addresses: dict[str, str] = {}
        self._endings: Counter[str] = Counter()
        self._resizes: Counter[str] = Counter()
        self._losses = 0
        self._sizes: dict[str, int] = {}
        self._failed_at: dict[str, float] = {}
        self._recovery = Histogram(
            "podyard_recovery_seconds",
            "From noticing a failure to the job's next finished step.",
            buckets=(0.25, 0.5, 1, 2, 5, 10, 30, 60, 300, 1800),
            registry=None,
        )

    def decide(self, messages: Sequence[Input], now: float) -> Turn:
        turn = super().decide(messages, now)
        for message in messages:
            if isinstance(message, Report) and isinstance(message.body, Heartbeat):
                self._addresses[message.source] = message.body.metrics_address
        for event in turn.events:
            self._count(event, now)
        return turn

    def _count(self, event: Message, now: float) -> None:
        match event:
            case events.WorkerChanged(state="active") if event.job_id in self._failed_at:
                job = self.state.jobs.get(event.job_id)
                if job and not job.stopping:
                    self._recovery.observe(max(0.0, now - self._failed_at.pop(event.job_id)))
            case events.GenerationStopping(ending="kill"):
                self._failed_at.setdefault(event.job_id, now)
            case events.GenerationEnded():
                self._endings[event.cause] += 1
                if event.cause not in ("finished", "stopped"):
                    self._failed_at.setdefault(event.job_id, now)
            case events.GenerationStarted():
                size = len(event.generation.members)
                if size != (before := self._sizes.get(event.job_id, size)):
                    self._resizes["up" if size > before else "down"] += 1
                self._sizes[event.job_id] = size
            case events.Settled() | events.Forgotten():
                self._failed_at.pop(event.job_id, None)
                self._sizes.pop(event.job_id, None)
            case events.HostChanged(state="lost"):
                self._losses += 1
            case events.HostForgotten():
                self._addresses.pop(event.host, None)

    def metrics(self) -> Iterator[Metric]:
        hosts, jobs = self.state.hosts.values(), self.state.jobs.values()
        by_state = (
            ("hosts", states.HOST, (host.state for host in hosts)),
            ("workers", states.WORKER, (w.state for job in jobs for w in job.workers.values())),
        )
        for name, table, found in by_state:
            counts: Counter[str] = Counter(found)
            gauge = GaugeMetricFamily(
                f"podyard_{name}", f"The {name} in each state.", labels=["state"]
            )
            for label in table:
                gauge.add_metric([label], counts[label])
            yield gauge
        out = GaugeMetricFamily(
            "podyard_host_unready", "1 for each host that is not ready.", labels=["host", "state"]
        )
        for host in hosts:
            if host.state != "ready":
                out.add_metric([host.info.name, host.state], 1)
        endings = CounterMetricFamily(
            "podyard_generations_ended", "Generations, by why they ended.", labels=["cause"]
        )
        for cause in get_args(events.Cause):
            endings.add_metric([cause], self._endings[cause])
        resizes = CounterMetricFamily(
            "podyard_resizes", "Times that a job grew or shrank.", labels=["direction"]
        )
        for direction in ("up", "down"):
            resizes.add_metric([direction], self._resizes[direction])
        losses = CounterMetricFamily("podyard_host_losses", "Hosts found lost.", self._losses)
        yield from (out, endings, resizes, losses, *self._recovery.collect())

    def targets(self) -> list[object]:
        """The live executors' metrics addresses, in the form of Prometheus's HTTP discovery."""
        found: list[object] = []
        for name, host in self.state.hosts.items():
            if host.state != "lost" and _is_address(address := self._addresses.get(name, "")):
                info = host.info
                labels = {"instance": name, "pod": info.pod, "zone": info.zone or ""}
                found.append({"targets": [address], "labels": labels})
        return found
