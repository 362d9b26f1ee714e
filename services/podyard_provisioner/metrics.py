"""The provisioner's Prometheus metrics."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from podyard_proto.states import POD
from podyard_provisioner import reports, zones
from podyard_provisioner.context import TurnContext


def metrics(context: TurnContext) -> Iterator[Metric]:
    pods = GaugeMetricFamily(
        "podyard_provisioned_pods", "Pods, by source and state.", labels=["source", "state"]
    )
    counts = Counter({(source, state): 0 for source in context.sources for state in POD})
    counts.update((pod.site.source, pod.state) for pod in context.state.pods.values())
    for labels, count in counts.items():
        pods.add_metric(labels, count)
    yield pods

    overhead = GaugeMetricFamily(
        "podyard_provisioned_overhead_seconds",
        "Device time that was paid for and that no job held: `starting` or `idle`.",
        labels=["source", "part"],
    )
    totals: dict[tuple[str, str], float] = defaultdict(float)
    for one in reports.overheads(context).values():
        totals[one.source, one.part] += one.device_s
    for key, device_s in totals.items():
        overhead.add_metric(key, device_s)
    yield overhead

    blocked = GaugeMetricFamily(
        "podyard_source_zone_blocked",
        "1 while a source asks a zone for nothing.",
        labels=["source", "zone"],
    )
    for source in context.sources:
        for site in context.sites_of(source):
            blocked.add_metric([source, site.zone], bool(zones.obstacle(context, site)))
    yield blocked

    strays = GaugeMetricFamily(
        "podyard_provisioned_pod_unaccounted",
        "1 for a pod that no job, `min_pods` or `idle_for` accounts for.",
        labels=["pod"],
    )
    for name in sorted(unaccounted(context)):
        strays.add_metric([name], 1)
    yield strays


def unaccounted(context: TurnContext) -> set[str]:
    """The pods that should be gone, and those that joined with another cluster's label."""
    names = {
        name
        for watch in context.sites.values()
        for name in watch.foreign
        if name in context.views and context.views[name].is_alive
    }
    for pod in context.state.pods.values():
        settings = context.sources.get(pod.site.source)
        if pod.state == "leaving":
            names.add(pod.name)
        elif pod.is_paid and not pod.load and settings:
            is_spare = len(context.staying(pod.site.source)) > settings.min_pods
            is_overdue = context.now - max(pod.since, pod.loaded_at) > settings.idle_for
            if pod.state == "ready" and is_spare and is_overdue:
                names.add(pod.name)
    return names
