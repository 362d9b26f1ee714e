"""Reads a TPU host's telemetry from outside its workers. It opens no chip.

Each question is asked of a process of its own, since libtpu's SDK can crash as it loads.
"""

import contextlib
from typing import Any

from podyard_executor.tools import serving

_TIMEOUT_S = 1.0
_USAGE = {
    "duty": "tpu.runtime.tensorcore.dutycycle.percent",
    "used": "tpu.runtime.hbm.memory.usage.bytes",
    "total": "tpu.runtime.hbm.memory.total.bytes",
}
_HEALTH = {"links": "ici_link_health", "throttle": "tpu_throttle_score"}


def usage(port: int) -> dict[str, list[float]]:
    """From the worker that serves this port, in the order of its devices; else nothing."""
    import grpc
    from tpu_info.proto import tpu_metric_service_pb2 as messages
    from tpu_info.proto import tpu_metric_service_pb2_grpc as services

    found = {}
    # With the shared pool, a port that was once closed would be given a growing back-off.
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
    return found


def health() -> dict[str, list[str]]:
    """The SDK asks the host's control service for these, whatever is running."""
    from libtpu.sdk import tpumonitoring

    found, supported = {}, tpumonitoring.list_supported_metrics()
    for key, name in _HEALTH.items():
        if name in supported:
            with contextlib.suppress(RuntimeError):
                found[key] = list(tpumonitoring.get_metric(name).data())
    return found


def answer(question: dict[str, Any]) -> object:
    return [usage(port) for port in question["ports"]] if "ports" in question else health()


if __name__ == "__main__":
    serving.serve(answer)
