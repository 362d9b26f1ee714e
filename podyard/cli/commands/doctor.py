import dataclasses
import os
from typing import Annotated

from cyclopts import Parameter

from podyard import doctor
from podyard.cli.commands.executor import Flags
from podyard.cli.options import Json
from podyard.cli.output import FAILED, print_json, say
from podyard.local.folder import data_home
from podyard_executor import hardware
from podyard_proto import subjects
from podyard_proto.parsing import parse_duration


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
    folder = flags.dir or data_home() / "hosts" / subjects.token(flags.name, "host name")
    host = hardware.discover(dataclasses.replace(flags, dir=folder))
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
