"""Train a small transformer on three hosts, kill one, bring it back, and compare the result.

Every service is a real process on a real nats-server. It all lives in a temporary folder.
"""

import asyncio
import runpy
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil

import podyard
from podyard.cli.progress_display import follow
from podyard.job_file import load_job
from podyard.local import processes
from podyard.local.cluster import LocalCluster

EXAMPLE = Path(__file__).parent / "tiny-gpt"
VICTIM = "host-1"


async def until(client, job, condition):
    async for status in client.watch(job, interval=0.1):
        if condition(status):
            return status
    raise SystemExit(f"The job ended early, {status.state}: {status.reason}")


def is_stepping_on(status, workers):
    return [worker.state for worker in status.workers] == ["active"] * workers


async def disturb(client, job, cluster, executor):
    """Kill a host a fifth of the way in, and start it again once the job has gone on without."""
    before = await until(client, job, lambda status: status.step >= status.steps / 5)
    family = [executor, *executor.children(recursive=True)]
    killed_at = time.time()
    processes.send(family, signal.SIGKILL)
    print(f"\n>>> SIGKILL to {VICTIM} and its worker, at step {before.step}", file=sys.stderr)

    smaller = await until(
        client, job, lambda s: s.generation > before.generation and is_stepping_on(s, 2)
    )
    print(f">>> The job goes on with two workers. Starting {VICTIM} again", file=sys.stderr)
    await asyncio.to_thread(cluster.up)
    return killed_at, smaller.generation


async def train(client, spec, meanwhile=None):
    job = await client.submit(spec)
    following = asyncio.create_task(follow(client, job, sys.stdout))
    result = await meanwhile(job) if meanwhile else None
    status = await following
    if status.state != "completed":
        raise SystemExit(f"The job {status.state}: {status.reason}")
    return status, result


async def run_both(cluster, ready):
    executor = psutil.Process(ready.processes[VICTIM])
    async with podyard.AsyncClient(ready.url) as client:
        heading("2. Training on three workers, one of which will be killed")
        disturbed, (killed_at, generation) = await train(
            client, EXAMPLE / "job.toml", lambda job: disturb(client, job, cluster, executor)
        )
        rows = await client.history(disturbed.job_id)
        resumed_at = min(row["time"] for row in rows if row["generation"] >= generation)
        print(f"From the kill to the next finished step: {resumed_at - killed_at:.2f} s")
        print(f"Loss: {rows[0]['metrics']['loss']:.2f} -> {rows[-1]['metrics']['loss']:.2f}")

        heading("3. The same job again, undisturbed, on one worker")
        alone = load_job(EXAMPLE / "job.toml", overrides=["elastic.max_workers=1"])
        undisturbed, _ = await train(client, alone)
    return disturbed.checkpoint, undisturbed.checkpoint


def compare(checkpoint, other):
    import jax

    state, expected = podyard.load(checkpoint), podyard.load(other)
    heading("4. A sample from the model")
    print(runpy.run_path(str(EXAMPLE / "train.py"))["sample"](state["params"]))

    heading("5. The two final checkpoints: parameters and optimiser state")
    same = jax.tree.leaves(jax.tree.map(lambda a, b: a.tobytes() == b.tobytes(), state, expected))
    numbers = sum(leaf.size for leaf in jax.tree.leaves(state))
    print(f"{sum(same)} of {len(same)} arrays ({numbers:,} numbers) are identical to the bit.")
    return all(same)


def heading(text):
    print(f"\n{text}", flush=True)


def main():
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="podyard-demo-") as folder:
        cluster = LocalCluster(Path(folder))
        try:
            heading("1. Starting a local cluster")
            ready = cluster.up(hosts=3)
            print(", ".join(f"{name} (pid {pid})" for name, pid in ready.processes.items()))
            web = (str(Path(sys.executable).with_name("podyard")), "web", "--url", ready.url)
            print(f"To watch in a browser, from another terminal: {shlex.join(web)}")
            checkpoints = asyncio.run(run_both(cluster, ready))
        finally:
            cluster.down(grace=0)
        same = compare(*checkpoints)
    print(f"\nDone in {time.monotonic() - started:.0f} s. The cluster and its files are gone.")
    return 0 if same else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
