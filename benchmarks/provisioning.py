"""How soon a preempted pod is asked for again, and what provisioned fleets cost.

python benchmarks/provisioning.py [replace spot month] [--traces FOLDER]

`replace` uses real processes. The others drive the real scheduler and provisioner on a simulated
cloud, in which a pod is paid for from when it gets capacity, and is ready 5 minutes later.
"""

import argparse
import csv
import heapq
import math
import os
import signal
import statistics
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

from podyard_proto import scheduler
from podyard_proto.inventory import HostInfo
from podyard_provisioner.orders import Survey
from podyard_provisioner.scale_down import idle_s
from podyard_scheduler.core import Scheduler

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import Cluster, wait_until
from support.provisioning import ProvisionedYard, source

START_S, DAY_S = 300, 86400
#: Pods of one host, which a job joins as slices.
CHIPS = 8
POD = {"accelerator": "v5e-8", "hosts": None}
SLICES = {"accelerator": "v5e", "topology": "2x4"}


def replace(_, kills=8):
    """With `max_pods = 1`, the dead pod must be deleted before another may be asked for."""
    for max_pods in 1, 2:
        from_seen, from_kill = [], []
        # Each kill is in a new zone, so that the back-off for early deaths never begins.
        zones = [f"zone-{n}" for n in range(kills + 1)]
        config = f"""[provision.spot]
            provider = "local"
            accelerator = "cpu"
            hosts = 2
            zones = {zones}
            max_pods = {max_pods}"""
        with (
            tempfile.TemporaryDirectory() as folder,
            Cluster(Path(folder), hosts=0, config=config) as cluster,
        ):
            spec = {"command": ["sleep", "3600"], "resumable": True, "resources": {"workers": 2}}
            job = cluster.submit(spec | {"retries": kills})
            for _ in range(kills):
                seen_s, kill_s = _preempt(cluster, job)
                from_seen.append(seen_s)
                from_kill.append(kill_s)
        for name, times in ("the first host lost", from_seen), ("the kill", from_kill):
            figures = f"median {statistics.median(times):.2f} s, worst {max(times):.2f} s"
            print(f"max_pods = {max_pods}, from {name} to the next request: {figures}")


def _preempt(cluster, job):
    client = cluster.client
    cluster.until(job, lambda status: [w.state for w in status.workers] == ["active"] * 2)
    (pod,) = wait_until(lambda: [p for p in client.pods() if p.state == "ready" and p.pids])
    killed_at = time.time()
    for pid in pod.pids:
        os.kill(pid, signal.SIGKILL)
    (new,) = wait_until(lambda: [p for p in client.pods() if p.name != pod.name], interval=0.25)
    lost = (e for e in client.events() if e["type"] == "HostChanged" and e["state"] == "lost")
    seen_at = min(e["time"] for e in lost if e["host"] in pod.hosts)
    return new.requested_at - seen_at, new.requested_at - killed_at


def spot(options):
    """The trace gives the market's places. Each removal preempts the pod in that place."""
    with (options.traces / "spot_bamboo_p3.csv").open() as file:
        rows = [(int(r["time_s"]), r["event"], r["node"]) for r in csv.DictReader(file)]
    print(
        "Useful share of the paid time, and useful pod-hours, by the pause at each change of size"
    )
    for name, replaces in ("provisioned", True), ("the first pods, never replaced", False):
        sizes, paid_s = _replay_spot(deque(rows), replaces)
        for pause_s in 0, 2, 10, 30:
            useful_s = sum(size * max(0, seconds - pause_s) for size, seconds in sizes)
            print(
                f"  {name}, {pause_s} s: {useful_s / paid_s:.1%}; {useful_s / 3600:.0f} of "
                f"{paid_s / 3600:.0f} paid, in {len(sizes)} generations"
            )


def _replay_spot(rows, replaces, most=32):
    """Returns each generation's size and length, and the paid time."""
    yard = ProvisionedYard(spot=source(**POD, spot=True, max_pods=most))
    cloud, began, places, generations = yard.cloud, yard.now, {}, []
    cloud.boot_s, cloud.delete_s = START_S, 60
    elastic = {"min_workers": 1, "max_workers": most, "initial_workers": most}
    job = yard.submit(resources=SLICES, resumable=True, elastic=elastic)
    for second in range(rows[-1][0] + 1):
        while rows and rows[0][0] <= second:
            _, event, place = rows.popleft()
            if event == "add" and (replaces or second == 0):
                places[place] = None
            elif event == "remove" and (pod := places.pop(place, None)) in cloud.machines:
                cloud.stop(pod)
        cloud.capacity, yard.now = len(places), began + second
        yard.step()
        running = {machine.name for machine in cloud.running}
        new = sorted(running - set(places.values()))
        for place, pod in places.items():
            if pod not in running:
                places[place] = new.pop() if new else None
        if not generations or generations[-1][0] != yard.hosts(job):
            generations.append([yard.hosts(job), 0])
        generations[-1][1] += 1
    return [(len(hosts), seconds) for hosts, seconds in generations], cloud.paid_s


def month(options):
    """The trace has 16 days, so it is played twice. Only the time within the month is paid."""
    with (options.traces / "lingjun_2023.csv").open() as file:
        fields = "submit_s", "runtime_s", "devices"
        once = [tuple(int(float(row[name])) for name in fields) for row in csv.DictReader(file)]
    end_s = options.days * DAY_S
    twice = once + [(at + 16 * DAY_S, *rest) for at, *rest in once]
    jobs = [job for job in twice if job[0] < end_s]

    yard = ProvisionedYard(pods=source(**POD, max_pods=options.max_pods))
    wait_s, paid_s = _replay_jobs(yard, jobs, end_s)
    print(f"provisioned: mean wait {wait_s:.0f} s, {paid_s * CHIPS / 3600:,.0f} device-hours")
    # The largest pool that waits longer, by bisection. That is to the fixed pool's advantage.
    low, high = max(devices for *_, devices in jobs) // CHIPS, options.max_pods + 1
    while high - low > 1:
        yard, pods = ProvisionedYard(), (low + high) // 2
        one_pod = {"kind": "v5e", "pod_topology": "2x4", "coordinates": (0, 0, 0)}
        yard.add(*(HostInfo(f"h{n}", CHIPS, pod=f"p{n}", **one_pod) for n in range(pods)))
        fixed_wait_s, _ = _replay_jobs(yard, jobs, end_s)
        print(f"  {pods} fixed pods: mean wait {fixed_wait_s:.0f} s", flush=True)
        low, high = (pods, high) if fixed_wait_s > wait_s else (low, pods)
    print(f"{low} fixed pods: {low * CHIPS * end_s / 3600:,.0f} device-hours")
    print(f"provisioned against fixed: {paid_s / (low * end_s):.2f}")


def _replay_jobs(yard, jobs, end_s):
    """Returns the jobs' mean wait, and the pod time that was paid for by `end_s`."""
    cloud, began, arrivals = yard.cloud, yard.now, deque(jobs)
    is_provisioned, cloud.boot_s = not yard.infos, START_S
    yard.core = Scheduler(yard.core.state, publish=False)
    waiting, waits, ends, paid_s = {}, [], [], None
    while arrivals or waiting or paid_s is None:
        while ends and ends[0][0] <= yard.now:
            yard.finish(heapq.heappop(ends)[1])
        while arrivals and began + arrivals[0][0] <= yard.now:
            at, run_s, devices = arrivals.popleft()
            job = yard.submit(math.ceil(devices / CHIPS), resources=SLICES, estimate=run_s)
            waiting[job] = began + at, run_s
        if is_provisioned:
            cloud.orders.clear()
            logged = len(yard.provisioner_log)
            yard.step()
            is_changing = yard.provisioner_log[logged:] or any(
                not isinstance(order, Survey) for order in cloud.orders
            )
        for event in yard.log:
            if isinstance(event, scheduler.Allocated) and event.job_id in waiting:
                submitted_at, run_s = waiting.pop(event.job_id)
                waits.append(yard.now - submitted_at)
                heapq.heappush(ends, (yard.now + run_s, event.job_id))
        yard.log.clear()
        if paid_s is None and yard.now >= began + end_s:
            paid_s = cloud.paid_s
        due = [began + arrivals[0][0] if arrivals else math.inf, *(at for at, _ in ends[:1])]
        due += [began + end_s] if paid_s is None else []
        if is_provisioned:
            pods = yard.provisioner.state.pods.values()
            is_changing = is_changing or any(p.state in ("requested", "leaving") for p in pods)
            due += [machine.boots_at for machine in cloud.machines.values()]
            context = yard.provisioner.context
            due += [
                yard.now + pod.site.settings.idle_for - idle_s(context, pod)
                for pod in pods
                if pod.state == "ready" and not pod.load
            ]
            due += [yard.now + 1] if is_changing else []
        yard.now = max(yard.now + 1, min(due))
    return statistics.mean(waits), paid_s


if __name__ == "__main__":
    parts = {part.__name__: part for part in (replace, spot, month)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--traces", type=Path, help="the folder with the two traces")
    parser.add_argument("--days", type=int, default=30, help="of `month`, up to 32")
    parser.add_argument("--max-pods", type=int, default=400, help="of `month`")
    options = parser.parse_args()
    if options.parts != ["replace"] and options.traces is None:
        parser.error("spot and month need --traces")
    for name in options.parts:
        parts[name](options)
