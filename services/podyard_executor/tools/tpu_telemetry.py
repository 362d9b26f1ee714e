"""Reads a TPU host's telemetry from outside its workers. It opens no chip.

Usage and health are asked of two separate processes, since libtpu's SDK, which only health needs,
can crash as it loads.
"""

import contextlib

from podyard_executor.common.tool_messages import HostHealth, ReadHealth, ReadUsage, WorkerUsage
from podyard_executor.tools import request_loop

_TIMEOUT_S = 1.0
#: libtpu's metric for each field of `WorkerUsage`.
_USAGE = {
    "duty_percent": "tpu.runtime.tensorcore.dutycycle.percent",
    "used_bytes": "tpu.runtime.hbm.memory.usage.bytes",
    "total_bytes": "tpu.runtime.hbm.memory.total.bytes",
}
#: libtpu's metric for each field of `HostHealth`.
_HEALTH = {"links": "ici_link_health", "throttle": "tpu_throttle_score"}


def usage(port: int) -> WorkerUsage:
    """Asks the worker that serves metrics on this port. With no worker there, all is empty."""
    import grpc
    from tpu_info.proto import tpu_metric_service_pb2 as messages
    from tpu_info.proto import tpu_metric_service_pb2_grpc as services

    found = {}
    # gRPC's shared pool of connections would back off ever longer from a port that was closed.
    options = ("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)
    channel = grpc.secure_channel(f"localhost:{port}", grpc.local_channel_credentials(), options)
    with channel:
        service = services.RuntimeMetricServiceStub(channel)
        for key, name in _USAGE.items():
            with contextlib.suppress(grpc.RpcError):
                request = messages.MetricRequest(metric_name=name)
                rows = service.GetRuntimeMetric(request, timeout=_TIMEOUT_S).metric.metrics
                rows = sorted(rows, key=lambda row: row.attribute.value.int_attr)
                found[key] = [row.gauge.as_double or row.gauge.as_int for row in rows]
    return WorkerUsage(**found)


def health() -> HostHealth:
    """libtpu's SDK gets this from the host's control service, so it needs no running worker."""
    from libtpu.sdk import tpumonitoring

    found, supported = {}, tpumonitoring.list_supported_metrics()
    for key, name in _HEALTH.items():
        if name in supported:
            with contextlib.suppress(RuntimeError):
                found[key] = list(tpumonitoring.get_metric(name).data())
    return HostHealth(**found)


def answer(question: ReadUsage | ReadHealth) -> list[WorkerUsage] | HostHealth:
    return list(map(usage, question.ports)) if isinstance(question, ReadUsage) else health()


if __name__ == "__main__":
    request_loop.serve(ReadUsage | ReadHealth, answer)
