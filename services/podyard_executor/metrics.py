"""Prometheus metrics of how fast this host's jobs run. Only rank 0's host reports a job."""

from collections.abc import Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from podyard_proto.output import Progress

#: How many of a program's own metrics are exported. The loss comes first, then accuracies.
NAMES = 16
_NAME_CHARS = 100


def of_jobs(newest: Mapping[str, Progress]) -> Iterator[Metric]:
    """`newest` has each job's newest progress, by job id."""
    step = GaugeMetricFamily(
        "podyard_job_step_seconds", "The median time of recent steps.", labels=["job_id"]
    )
    samples = GaugeMetricFamily(
        "podyard_job_samples_per_second", "The batch size over the step time.", labels=["job_id"]
    )
    values = GaugeMetricFamily(
        "podyard_job_metric",
        "The newest of each of the program's metrics, such as loss and accuracy.",
        labels=["job_id", "name"],
    )
    partitions = CounterMetricFamily(
        "podyard_job_device_partitions",
        "Shares of a batch that each device has computed in this generation.",
        labels=["job_id", "device"],
    )
    for job_id, progress in newest.items():
        if progress.step_s:
            step.add_metric([job_id], progress.step_s)
            samples.add_metric([job_id], progress.batch_size / progress.step_s)
        names = [name for name in progress.metrics if len(name) <= _NAME_CHARS]
        for name in sorted(names, key=lambda name: (name != "loss", "acc" not in name))[:NAMES]:
            value = progress.metrics[name]
            values.add_metric([job_id, name], float("nan") if value is None else value)
        for device, count in progress.partitions_by_device.items():
            partitions.add_metric([job_id, device], count)
    yield from (step, samples, values, partitions)
