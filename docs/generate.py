"""Writes the reference in metrics.md from what each process serves: `make generate`."""

import asyncio
from pathlib import Path

from podyard.access.server_metrics import ServerMetrics
from podyard_executor.agent import Agent
from podyard_executor.settings import ExecutorSettings
from podyard_layout import service as layout
from podyard_membership import service as membership
from podyard_proto.telemetry import ChipReading, Telemetry
from podyard_provisioner import service as provisioner
from podyard_scheduler import service as scheduler
from podyard_shared.bus.login import Login
from podyard_shared.daemon import monitoring
from podyard_shared.shell.main import Shell

PAGE, HEADING = Path(__file__).with_name("metrics.md"), "## Reference\n"


async def of_an_executor():
    """It is never started. A chip has only the metrics of its readings, so it is given them all."""
    url = "nats://127.0.0.1"
    settings = ExecutorSettings(url, "host", Path(), devices=1, metadata_address="off")
    agent = Agent(settings, Login.read(url))
    agent._hardware._telemetry = Telemetry(
        (ChipReading(*[1] * len(ChipReading.__struct_fields__)),), 1
    )
    return list(agent._metrics())


def families():
    common = list(monitoring.new_registry(tuple).collect())
    shell = Shell(layout.build(), None)._registry.collect()
    return {
        "Scheduler": scheduler.build().metrics(),
        "Layout": layout.build().metrics(),
        "Membership": membership.build().metrics(),
        "Provisioner": provisioner.build().metrics(),
        "Gatekeepers": ServerMetrics().families(),
        "Executors": asyncio.run(of_an_executor()),
        "Each control service": [f for f in shell if "_process_" not in f.name],
        "Each process": common,
    }


def row(family):
    name = family.name + "_total" * (family.type == "counter")
    labels = getattr(family, "_labelnames", None) or [
        label for sample in family.samples[:1] for label in sample.labels if label != "le"
    ]
    return f"| `{name}` | {family.type} | {', '.join(labels)} | {family.documentation} |\n"


def files():
    text = PAGE.read_text().partition(HEADING)[0] + HEADING
    for title, found in families().items():
        text += f"\n### {title}\n\n| Name | Type | Labels | Meaning |\n|---|---|---|---|\n"
        text += "".join(map(row, found))
    return {PAGE: text}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
