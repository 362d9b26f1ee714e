"""NVML is a mock, held to the real library's names and signatures."""

import asyncio
import subprocess
import sys
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import create_autospec

import msgspec
import pynvml
import pytest
from prometheus_client import generate_latest

from podyard_executor.hardware import gpu
from podyard_proto import subjects
from podyard_proto.hosts import Exit, Generation, Member, Peer
from podyard_proto.inventory import Share
from podyard_proto.job import JobSpec
from podyard_proto.telemetry import ChipReading, Telemetry
from podyard_shared import bus
from podyard_shared.daemon import monitoring
from support.hardware import add_pci, write
from support.paths import PROGRAMS

GIB = 2**30
PROGRAM, COMMAND = JobSpec(program="train:program"), JobSpec(command=("true",))


@dataclass
class Card:
    """`None` is what it does not support."""

    uuid: str | None
    name: str = "NVIDIA H100 80GB HBM3"
    pids: list[int] = field(default_factory=list)
    celsius: int | None = 55
    reasons: int | None = 0
    errors: int | None = 0
    links: dict[int, int] = field(default_factory=lambda: {0: 1, 1: 1})
    mig: list[int] | None = None


@pytest.fixture
def cards(monkeypatch):
    cards = [Card(f"GPU-{letter * 8}") for letter in "abcd"]
    answers = {
        "GetCount": lambda: len(cards),
        "GetHandleByIndex": lambda index: cards[index],
        "GetUUID": lambda card: card.uuid,
        "GetName": lambda card: card.name,
        "GetMigMode": lambda card: card.mig,
        "GetMemoryInfo": lambda _: SimpleNamespace(total=80 * GIB, used=20 * GIB),
        "GetUtilizationRates": lambda _: SimpleNamespace(gpu=97),
        "GetPowerUsage": lambda _: 650_000,
        "GetTemperatureV": lambda *_: None,
        "GetTemperature": lambda card, _: card.celsius,
        "GetCurrentClocksEventReasons": lambda card: card.reasons,
        "GetClockInfo": lambda *_: 1500,
        "GetMaxClockInfo": lambda *_: 2000,
        "GetTotalEccErrors": lambda card, *_: card.errors,
        "GetNvLinkState": lambda card, link: card.links.get(link),
        "GetComputeRunningProcesses": lambda card: [SimpleNamespace(pid=pid) for pid in card.pids],
    }

    def supported(answer):
        def call(*arguments):
            if (result := answer(*arguments)) is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return result

        return call

    for name, answer in answers.items():
        mock = create_autospec(getattr(pynvml, f"nvmlDevice{name}"), side_effect=supported(answer))
        monkeypatch.setattr(pynvml, f"nvmlDevice{name}", mock)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    return cards


def alone(*chips, percent=100):
    return Generation(1, (Member(Share("here", chips, percent), Peer("here", "::1", 0)),), 9000)


def test_gpus_are_found_without_the_cloud(cards, discover, metadata):
    host = discover()
    assert (host.info.platform, host.info.kind, host.info.chips) == ("gpu", "h100", 4)
    assert (host.info.device_name, host.info.device_memory_gb) == ("NVIDIA H100 80GB HBM3", 80)
    assert metadata.asked == []


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("Tesla T4", "t4"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA A10G", "a10g"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
    ],
)
def test_kinds(name, kind):
    assert gpu.kind_of(name) == kind


def test_unfit_gpus_are_left_out_and_named(cards, discover):
    cards[0].uuid, cards[1].mig = None, [1, 1]
    cards.append(Card("GPU-e", "Tesla T4"))
    host = discover()
    visible = host.environment(alone(0, 1), 0, COMMAND)["CUDA_VISIBLE_DEVICES"]
    assert (host.info.chips, visible) == (2, "GPU-cccccccc,GPU-dddddddd")
    for part in ("GPU 0 does not answer", "GPU 1 is split by MIG", "Tesla T4"):
        assert part in "\n".join(host.warnings)


def test_the_executors_own_visible_devices_are_kept_to(cards, discover, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,GPU-ddd")
    host = discover()
    assert host.info.chips == 2
    assert host.environment(alone(1), 0, COMMAND)["CUDA_VISIBLE_DEVICES"] == "GPU-dddddddd"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert discover().info.platform == "cpu"


def test_a_missing_extra_is_named_only_where_there_is_a_gpu(root, discover, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert discover().warnings == []
    add_pci(root, "0000:17:00.0", "0x10de", "0x2330", category="0x030200")
    host = discover()
    assert host.info.platform == "cpu"
    assert "pip install 'podyard[gpu]'" in host.warnings[0]


def test_a_share_of_a_gpu_limits_its_memory(cards, discover):
    host = discover()
    quarter = host.environment(alone(2, percent=25), 0, COMMAND)
    assert float(quarter["XLA_CLIENT_MEM_FRACTION"]) == 0.225
    assert quarter["XLA_PYTHON_CLIENT_MEM_FRACTION"] is None
    assert "XLA_CLIENT_MEM_FRACTION" not in host.environment(alone(2), 0, COMMAND)


def test_only_an_exact_program_gets_the_exact_flags_and_its_own_come_last(cards, discover):
    host, own = discover(), "--xla_gpu_autotune_level=4"
    flags = host.environment(alone(0), 0, JobSpec(program="a:b", env={"XLA_FLAGS": own}))
    assert flags["XLA_FLAGS"].split() == [gpu.PROGRAM_FLAG, own]
    assert host.made_exact(flags)["XLA_FLAGS"].split() == [*gpu.EXACT_FLAGS, gpu.PROGRAM_FLAG, own]
    assert "XLA_FLAGS" not in host.environment(alone(0), 0, COMMAND)


def test_xla_takes_the_flags_even_after_a_template_has_traced():
    # XLA aborts on a flag that it does not know, and the last one shows that it read them.
    last = "--xla_force_host_platform_device_count=3"
    flags = " ".join([*gpu.EXACT_FLAGS, gpu.PROGRAM_FLAG, last])
    code = f"""if True:
        import os, jax
        from podyard_executor.worker.forms.program_import import load_plan
        from podyard_proto.job import JobSpec
        load_plan(JobSpec(program="toy:program", steps=1))
        os.environ["XLA_FLAGS"] = {flags!r}
        print(jax.device_count("cpu"))
    """
    programs = PROGRAMS
    assert subprocess.check_output([sys.executable, "-B", "-c", code], cwd=programs) == b"3\n"


def test_only_a_newcomer_holds_a_gpu(cards, discover):
    cards[0].pids = [10]
    host = discover()
    cards[0].pids, cards[1].pids = [10, 11], [12]
    assert host.holders(Share("here", (0,))) == [11]
    assert host.holders(Share("here", (0,), percent=50)) == []
    assert host.holders(Share("here", (2, 3))) == []


async def test_readings_reach_the_bus_and_the_metrics(cards, discover, root, nats_server):
    write(root / "sys/class/hwmon/hwmon0/temp1_input", 48000)
    cards[3].links = {}
    host = discover()
    cards[0].reasons = pynvml.nvmlClocksEventReasonSwPowerCap
    cards[1].celsius, cards[1].reasons = 91, pynvml.nvmlClocksEventReasonSwThermalSlowdown
    cards[2].errors, cards[2].links[1] = 2, 0
    cards[3].celsius = cards[3].reasons = cards[3].errors = None

    client = await bus.connect(nats_server.url, name="test")
    readings = await client.subscribe(subjects.telemetry("here"))
    watching = asyncio.create_task(host.watch(client, pytest.fail))
    try:
        message = await readings.next_msg(timeout=60)
    finally:
        await bus.cancel(watching)
        await bus.close(client)
    assert msgspec.json.decode(message.data, type=Telemetry) == Telemetry(
        (
            ChipReading(0, 97, 20, 80, 55, 0, 650, 0, 0),
            ChipReading(1, 97, 20, 80, 91, 0.25, 650, 0, 0),
            ChipReading(2, 97, 20, 80, 55, 0, 650, 10, 2),
            ChipReading(3, 97, 20, 80, power_watts=650),
        ),
        celsius=48,
    )
    page = generate_latest(monitoring.new_registry(host.metrics)).decode()
    assert 'podyard_chip_temperature_celsius{chip="1",host="here"} 91.0' in page
    assert 'podyard_chip_memory_errors_total{chip="2",host="here"} 2.0' in page
    assert 'podyard_chip_duty_cycle_ratio{chip="0",host="here"} 0.97' in page
    assert 'podyard_chip_temperature_celsius{chip="3"' not in page


def test_a_gpus_own_fault_inside_a_collective_is_its_hosts(cards, discover):
    causes = "uncorrectable NVLink error", "CUDA_ERROR_ECC_UNCORRECTABLE", "remote process exited"
    exits = [Exit("collective", f"INTERNAL: NCCL operation failed: {cause}") for cause in causes]
    kinds = [discover().classify_exit(exit).kind for exit in exits]
    assert kinds == ["device", "device", "collective"]
