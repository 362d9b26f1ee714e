import dataclasses
import os
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from podyard import doctor
from podyard.cli.commands.executor import Flags
from podyard.cli.options import Json
from podyard.cli.output import FAILED, note, print_json, say
from podyard.client.address import find_url
from podyard.local.folder import data_home
from podyard_executor import hardware
from podyard_executor.processes import proxies
from podyard_proto import subjects
from podyard_proto.parsing import parse_duration

#: Where the systemd units keep a host's settings.
_UNIT_SETTINGS = "etc/podyard/podyard.env"


async def command(
    *,
    flags: Annotated[Flags | None, Parameter(name="*")] = None,
    storage: str | None = None,
    timeout: str = "2m",
    json: Json = False,
) -> int:
    """Test this host: devices, bus, clock, storage and a collective. Takes the executor's flags.

    Parameters
    ----------
    storage
        The checkpoint folder to try; by default PODYARD_CHECKPOINT_ROOT, else the local one.
    timeout
        How long the collective may take.
    """
    flags, seconds = flags or Flags(), parse_duration(timeout)
    if find_url(flags.url) is None:
        _log_in_as_the_executor(flags.sysroot / _UNIT_SETTINGS)
    folder = flags.dir or data_home() / "hosts" / subjects.token(flags.name, "host name")
    host = hardware.discover(dataclasses.replace(flags, dir=folder))
    os.environ.update(proxies.exemptions(os.environ, [host.info.address]))
    root = storage or os.environ.get("PODYARD_CHECKPOINT_ROOT") or data_home() / "checkpoints"
    findings = []
    async for finding in doctor.examine(host, flags.url, str(root), seconds):
        findings.append(finding)
        if not json:
            detail = finding.detail.replace("\n", "\n" + " " * 20)
            say(f"{finding.status:<8} {finding.check:<10} {detail}")
    ok = all(finding.status != "failed" for finding in findings)
    if json:
        print_json({"ok": ok, "host": host.info, "checks": findings})
    return 0 if ok else FAILED


def _log_in_as_the_executor(settings: Path) -> None:
    """Take the cluster's URL and the host's key from the file that only systemd otherwise reads."""
    try:
        lines = settings.read_text(errors="replace").splitlines()
    except FileNotFoundError:
        return
    except OSError as error:
        note(f"podyard: cannot read {settings}: {error.strerror}; run the doctor as root")
        return
    for line in lines:
        name, _, value = map(str.strip, line.partition("="))
        if name in ("PODYARD_URL", "PODYARD_CREDS"):
            os.environ.setdefault(name, value.strip("\"'"))
