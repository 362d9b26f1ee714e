"""Usage is kept by the day. Days count from 1970, in UTC."""

from collections.abc import Iterator

DAY_S = 86400
#: The most days that are kept.
DAYS = 400


def seconds_by_day(start: float, end: float) -> Iterator[tuple[int, float]]:
    """Each day between two times, with its part of them."""
    last = int(end // DAY_S)
    for day in range(max(int(start // DAY_S), last - DAYS + 1), last + 1):
        yield day, max(0.0, min(end, (day + 1) * DAY_S) - max(start, day * DAY_S))
