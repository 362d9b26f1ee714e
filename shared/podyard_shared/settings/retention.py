"""The `[retention]` table: how long output, bundles and events are kept, and in how much space."""

from typing import Annotated

from msgspec import Meta

from podyard_proto.base import PositiveSeconds, Value

_DAY = 24 * 3600.0
_Size = Annotated[float, Meta(ge=0.001, le=1e6, extra={"unit": "gigabytes"})]


class Retention(Value, frozen=True):
    """The config file's `[retention]` table."""

    #: Jobs' printed lines and metrics. The oldest go first.
    output: Annotated[float, Meta(ge=1, le=9e9, extra={"unit": "seconds"})] = 30 * _DAY
    output_size: _Size = 2.0
    #: Bundles that no waiting, running or paused job needs.
    bundles: PositiveSeconds = 7 * _DAY
    bundles_size: _Size = 2.0
    #: Each service's past events. Those that a service has yet to read are always kept.
    events_size: _Size = 0.25
    #: The status and the spec of jobs that have ended.
    jobs: Annotated[float, Meta(ge=1, le=9e9, extra={"unit": "seconds"})] = 90 * _DAY
    lost_hosts: PositiveSeconds = 7 * _DAY


def in_bytes(gigabytes: float) -> int:
    return round(gigabytes * 2**30)
