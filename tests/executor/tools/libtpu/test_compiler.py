"""Against the real libtpu, which describes pods and compiles for them without a TPU."""

import itertools
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from math import prod

import jax
import numpy as np
import pytest
from jax.experimental import serialize_executable

from podyard_executor.hardware.tpu import coordinates, environment
from podyard_executor.hardware.tpu.readings import Readings
from podyard_executor.tools import tpu_compile
from podyard_executor.worker.devices.sharding import MeshSpec
from podyard_executor.worker.forms.program_import import load_plan
from podyard_proto.inventory import HostInfo
from podyard_proto.job import JobSpec
from podyard_proto.telemetry import ChipReading
from podyard_shared.topology.accelerators import TPUS, parse_shape, parse_slice
from support import free_port
from support.hardware import placements
from support.paths import PROGRAMS

pytestmark = pytest.mark.tpu

ADDING = r" (all-reduce|reduce-scatter)\S*\(|ALL_REDUCE|REDUCE_SCATTER"


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    jax.config.update("jax_platforms", "cpu")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("TPU_LOG_DIR", "disabled")
    monkeypatch.syspath_prepend(PROGRAMS)


def mesh_of(sides, devices):
    """As the runtime builds it for a `Step`."""
    axes = {f"axis{index}": side for index, side in enumerate(sides)}
    return MeshSpec(axes, None, {}, sides[0]).on(devices).mesh.devices


def by_process(devices):
    groups = itertools.groupby(devices, lambda device: device.process_index)
    return [list(group) for _, group in groups]


@pytest.mark.parametrize(
    ("name", "slices"),
    [
        *itertools.product(["v4-16", "v5e-16", "v5p-16", "v6e-8"], [1, 2]),
        ("v3-8", 1),
        ("v7x-8", 1),
    ],
)
def test_the_runtimes_programs_compile(name, slices):
    tpu, shape = parse_slice(name)
    devices = tpu_compile.tpu_devices(tpu, shape, slices)
    assert len(devices) == slices * prod(shape) * tpu.devices_per_chip
    assert devices[0].device_kind in tpu.device_names
    # 40 is a multiple of no size but 8, so some devices hold several subtrees.
    params = {"partitions": 40, "batch_size": 80}
    plan = load_plan(JobSpec(program="toy:program", steps=1, params=params))
    compiled = tpu_compile.compile_plan(plan, devices)
    assert set(compiled) == {"gradient", "add", "update", "reduction"}
    for program in compiled.values():
        assert serialize_executable.serialize(program)[0]  # Workers store and share them.
    # The compiler must leave all adding of floats to our tree: between chips, and between slices.
    text = compiled["reduction"].as_text()
    assert ("ALL_TO_ALL" if slices > 1 else "all-to-all") in text
    adding = [line for line in text.splitlines() if re.search(ADDING, line)]
    assert [line for line in adding if "f32[" in line] == []


@pytest.mark.parametrize(("name", "slices"), [("v4-16", 1), ("v5e-4", 2)])
def test_a_sharded_step_compiles(name, slices):
    plan = load_plan(JobSpec(program="fsdp:program", steps=1))
    layout = plan.mesh_spec.on(tpu_compile.tpu_devices(*parse_slice(name), slices))
    compiled = plan.lower(layout).compile()
    assert len(compiled.input_shardings[0][0][0].device_set) == 8
    assert serialize_executable.serialize(compiled)[0]


@pytest.mark.parametrize(
    ("pod", "workers"),
    [
        ("v4-4x4x8", 2),
        ("v4-4x4x8", 4),
        ("v4-4x4x8", 16),
        ("v5e-64", 2),
        ("v5e-256", 32),
        ("v5p-128", 8),
        ("v6e-64", 8),
    ],
)
def test_every_placement_is_a_mesh_on_the_pods_real_coordinates(pod, workers):
    tpu, shape = parse_slice(pod)
    hosts = {
        coordinates.place_of([chip.coords for chip in chips]): chips
        for chips in by_process(tpu_compile.tpu_devices(tpu, shape))
    }
    placed = list(placements(pod, workers))
    assert len(placed) == len(hosts) // workers
    for generation, infos in placed:
        geometry = generation.geometry
        chips = [chip for info in infos for chip in hosts[info.coordinates]]
        physical = np.array([chip.coords for chip in chips])
        assert tuple(np.ptp(physical, axis=0) + 1)[: len(geometry.shape)] == geometry.shape
        for sides in geometry.shape, (len(chips),), (len(chips) // 4, 4):
            assert sorted(mesh_of(sides, chips).flat, key=id) == sorted(chips, key=id)
        # Started as a slice of its own, libtpu's n-th process is where our n-th rank is.
        own = by_process(
            tpu_compile.tpu_devices(tpu, parse_shape("x".join(map(str, geometry.shape))))
        )
        corner = infos[0].coordinates
        assert [coordinates.place_of([chip.coords for chip in host]) for host in own] == [
            tuple(at - low for at, low in zip(info.coordinates, corner, strict=True))
            for info in infos
        ]


def test_jax_refuses_hosts_that_are_no_box():
    hosts = by_process(tpu_compile.tpu_devices(*parse_slice("v5p-128")))
    with pytest.raises((AssertionError, ValueError, NotImplementedError)):
        mesh_of((2, 2, 2), hosts[0] + hosts[-1])


@pytest.mark.parametrize(
    ("kind", "topology"), [("v4", "2x2x2"), ("v5e", "4x4"), ("v5p", "2x2x4"), ("v6e", "4x4")]
)
def test_two_slices_are_a_hybrid_mesh_in_our_rank_order(kind, topology):
    shape = parse_shape(topology)
    workers = 2 * prod(shape) // 4
    [(generation, _)] = placements(f"{kind}-{topology}", workers, 2, kind=kind, topology=topology)
    devices, sides = tpu_compile.tpu_devices(TPUS[kind], shape, 2), generation.geometry.shape
    for index, part in enumerate(mesh_of((2, *sides), devices)):
        assert {device.slice_index for device in part.flat} == {index}
    slices = [host[0].slice_index for host in by_process(devices)]
    assert slices == [member.share.slice for member in generation.members]


def test_a_template_leaves_libtpu_unloaded_and_a_workers_variables_satisfy_it():
    generation, _ = list(placements("v5e-64", 4))[-1]
    variables = environment.for_worker(generation, 1, 4, free_port())
    variables |= {"JAX_PLATFORMS": "cpu", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
    code = f"""if True:
        import os, pathlib
        from jax.experimental import topologies
        from podyard_executor.worker import template
        from podyard_executor.worker.forms.program_import import load_plan
        from podyard_proto.job import JobSpec

        def is_loaded():
            return "libtpu.so" in pathlib.Path("/proc/self/maps").read_text()

        load_plan(JobSpec(program="toy:program", steps=1))
        print(is_loaded())
        os.environ.update({ {name: value for name, value in variables.items() if value} })
        topologies.get_topology_desc("v5e:4x4", "tpu")
        print(is_loaded())
    """
    # JAX then sets itself up at import as it does on a TPU VM.
    as_on_a_tpu = os.environ | {"JAX_FORCE_TPU_INIT": "1", "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0"}
    done = subprocess.run(
        [sys.executable, "-B", "-c", code],
        cwd=PROGRAMS,
        env=as_on_a_tpu,
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["False", "True"], done.stderr
    # It names each variable that it misses or cannot read.
    assert "TPU_" not in done.stderr


async def test_telemetry_speaks_libtpus_protocols(monkeypatch):
    import grpc
    from tpu_info.proto import tpu_metric_service_pb2 as messages

    calls = []
    gauges = {
        "tpu.runtime.tensorcore.dutycycle.percent": {"as_double": 87.5},
        "tpu.runtime.hbm.memory.usage.bytes": {"as_int": 2**30},
        "tpu.runtime.hbm.memory.total.bytes": {"as_int": 2**34},
    }

    def reply(request, _):
        response = messages.MetricResponse()
        if not request:
            return b""
        gauge = gauges[messages.MetricRequest.FromString(request).metric_name]
        response.metric.metrics.add(attribute={"value": {"int_attr": 12}}, gauge=gauge)
        return response.SerializeToString()

    class Anything(grpc.GenericRpcHandler):
        def service(self, call):
            calls.append(call.method.rpartition("/")[2])
            return grpc.unary_unary_rpc_method_handler(reply)

    server = grpc.server(ThreadPoolExecutor(2), [Anything()])
    port = server.add_secure_port("localhost:0", grpc.local_server_credentials())
    server.start()
    monkeypatch.setenv("VBAR_CONTROL_SERVICE_URL", f"127.0.0.1:{port}")
    readings = Readings(HostInfo("here", 1), port)
    try:
        assert await readings.read() == [ChipReading(0, 87.5, 1, 16)]
    finally:
        await readings.close()
        server.stop(0).wait()
    assert calls.count("GetHostMetrics") == 2  # The real SDK, for link health and throttling.
