"""Each queue's depth, waits, quota and utilisation, and what jobs have cost."""

from datetime import UTC, datetime, timedelta

from podyard.cli.web import parts
from podyard.cli.web.nodes import Child, Node, h
from podyard.cli.web.screen import Feed, Screen
from podyard_proto.accounting import UsageRow
from podyard_proto.job_verbs import QueueStatus

_PERIODS = {"1": "Today", "7": "7 days", "": "30 days", "all": "All"}
_ROWS = 200


class QueuesScreen(Screen):
    place = "Queues"

    def feeds(self) -> list[Feed]:
        self._queues: list[QueueStatus] | None = None
        self._usage: list[UsageRow] = []
        return [Feed(self._read_queues, 1.0, follows_jobs=True), Feed(self._read_usage, 5.0)]

    async def _read_queues(self) -> None:
        self._queues = await self.client.queues()

    async def _read_usage(self) -> None:
        days = {"1": 1, "7": 7, "all": None}.get(self.query.get("days", ""), 30)
        since = datetime.now(UTC).date() - timedelta(days - 1) if days else None
        self._usage = sorted(await self.client.usage(since), key=lambda row: -row.device_hours)

    def view(self) -> Child:
        if (queues := self._queues) is None:
            return None
        totals = {
            "Running": f"{sum(queue.running for queue in queues):,}",
            "Waiting": f"{sum(queue.queue_depth for queue in queues):,}",
            "Devices held": f"{sum(queue.used_devices for queue in queues):,g}",
            "Device-hours": f"{sum(row.device_hours for row in self._usage):,.2f}",
            "Cost": _cost(self._usage),
        }
        headers = (
            "Queue",
            ">Running",
            ">Waiting",
            ">Mean wait",
            ">Next slot",
            h("th.gauge", "Quota"),
            h("th.gauge", "Utilisation"),
        )
        return (
            h(".heading", h("h1", "Queues"), h(".tools", self.choices("days", _PERIODS))),
            h("section.card.summary", parts.figures(totals)),
            parts.card("Now", parts.table(headers, map(_queue_row, queues))),
            parts.card(
                "Usage and cost", self._usage_table(), tools=h("small.quiet", "Whole days of UTC")
            ),
        )

    def _usage_table(self) -> Child:
        if not self._usage:
            return parts.empty("No usage", "No job of yours has held a device on these days.")
        most = self._usage[0].device_hours or 1
        rows = (
            h(
                "tr",
                h("td.strong", row.user),
                h("td", row.queue),
                h("td.gauge", parts.bar(row.device_hours / most)),
                h("td.number", f"{row.device_hours:,.3f}"),
                h("td.number", _cost([row])),
            )
            for row in self._usage[:_ROWS]
        )
        unpriced = sum(row.unpriced_device_hours for row in self._usage)
        note = f"The cost leaves out {unpriced:,.3f} device-hours on hosts with no price."
        return (
            parts.table(("User", "Queue", "", ">Device-hours", ">Cost"), rows),
            bool(unpriced) and h("p.aside", note),
        )


def _cost(rows: list[UsageRow]) -> str:
    cost = sum(row.cost for row in rows)
    return "no price" if not cost and any(r.unpriced_device_hours for r in rows) else f"{cost:,.2f}"


def _queue_row(queue: QueueStatus) -> Node:
    slot = (
        "unknown"
        if queue.eta_s is None
        else f"in {parts.duration(queue.eta_s)}"
        if queue.eta_s
        else "now"
    )
    held = f"{queue.used_devices:g}"
    quota: Child = h("span.quiet", f"none; holds {held}")
    if queue.quota is not None:
        quota = (
            parts.bar(queue.used_devices / (queue.quota or 1)),
            h("small", f"{held} of {queue.quota:,} devices"),
        )
    free = f"{queue.utilization:.0%}; {queue.available_devices:,} of {queue.total_devices:,} free"
    return h(
        "tr",
        h("td", h("b", queue.name), h("small", queue.strategy)),
        h("td.number", f"{queue.running:,}"),
        h("td.number", f"{queue.queue_depth:,}"),
        h("td.number", parts.duration(queue.avg_wait_s)),
        h("td.number", slot),
        h("td.gauge", quota),
        h("td.gauge", parts.bar(queue.utilization), h("small", free)),
        key=queue.name,
    )
