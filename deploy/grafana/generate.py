"""Writes the dashboards: `make generate`."""

import json
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.common import StackingMode, TooltipDisplayMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")
RATE = "[$__rate_interval]"
QUEUE, JOB, POD = '{queue=~"$queue"}', '{job_id="$job_id"}', '{pod=~"$pod"}'


def panel(builder, title, unit, span, height, about=""):
    builder.title(title).datasource(SOURCE).unit(unit).span(span).height(height)
    return builder.description(about) if about else builder


def number(title, unit, expression, about=""):
    query = prometheus.Dataquery().expr(expression).ref_id("A").instant()
    plain = dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("text")
    return (
        panel(stat.Panel(), title, unit, 4, 4, about)
        .with_target(query)
        .color_scheme(plain)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    )


def graph(title, unit, queries, about="", stacked=False, signed=False):
    """`queries` maps each legend to its expression."""
    built = panel(timeseries.Panel(), title, unit, 8, 8, about)
    built.legend(common.VizLegendOptions().show_legend(True))
    built.tooltip(common.VizTooltipOptions().mode(TooltipDisplayMode.MULTI))
    for name, (legend, expression) in zip("ABCD", queries.items(), strict=False):
        query = prometheus.Dataquery().expr(expression).legend_format(legend).ref_id(name)
        built.with_target(query.range())
    if stacked:
        built.stacking(common.StackingConfig().mode(StackingMode.NORMAL)).fill_opacity(60)
    return built if signed else built.min(0)


def listing(title, expression, value):
    query = prometheus.Dataquery().expr(expression).ref_id("A").instant()
    columns = {"excludeByName": {"Time": True}, "renameByName": {"Value": value}}
    link = {"title": "Open", "url": "/d/podyard-job?var-job_id=${__value.raw}&${__url_time_range}"}
    return (
        panel(table.Panel(), title, "none", 24, 8)
        .with_target(query.format(PromQueryFormat.TABLE))
        .with_transformation(model.DataTransformerConfig(id_val="organize", options=columns))
        .override_by_name("job_id", [model.DynamicConfigValue(id_val="links", value=[link])])
    )


def variable(name, metric, several=True):
    built = (
        dashboard.QueryVariable(name).datasource(SOURCE).query(f"label_values({metric}, {name})")
    )
    built.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
    if several:
        everything = model.VariableOption(text="All", value="$__all")
        built.multi(True).include_all(True).all_value(".*").current(everything)
    return built


def board(name, title, variables, marks, panels):
    """`marks` are the expressions that annotate failures and resizes."""
    others = dashboard.DashboardLink("Podyard").type(model.DashboardLinkType.DASHBOARDS)
    built = (
        dashboard.Dashboard(f"Podyard: {title}")
        .uid(f"podyard-{name}")
        .tags(["podyard"])
        .timezone("browser")
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(others.tags(["podyard"]).keep_time(True).include_vars(True))
        .variables([dashboard.DatasourceVariable("datasource").type("prometheus"), *variables])
    )
    for label, colour, counter in zip(("Failures", "Resizes"), ("red", "blue"), marks, strict=True):
        mark = dashboard.AnnotationQuery().name(label).datasource(SOURCE).icon_color(colour)
        built.annotation(mark.enable(True).expr(f"sum(increase({counter}[30s])) > 0"))
    for identity, each in enumerate(panels, 1):
        built.with_panel(each.id(identity))
    return built


def quantiles(histogram, window=RATE):
    buckets = f"sum by (le) (rate({histogram}_bucket{window}))"
    return {f"p{n}": f"histogram_quantile({n / 100}, {buckets})" for n in (50, 95)}


def by_service(histogram):
    buckets = f"sum by (le, service) (rate({histogram}_bucket{RATE}))"
    return {"{{service}}": f"histogram_quantile(0.95, {buckets})"}


def by(label, expression, how="max"):
    """A series must keep its identity when another process takes over."""
    return {"{{" + label + "}}": f"{how} by ({label}) ({expression})"}


def growth(label, gauge):
    return by(label, f"clamp_min(deriv({gauge}{RATE}), 0)")


FAILURES = 'podyard_generations_ended_total{cause!~"finished|stopped"}'
PODS = [variable("pod", "podyard_pod_devices")]
EVERY_JOB = FAILURES, "podyard_resizes_total"

# fmt: off
CLUSTER = board("cluster", "cluster", PODS, EVERY_JOB, [
    number("Ready hosts", "none", 'max(podyard_hosts{state="ready"})'),
    number("Devices in use", "percentunit",
           'sum(podyard_pod_devices{pod=~"$pod",state="active"})'
           f" / sum(podyard_pod_devices{POD})"),
    number("Goodput", "percentunit",
           'max(podyard_device_time_seconds{part="productive"}) / sum(podyard_device_time_seconds)',
           "The productive share of all device time that jobs have ever held."),
    number("Running jobs", "none", 'max(podyard_jobs{state="running"})'),
    number("Waiting jobs", "none", 'max(podyard_jobs{state="pending"})'),
    number("Services with a leader", "none", "sum(max by (service) (podyard_leader))",
           "Of 3, or 4 with a provisioner."),
    graph("Where the device time goes", "none", growth("part", "podyard_device_time_seconds"),
          "Allocated devices, by what they are doing.", stacked=True),
    graph("Devices", "none", by("state", f"podyard_pod_devices{POD}", "sum"), stacked=True),
    graph("Fragmentation", "percentunit", by("pod", f"podyard_pod_fragmentation_ratio{POD}")),
    graph("Hosts", "none", by("state", "podyard_hosts"), stacked=True),
    graph("Workers", "none", by("state", "podyard_workers"), stacked=True),
    graph("Failures and resizes", "none", {
        "{{cause}}": f"sum by (cause) (increase({FAILURES}{RATE})) > 0",
        "scaled {{direction}}": f"sum by (direction) (increase(podyard_resizes_total{RATE}))"}),
    graph("Recovery time", "s", quantiles("podyard_recovery_seconds", "[1h]"), "Over an hour."),
    graph("Provisioned pods", "none", by("state", "podyard_provisioned_pods", "sum"), stacked=True),
    graph("Provisioned devices that no job holds", "none", by("part",
          f"clamp_min(deriv(podyard_provisioned_overhead_seconds{RATE}), 0)", "sum"),
          "Paid for, and starting or idle.", stacked=True),
    graph("Blocked zones", "none", by("source", "podyard_source_zone_blocked", "sum"),
          "`podyard pods` says why."),
    graph("Bus lag, p95", "s", by_service("podyard_bus_lag_seconds")),
    graph("Time to decide and store, p95", "s", by_service("podyard_turn_seconds")),
    listing("Jobs", "max by (job_id, name, user, queue) (podyard_job_info)"
            " * on (job_id) group_left max by (job_id) (podyard_job_workers)", "workers"),
])

QUEUES = board("queues", "queues", [variable("queue", "podyard_queue_depth")], EVERY_JOB, [
    graph("Waiting jobs", "none", by("queue", f"podyard_queue_depth{QUEUE}"), stacked=True),
    graph("Devices held", "none", by("queue", f"podyard_queue_used_devices{QUEUE}"), stacked=True),
    graph("Quota used", "percentunit", by("queue",
          f"podyard_queue_used_devices{QUEUE} / (podyard_queue_quota_devices > 0)"),
          "Above 100%, the queue is borrowing."),
    graph("Longest present wait", "s", by("queue", f"podyard_queue_longest_wait_seconds{QUEUE}")),
    graph("Mean wait", "s", by("queue", f"podyard_queue_mean_wait_seconds{QUEUE}")),
    graph("Utilisation", "percentunit", by("queue", f"podyard_queue_utilization_ratio{QUEUE}")),
    graph("Waits, in all queues", "s", quantiles("podyard_wait_seconds", "[1h]"), "Over an hour."),
    graph("Error of start estimates", "s", quantiles("podyard_estimate_error_seconds", "[1h]"),
          "In all queues, over an hour."),
    graph("Preemptions and moves", "none", {
        "preempted": f"sum(increase(podyard_preemptions_total{RATE}))",
        "moved": f"sum(increase(podyard_migrations_total{RATE}))"}),
    listing("Jobs", f"max by (job_id, name, user, queue) (podyard_job_info{QUEUE})"
            " * on (job_id) group_left max by (job_id) (podyard_job_workers)", "workers"),
])

TIMES = f"podyard_job_time_seconds{JOB}"
HITS = f"sum by (host) (rate(podyard_cache_hits_total{JOB}{RATE}))"
MISSES = f"sum by (host) (rate(podyard_cache_misses_total{JOB}{RATE}))"
ONE_JOB = f"podyard_job_failures_total{JOB}", f"podyard_job_resizes_total{JOB}"

A_JOB = board("job", "one job", [variable("job_id", "podyard_job_info", several=False)], ONE_JOB, [
    number("Done", "percentunit", f"max(podyard_job_step{JOB} / podyard_job_steps)"),
    number("Workers", "none", f"max(podyard_job_workers{JOB})"),
    number("Goodput", "percentunit",
           f'max(podyard_job_time_seconds{{job_id="$job_id",part="productive"}}) / sum({TIMES})'),
    number("Failures", "none", f"max(podyard_job_failures_total{JOB})"),
    number("Checkpoint age", "s", f"max(podyard_job_checkpoint_age_seconds{JOB})"),
    number("Model FLOP utilisation", "percentunit", f"max(podyard_job_flop_utilization_ratio{JOB})",
           "Only where the devices' peak is known."),
    graph("Loss", "none", by("name", 'podyard_job_metric{job_id="$job_id",name=~".*loss.*"}'),
          signed=True),
    graph("Accuracy and other metrics", "none",
          by("name", 'podyard_job_metric{job_id="$job_id",name!~".*loss.*"}'), signed=True),
    graph("Step", "none", {"step": f"max(podyard_job_step{JOB})"}),
    graph("Where the time went", "s", by("part", TIMES), stacked=True),
    graph("Step time", "s", {"median": f"max(podyard_job_step_seconds{JOB})"}),
    graph("Samples per second", "short", {"samples": f"max(podyard_job_samples_per_second{JOB})"}),
    graph("Workers over time", "none", {"workers": f"max(podyard_job_workers{JOB})"}),
    graph("Partitions per second, by device", "short",
          by("device", f"rate(podyard_job_device_partitions_total{JOB}{RATE})", "sum")),
    graph("Cache hits", "percentunit", {"{{host}}": f"{HITS} / ({HITS} + {MISSES})"}),
])


def hottest(metric):
    """A pod has too many chips to draw them all."""
    return by("host", f"topk(20, max by (host) ({metric}))")


HARDWARE = board("hardware", "hardware and heat", PODS, EVERY_JOB, [
    graph("Zone temperature", "celsius", by("zone", "podyard_zone_celsius"), signed=True),
    graph("Hosts by their zone's heat", "none", by("heat", "podyard_hosts_by_heat"), stacked=True),
    graph("Devices that are not usable", "none",
          by("pod", 'podyard_pod_devices{pod=~"$pod",state="unusable"}')),
    graph("Hottest chips", "celsius", hottest(f"podyard_chip_temperature_celsius{POD}"),
          "GPUs only: a TPU tells no temperature.", signed=True),
    graph("Most throttled chips", "percentunit", hottest(f"podyard_chip_throttle_ratio{POD}")),
    graph("Power", "watt", by("pod", f"podyard_chip_power_watts{POD}", "sum"), "GPUs only."),
    graph("Duty cycle", "percentunit", by("pod", f"podyard_chip_duty_cycle_ratio{POD}", "avg")),
    graph("Fullest chip memory", "percentunit",
          hottest(f"podyard_chip_memory_used_bytes{POD} / podyard_chip_memory_total_bytes")),
    graph("Faults", "none", {
        "worst link (0 to 10)": f"max(podyard_chip_link_health{POD})",
        "memory errors": f"sum(podyard_chip_memory_errors_total{POD})"}),
    listing("Hosts that are not ready", "max by (host, state) (podyard_host_unready)", "count"),
])
# fmt: on


def files():
    """Each dashboard's text, by its path."""
    found = {}
    for each in (CLUSTER, QUEUES, A_JOB, HARDWARE):
        document = json.loads(JSONEncoder().encode(each.build()))
        path = Path(__file__).parent / "dashboards" / f"{document['uid']}.json"
        found[path] = json.dumps(document, indent=1, sort_keys=True) + "\n"
    return found


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
