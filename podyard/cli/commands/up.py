import signal
import time
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from podyard.cli.options import Dir, Json
from podyard.cli.output import export_line, note, print_json, say
from podyard.local.cluster import LocalCluster, Ready


def command(
    *,
    hosts: int | None = None,
    devices_per_host: int | None = None,
    pod: str | None = None,
    dir: Dir = None,
    config: Path | None = None,
    detach: Annotated[bool, Parameter(negative=(), show_default=False)] = False,
    json: Json = False,
) -> None:
    """Start a cluster on this machine, or whatever is missing of one.

    Parameters
    ----------
    hosts
        How many executors to start; 2 by default. With a source of pods in the config, 0 will do.
    devices_per_host
        How many CPU devices each offers; 1 by default.
    pod
        Emulate a pod, such as v5e-16, with CPU devices for its chips.
    config
        The cluster's config file. The services read it again when it changes.
    detach
        Return once the cluster is ready, and leave it running until `podyard down`.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    cluster = LocalCluster(dir)
    detach = detach or cluster.is_running()
    ready = cluster.up(
        hosts=hosts, devices_per_host=devices_per_host, pod=pod, config=config, detach=detach
    )
    try:
        if json:
            print_json(ready)
        else:
            _describe(cluster, ready, dir, detach)
        while not detach and cluster.is_running():
            time.sleep(0.5)
    except KeyboardInterrupt:
        if not detach:
            note("Stopping the cluster.")
            cluster.down()


def _describe(cluster: LocalCluster, ready: Ready, dir: Path | None, detach: bool) -> None:
    say(f"The cluster is ready. Its logs and checkpoints are in {cluster.folder.path}")
    for name, pid in ready.processes.items():
        say(f"  {name:<12}pid {pid}")
    if dir:
        say(f"To use it: {export_line('PODYARD_URL', ready.url)}")
    say("To see it in a browser: podyard web")
    down = f"podyard down --dir {dir}" if dir else "podyard down"
    say(f"To stop it: {down if detach else 'Ctrl-C'}")
