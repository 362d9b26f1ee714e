import asyncio
import contextlib
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from podyard.access.roster import Server
from podyard.cli.options import Json
from podyard.cli.output import export_line, print_json, say
from podyard.errors import PodyardError
from podyard.local.folder import LOOPBACK
from podyard.machines import control_folder, systemd
from podyard_proto import subjects
from podyard_proto.access import MAX_TOKEN_HOSTS
from podyard_proto.parsing import InvalidInput
from podyard_shared import bus
from podyard_shared.wording import counted

if TYPE_CHECKING:
    from podyard.machines.control import ControlMachine

_TOKEN_S = 3600.0
_START_S = 120.0


def command(
    address: str | None = None,
    /,
    *,
    checkpoint_dir: str | None = None,
    hosts: int | None = None,
    pod: str = "main",
    foreground: bool = False,
    dir: Path | None = None,
    metrics_port: int = 9401,
    public_metrics: bool = False,
    json: Json = False,
) -> None:
    """Make this the control machine of a secured cluster, install it as a service, and print a
    token for the first hosts.

    Given again, it keeps every key and job, and renews the certificate.

    Parameters
    ----------
    address
        This machine as hosts and users reach it: HOST or HOST:PORT. The port is 4222 by default.
    checkpoint_dir
        Where jobs are kept: a gs:// or s3:// folder, or one that all hosts share.
    hosts
        How many hosts the token lets in, within an hour; at first 1, and later none.
    pod
        A name for those hosts.
    foreground
        Run in this process until it is interrupted, as where there is no systemd.
    dir
        With --foreground, the folder for keys, data and logs; by default
        ~/.local/share/podyard/control. The service has /var/lib/podyard.
    metrics_port
        With --foreground, the first of five ports for /metrics.
    public_metrics
        With --foreground, serve /metrics to the network, and not on loopback alone.
    """
    from podyard.machines.control import ControlMachine  # `--help` need not load cryptography.

    subjects.token(pod, "pod's name")
    if not 0 <= (hosts or 0) <= MAX_TOKEN_HOSTS:
        raise InvalidInput(f"a token is for at most {MAX_TOKEN_HOSTS:,} hosts, not {hosts}")
    if foreground:
        machine = ControlMachine(dir or control_folder(foreground=True))
        if machine.is_running():
            raise InvalidInput(f"a control machine already runs from {machine.folder.path}")
    else:
        systemd.require()
        if dir or public_metrics or metrics_port != 9401:
            raise InvalidInput(
                "--dir and the flags for metrics need --foreground; the service takes the latter "
                "from FLAGS, set with `systemctl edit podyard-control`"
            )
        machine = ControlMachine(control_folder(foreground=False))
    hosts = int(not machine.is_set_up) if hosts is None else hosts
    machine.set_up(Server.parse(address) if address else None, checkpoint_dir)
    if not foreground:
        systemd.install("podyard-control")
        _announce(machine, pod, hosts, json)
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            machine.start("0.0.0.0" if public_metrics else LOOPBACK, metrics_port)
            _announce(machine, pod, hosts, json)
            machine.wait()
    finally:
        machine.down()


def _announce(machine: "ControlMachine", pod: str, hosts: int, json: bool) -> None:
    token = asyncio.run(_first_token(machine, pod, hosts))
    url = machine.access.url("admin", subjects.ADMIN)
    if json:
        print_json({"url": url, "access": machine.access.path, "token": token})
    else:
        say(f"The control machine is up. Its settings are in {machine.config}.")
        say(f"To connect as admin:\n  {export_line('PODYARD_URL', url)}")
        say(f"To add users and hosts:\n  {export_line('PODYARD_ACCESS_DIR', machine.access.path)}")
        if token:
            say(f"Within an hour, on {counted(hosts, 'host')}:")
            print(f"  podyard join {token}")
    sys.stdout.flush()


async def _first_token(machine: "ControlMachine", pod: str, hosts: int) -> str | None:
    """It waits until the gatekeeper answers, also where no token is wanted."""
    from podyard.access import syncing

    deadline = time.monotonic() + _START_S
    while True:
        try:
            await syncing.sync(machine.access)
            break
        except bus.Unreachable as error:
            if time.monotonic() > deadline:
                raise PodyardError(f"{error}; the logs are in {machine.folder.logs}") from None
            await asyncio.sleep(0.2)
    return (await syncing.make_token(machine.access, pod, hosts, _TOKEN_S)).text if hosts else None
