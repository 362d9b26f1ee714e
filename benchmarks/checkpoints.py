"""The time to write a checkpoint of a sharded state, on a real local cluster.

python benchmarks/checkpoints.py [orbax limited] [--mebibytes 1024] [--rounds 3]
"""

import argparse
import os
import re
import tempfile
from pathlib import Path
from statistics import median

import baselines
from elastic import FOR_EVER, new_cluster, wait_until

from podyard_shared import storage
from support.object_stores import BUCKET, s3_server
from support.store_proxy import StoreProxy

HOSTS = 4
#: Each host's rate to the store, each way, in the part `limited`.
BYTES_PER_S = 25e6


def saves(cluster, workers, mebibytes, rounds, **spec):
    """The seconds from the end of each of a job's generations to the commit of its checkpoint.

    Also returns the newest checkpoint. The job is paused, so nothing else uses the processors.
    """
    client = cluster.client
    spec |= {"program": "random_state:program", "workdir": str(baselines.WORKLOADS)}
    spec |= {"steps": FOR_EVER, "params": {"mebibytes": mebibytes}, "tensorboard": False}
    job = client.submit(spec | {"resources": {"workers": workers}}, ship=False)

    def when(condition):
        return wait_until(lambda: condition(s := client.status(job)) and s, 600, interval=0.25)

    step = 0
    for number in range(rounds):
        if number:
            client.resume(job)
        when(lambda status, after=step: status.step > after)
        client.pause(job)
        paused = when(lambda status: status.state == "paused")
        step = paused.step
    events = list(client.events(job))
    cluster.cancel_all()
    ended, committed = (
        [event["time"] for event in events if event["type"] == kind]
        for kind in ("GenerationEnded", "CheckpointCommitted")
    )
    return [end - start for start, end in zip(ended, committed, strict=True)], paused.checkpoint


def orbax(options):
    size, rounds = options.mebibytes, options.rounds
    with new_cluster(HOSTS) as cluster:
        ours, checkpoint = saves(cluster, HOSTS, size, rounds, checkpoint={"keep": 1})
        files = len(list(storage.locate(checkpoint).files()))
    with tempfile.TemporaryDirectory() as folder:
        times = baselines.plain_steps(
            "random_state:orbax_saves", HOSTS, 2 * rounds, mebibytes=size, folder=folder
        )
    theirs = [end - start for start, end in zip(times[0::2], times[1::2], strict=True)]
    print(f"{size} MiB on {HOSTS} hosts: {listed(ours)} s; Orbax's own save {listed(theirs)} s")
    print(f"  {median(ours) / median(theirs):.2f} times Orbax (target: at most 1.2)")
    print(f"  {files} files (target: under 100)")


def limited(options):
    """A proxy limits each share's traffic. A host writes one share, and reads it back."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with (
        tempfile.TemporaryDirectory() as folder,
        s3_server(Path(folder)) as environment,
        StoreProxy(environment["AWS_ENDPOINT_URL"]) as proxy,
        new_cluster(HOSTS) as cluster,
    ):
        proxy.bytes_per_s = BYTES_PER_S
        proxy.link_of = lambda path: (
            found[1] if (found := re.search(r"process_(\d+)", path)) else "0"
        )
        spec = {"env": environment | {"AWS_ENDPOINT_URL": proxy.url}}
        spec["checkpoint"] = {"dir": f"s3://{BUCKET}/limited"}
        (one,), _ = saves(cluster, 1, options.mebibytes, 1, **spec)
        (many,), checkpoint = saves(cluster, HOSTS, options.mebibytes, 1, **spec)
        shares = [n for n in storage.locate(checkpoint, environment).children() if "process" in n]
    assert shares == [f"ocdbt.process_{number}" for number in range(HOSTS)], "a host stood in"
    print(f"{options.mebibytes} MiB to S3 at {BYTES_PER_S / 1e6:g} MB/s a host:")
    print(f"  one host {one:.1f} s, {HOSTS} hosts {many:.1f} s")
    print(f"  {one / many:.2f} times faster (target: at least 3)")


def listed(seconds, places=2):
    return ", ".join(f"{value:.{places}f}" for value in seconds)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (orbax, limited)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--mebibytes", type=int, default=1024, help="the size of the state")
    parser.add_argument("--rounds", type=int, default=3, help="saves for the part `orbax`")
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)
