"""Real training while processes are killed and frozen, and the network is cut.

Three NATS servers, two copies of each service and three hosts run in eight network namespaces,
inside one that this program makes for itself, so it needs no root and touches no real network.
It passes if every acknowledged job ends once, completed, with the bits of an undisturbed run.
"""

import argparse
import asyncio
import contextlib
import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

import podyard
from podyard.local.nats_server import find_nats_server
from podyard_proto import subjects
from podyard_proto.records import decode_record
from podyard_proto.states import ENDED
from podyard_shared.bus import streams
from podyard_shared.shell.lease import patiently

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.nats import form_streams, streams_answer

NO_NAMESPACES = 77
PODYARD = (sys.executable, "-P", "-m", "podyard")
PROGRAMS = Path(__file__).parents[1] / "tests/programs"
SERVERS = [f"nats-{n}" for n in range(3)]
CONTROLS = [f"control-{n}" for n in range(2)]
HOSTS = [f"host-{n}" for n in range(3)]
ADDRESS = {node: f"10.0.0.{n}" for n, node in enumerate(SERVERS + CONTROLS + HOSTS, 2)}
URL = ",".join(f"nats://{ADDRESS[server]}:4222" for server in SERVERS)
SETTINGS = """
replicas = 3
failure_timeout = "6s"
progress_timeout = "30s"
quarantine_for = "5s"
"""
#: NATS is restarted if its streams do not answer for this long, with no fault in force.
NATS_PATIENCE_S = 20
COMMAND = {"command": ["sleep", "1"], "resources": {"devices_per_worker": 1}}


def ip(*words, inside=()):
    subprocess.run([*inside, "ip", *words], check=True)


class Yard:
    """The namespaces, all on one bridge, and the programs in them."""

    def __init__(self, folder, nats_server):
        self.folder, self.processes = folder, {}
        self._commands, self._inside, self._holders = {}, {}, []
        (folder / "cluster.toml").write_text(SETTINGS)
        for bridge in ("near", "far"):
            ip("link", "add", "name", bridge, "up", "type", "bridge")
        ip("link", "set", "lo", "up")
        ip("address", "add", "10.0.0.1/24", "dev", "near")
        for node in ADDRESS:
            self._add_node(node)
        for node in SERVERS:
            self._commands[node] = node, (nats_server, "-c", self._nats_config(node))
        for node in CONTROLS:
            for service in subjects.SERVICES:
                words = ("serve", service, "--config", folder / "cluster.toml")
                self._commands[f"{service}-{node[-1]}"] = node, (*PODYARD, *words)
        for node in HOSTS:
            words = ("--name", node, "--address", ADDRESS[node], "--dir", folder / node)
            self._commands[node] = node, (*PODYARD, "executor", *words, "--devices", "2")

    def _add_node(self, node):
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holders.append(holder)
        holder.stdout.readline()
        inside = self._inside[node] = ("nsenter", "--net", "--target", str(holder.pid))
        peer = ("peer", "name", "eth0", "netns", str(holder.pid))
        ip("link", "add", "name", node, "master", "near", "up", "type", "veth", *peer)
        ip("address", "add", f"{ADDRESS[node]}/24", "dev", "eth0", inside=inside)
        for link in ("lo", "eth0"):
            ip("link", "set", link, "up", inside=inside)

    def _nats_config(self, node):
        routes = [f"nats://{ADDRESS[other]}:6222" for other in SERVERS if other != node]
        config = {
            "server_name": node,
            "listen": f"{ADDRESS[node]}:4222",
            "jetstream": {"store_dir": str(self.folder / node), "sync_interval": "always"},
            "cluster": {"name": "yard", "listen": f"{ADDRESS[node]}:6222", "routes": routes},
        }
        (path := self.folder / f"{node}.conf").write_text(json.dumps(config))
        return path

    def start(self, *names):
        for name in names or self._commands:
            node, command = self._commands[name]
            settings = {"PODYARD_URL": URL, "PODYARD_CHECKPOINT_ROOT": str(self.folder / "saved")}
            with (self.folder / f"{name}.log").open("ab") as log:
                self.processes[name] = subprocess.Popen(
                    [*self._inside[node], *command],
                    env=os.environ | settings,
                    stdout=log,
                    stderr=log,
                )

    def signal(self, name, number):
        """To a program and all that it started."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.processes[name].pid)
            for member in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    member.send_signal(number)

    def restart(self, *names):
        for name in names:
            self.signal(name, signal.SIGKILL)
            self.processes[name].wait()
        self.start(*names)

    def move(self, nodes, bridge):
        for node in nodes:
            ip("link", "set", node, "master", bridge)

    def close(self):
        for name, process in self.processes.items():
            self.signal(name, signal.SIGKILL)
            process.wait()
        for holder in self._holders:
            holder.communicate()


class Chaos:
    def __init__(self, yard, client, options):
        self.yard, self.client, self.options = yard, client, options
        self.random = random.Random(options.seed)
        self.faults = Counter()
        self.trainings, self.commands = [], []
        self.surprises = []
        self.nats_restarts = 0
        self._struck = set()
        self._worker_pids = []
        self._raging = True

    def training(self, **size):
        job = {"program": "toy:program", "steps": self.options.steps, "workdir": PROGRAMS}
        job |= {"params": {"pace": 0.02}, "checkpoint": {"every_steps": 25}}
        return job | {"resources": {"devices_per_worker": 1}} | size

    async def run(self):
        reference = await self.client.wait(await self.client.submit(self.training()), timeout=300)
        if reference.state != "completed":
            raise SystemExit(f"the undisturbed run {reference.state}: {reference.reason}")
        async with asyncio.TaskGroup() as group:
            group.create_task(self._keep_training())
            group.create_task(self._keep_submitting())
            while not self._worker_pids:
                await asyncio.sleep(0.1)
            while self.faults.total() < self.options.faults:
                self._strike(group)
                await asyncio.sleep(self.random.uniform(0, 2 * self.options.pause))
            self._raging = False
        return reference, await self.client.wait(self.trainings + self.commands, timeout=300)

    async def _keep_training(self):
        """One elastic job at a time, each on as many hosts as are well."""
        while self._raging:
            elastic = {"min_workers": 1, "initial_workers": 3, "max_workers": 3}
            self.trainings.append(await self.client.submit(self.training(elastic=elastic)))
            while self._raging:
                status = await self.client.status(self.trainings[-1])
                self._worker_pids = [w.pid for w in status.workers if w.state == "active" and w.pid]
                if status.state in ENDED:
                    break
                await asyncio.sleep(0.5)

    async def _keep_submitting(self):
        while self._raging:
            self.commands.append(await self.client.submit(COMMAND))
            await asyncio.sleep(2)

    def _strike(self, group):
        pick, yard = self.random.choice, self.yard
        services = [name for name in yard.processes if name not in ADDRESS]
        # A NATS election takes several seconds, and a host needs as many to load a program.
        target = pick(["service"] * 10 + ["nats"] * 2 + ["host"] * 2 + ["worker", "network"] * 3)
        seconds = pick([0.5, 1, 3, 8])
        if target == "network":
            nodes = self.random.sample(list(ADDRESS), pick([1, 1, 2, 3]))
            fault, names = "partition", [f"link {node}" for node in nodes]
            begin, end = (lambda b=bridge: yard.move(nodes, b) for bridge in ("far", "near"))
        elif target == "worker":
            ours = {p.pid: p for p in psutil.Process().children(recursive=True)}
            if not (workers := [ours[pid] for pid in self._worker_pids if pid in ours]):
                return
            worker, fault = pick(workers), pick(["SIGKILL", "SIGSTOP"])
            names, self._worker_pids = [f"worker {worker.pid}"], []
            begin, end = (lambda s=s: send(worker, s) for s in (fault, "SIGCONT"))
        else:
            name = pick({"service": services, "nats": SERVERS, "host": HOSTS}[target])
            fault, names = pick(["SIGKILL", "SIGSTOP"]), [name]
            begin, end = (lambda s=s: self._signal(name, s, fault) for s in (fault, "SIGCONT"))
        if self._struck.isdisjoint(names):
            self._struck.update(names)
            self.faults[f"{fault} {target}" if target != "network" else fault] += 1
            with (yard.folder / "faults.log").open("a") as log:
                print(f"{time.time():.2f} {fault} {names} for {seconds} s", file=log)
            begin()
            group.create_task(self._heal(names, seconds, end))

    def _signal(self, name, what, fault):
        if (what, fault) == ("SIGCONT", "SIGKILL"):
            self.yard.processes[name].wait()
            self.yard.start(name)
        else:
            self.yard.signal(name, signal.Signals[what])

    async def _heal(self, names, seconds, end):
        await asyncio.sleep(seconds)
        end()
        self._struck.difference_update(names)

    async def supervise(self):
        """No program should end unless we end it."""
        while True:
            for name, process in self.yard.processes.items():
                if name not in self._struck and (code := process.poll()) is not None:
                    self.surprises.append(f"{name} exited by itself with code {code}")
                    self.yard.start(name)
            await asyncio.sleep(0.1)

    async def mend_nats(self):
        """Restart all the servers if streams stall, as when NATS 2.10 leaves one cut off."""
        client, well_at = await self.client.bus(), time.monotonic()
        while True:
            await asyncio.sleep(2)
            if self._struck or await streams_answer(client):
                well_at = time.monotonic()
            elif time.monotonic() - well_at > NATS_PATIENCE_S and not self._struck:
                self.yard.restart(*SERVERS)
                self.nats_restarts += 1
                well_at = time.monotonic()


def send(process, name):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.send_signal(signal.Signals[name])


def bits(checkpoint):
    import jax

    leaves = jax.tree.leaves(podyard.load(checkpoint))
    return hashlib.sha256(b"".join(leaf.tobytes() for leaf in leaves)).hexdigest()


async def stored_events(client, service):
    async for batch in streams.scan(client, subjects.log_stream(service), 0):
        for stored in batch:
            for event in decode_record(stored.data, service).events:
                yield json.loads(bytes(event))


async def judge(chaos, reference, statuses):
    """Everything that is wrong."""
    wrong, seen = list(chaos.surprises), Counter()
    wrong += [f"{s.job_id} {s.state}: {s.reason}" for s in statuses if s.state != "completed"]
    expected = bits(reference.checkpoint)
    for status in statuses[: len(chaos.trainings)]:
        if status.state == "completed" and bits(status.checkpoint) != expected:
            wrong.append(f"{status.job_id} has other bits than the undisturbed run")
    client = await chaos.client.bus()
    for service in ("scheduler", "membership"):
        async for event in stored_events(client, service):
            kind, job_id = event["type"], event.get("job_id")
            if kind == "GenerationStarted" and seen["Finished", job_id]:
                wrong.append(f"{job_id} ran again after its end")
            if kind != "StateChanged" or event["state"] in ENDED:
                seen[kind, job_id] += 1
    for kind in ("Submitted", "StateChanged", "Finished"):
        found = {job_id: count for (name, job_id), count in seen.items() if name == kind}
        if found != {status.job_id: 1 for status in (reference, *statuses)}:
            wrong.append(f"not exactly one {kind} for each acknowledged job: {found}")
    return wrong


async def main(options, folder):
    began = time.monotonic()
    with contextlib.closing(Yard(folder, os.environ["CHAOS_NATS_SERVER"])) as yard:
        yard.start()
        await form_streams(URL, lambda: yard.restart(*SERVERS))
        async with podyard.AsyncClient(URL, user="admin", timeout=300) as client:
            chaos = Chaos(yard, client, options)
            supervising = asyncio.create_task(chaos.supervise())
            mending = asyncio.create_task(chaos.mend_nats())
            reference, statuses = await chaos.run()
            wrong = await patiently(lambda: judge(chaos, reference, statuses))
            supervising.cancel()
            mending.cancel()
    logs = "".join(path.read_text(errors="replace") for path in folder.glob("*.log"))
    report = {
        "seconds": round(time.monotonic() - began),
        "faults": dict(sorted(chaos.faults.items())),
        "training_jobs": len(chaos.trainings),
        "their_generations": sum(status.generation for status in statuses[: len(chaos.trainings)]),
        "command_jobs": len(chaos.commands),
        "terms_of_leaders": logs.count('"message":"ready"'),
        "leaders_fenced": logs.count('"message":"stood down"'),
        "restarts_of_stalled_nats": chaos.nats_restarts,
        "wrong": wrong,
    }
    print(json.dumps(report, indent=2))
    return not wrong


def enter_namespaces():
    """As root of a user namespace, this process may make networks and nothing else."""
    unshare = ["unshare", "--user", "--map-root-user", "--net"]
    trial = "ip link add name near type bridge && ip link add name one type veth peer name two"
    try:
        subprocess.run(
            [*unshare, "sh", "-c", f"{trial} && nsenter -V"], check=True, capture_output=True
        )
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", b"").decode().strip() or error
        print(f"cannot make network namespaces here: {cause}", file=sys.stderr)
        sys.exit(NO_NAMESPACES)
    # The server may have to be fetched, and inside there is no network to fetch it from.
    os.environ.update(CHAOS_INSIDE=str(os.getpid()), CHAOS_NATS_SERVER=str(find_nats_server()))
    os.execvp("unshare", [*unshare, sys.executable, *sys.argv])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--pause", type=float, default=1.5, help="mean seconds between faults")
    parser.add_argument("--steps", type=int, default=150, help="of each training job")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if os.environ.get("CHAOS_INSIDE") != str(os.getpid()):
        enter_namespaces()
    folder = Path(tempfile.mkdtemp(prefix="podyard-chaos-"))
    print(f"Logs are in {folder}, which is kept if the run fails.", file=sys.stderr)
    if not asyncio.run(main(options, folder)):
        sys.exit(1)
    shutil.rmtree(folder)
