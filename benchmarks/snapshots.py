"""What snapshots of a large state cost and give: their stall, their transfer, and a recovery.

python benchmarks/snapshots.py [stall transfer recovery] [--rounds 5]
"""

import argparse
import asyncio
import itertools
import multiprocessing
import os
import socket
import time
from statistics import median

import baselines
from checkpoints import listed
from elastic import FOR_EVER, new_cluster, wait_until

from podyard_executor.common import peers
from podyard_executor.common.protocol import Context
from podyard_executor.common.snapshot_slots import HEADER_BYTES, Slot
from podyard_proto.hosts import Peer
from podyard_proto.job import JobSpec

GIB = 2**30
#: A snapshot is written over the one before last, so the first two also pay for their memory.
FIRST_SNAPSHOTS = 2


def submit(cluster, workers, **params):
    spec = {"program": "random_state:program", "workdir": str(baselines.WORKLOADS)}
    spec |= {"steps": FOR_EVER, "params": params, "resources": {"workers": workers}}
    return cluster.client.submit(spec | {"tensorboard": False}, ship=False)


def stalls(cluster, job):
    """Yields how long each snapshot held the job up: the jumps in its time spent saving."""
    before = 0
    while True:
        now = wait_until(
            lambda least=before + 1e-3: (
                (spent := cluster.client.status(job).goodput.saving_s) > least and spent
            ),
            timeout=300,
            interval=1,
        )
        yield now - before
        before = now


def stall(options, hosts=2, mebibytes=1024):
    """A host's share is its shards of a sharded state, or its portion of a replicated one."""
    times = baselines.plain_steps(
        "random_state:bare_copies", hosts, 2 * options.rounds, mebibytes=mebibytes
    )
    bare = median(end - start for start, end in zip(times[0::2], times[1::2], strict=True))
    print(f"{mebibytes} MiB on {hosts} hosts: a bare copy of each one's share takes {bare:.3f} s")
    with new_cluster(hosts) as cluster:
        for kind in "sharded", "replicated":
            job = submit(cluster, hosts, mebibytes=mebibytes, sharded=kind == "sharded", idle=True)
            each = list(itertools.islice(stalls(cluster, job), FIRST_SNAPSHOTS + options.rounds))
            cluster.cancel_all()
            ours = median(each[FIRST_SNAPSHOTS:])
            print(f"  {kind}: stalls of {listed(each, 3)} s")
            print(f"    the later ones {ours / bare:.2f} times the copy (target: at most 1.3)")


def transfer(options):
    """Both sides have one process that sends 1 GiB of memory, and one that receives it."""
    source, target = Slot.create(), Slot.create()
    source.seal(1, source.fill(os.urandom(GIB // 64) for _ in range(64)))
    context = Context("job", JobSpec(program="a:b"), "a", "token", (source.fd,), "")
    fork = multiprocessing.get_context("fork")
    ports, listener = fork.SimpleQueue(), socket.create_server(("127.0.0.1", 0))

    async def serve_as_an_executor():
        server = await peers.serve("127.0.0.1", {"job": context}.get)
        ports.put(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    def serve_plainly():
        while True:
            with listener.accept()[0] as connection, open(source.fd, "rb", closefd=False) as file:
                connection.sendfile(file, HEADER_BYTES, GIB)

    def fetch_plainly():
        rest = target.overwrite(GIB)
        with socket.create_connection(listener.getsockname()) as connection:
            while rest:
                rest = rest[connection.recv_into(rest) :]

    servers = [
        fork.Process(target=run, daemon=True)
        for run in (lambda: asyncio.run(serve_as_an_executor()), serve_plainly)
    ]
    for server in servers:
        server.start()
    peer = Peer("a", "127.0.0.1", ports.get())
    fetch_plainly()  # This gives the target its memory.
    pairs = [
        (seconds(lambda: peers.fetch_snapshot(context, peer, target, 1)), seconds(fetch_plainly))
        for _ in range(options.rounds)
    ]
    for server in servers:
        server.kill()
    for slot in source, target:
        slot.free()
    ours, bare = (GIB / 1e9 / median(side) for side in zip(*pairs, strict=True))
    print(f"1 GiB from a peer, with its checksum: {ours:.2f} GB/s; bare sendfile {bare:.2f} GB/s")
    print(f"  {ours / bare:.2f} times (target: at least 0.6)")


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def recovery(options, hosts=4):
    """Each kill is of a new job, at a later moment after its first snapshot."""
    recoveries, redone = [], []
    with new_cluster(hosts) as cluster:
        client = cluster.client
        for turn in range(options.rounds):
            job = submit(cluster, hosts, mebibytes=options.mebibytes)
            next(stalls(cluster, job))
            time.sleep(options.settle + 3 * turn)
            before = client.status(job)
            killed_at = time.time()
            os.kill(before.workers[turn % hosts].pid, 9)

            def first_row(job=job, generation=before.generation + 1):
                return next((r for r in client.history(job) if r["generation"] == generation), None)

            row = wait_until(first_row, timeout=300, interval=1)
            assert "from this host's snapshot" in cluster.output(job), cluster.output(job)
            kept = next(r for r in client.history(job) if r["step"] == row["step"] - 1)
            cluster.cancel_all()
            recoveries.append(row["time"] - killed_at)
            redone.append(killed_at - kept["time"])
    print(f"{options.mebibytes} MiB on {hosts} hosts, killed worker to next step:")
    print(f"  {listed(recoveries)} s; median {median(recoveries):.2f} (target: under 5)")
    print(f"  work redone: {listed(redone)} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (stall, transfer, recovery)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--mebibytes", type=int, default=4096, help="the state to recover")
    parser.add_argument("--settle", type=float, default=20, help="seconds before the first kill")
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)
