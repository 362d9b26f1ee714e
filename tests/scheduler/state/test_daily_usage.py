"""Device-hours and cost, by user, queue and day."""

from msgspec.structs import astuple

from podyard_proto.accounting import Usage
from podyard_proto.inventory import HostInfo
from podyard_scheduler.state import daily_usage
from podyard_shared.days import DAY_S, DAYS
from support.yard import Yard


def test_usage_is_by_user_queue_and_day_at_the_hosts_prices():
    yard = Yard(hosts=0)
    yard.add(HostInfo("dear", 4, price_per_hour=8.0, cpu_cores=8, memory_gb=32))
    yard.now = 10 * DAY_S - 3600
    half = yard.submit(resources={"devices_per_worker": 2}, queue="research")
    yard.add(HostInfo("unpriced", 4, cpu_cores=8, memory_gb=32))
    yard.submit(user="bob")
    yard.now += 3 * 3600
    yard.finish(half)
    yard.now += 3600

    def rows(user, **days):
        page = daily_usage.page(yard.core.state, user, Usage(**days), yard.now)
        return [astuple(row) for row in page.rows]

    ann, bob = ("ann", "research", 6, 12, 0), ("bob", "default", 16, 0, 16)
    assert rows("admin") == [ann, bob]
    assert rows("bob") == [bob]
    assert rows("admin", last_day=9) == [("ann", "research", 2, 4, 0), ("bob", "default", 4, 0, 4)]
    assert rows("ann", first_day=10) == [("ann", "research", 4, 8, 0)]
    assert rows("admin", first_day=11) == []

    yard.now += 500 * DAY_S
    yard.finish(next(iter(yard.core.state.jobs)))
    assert len(yard.core.state.usage) == DAYS
