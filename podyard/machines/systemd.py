"""Installing one of Podyard's units, so that it runs now and after every boot."""

import os
import shlex
import shutil
import subprocess
import sys
from importlib import resources
from pathlib import Path

from podyard.errors import PodyardError
from podyard_proto.parsing import InvalidInput
from podyard_shared import atomic

#: How the units name Podyard's program. That of this installation takes its place.
_PROGRAM = "/opt/podyard/bin/podyard"
_TIMEOUT_S = 120


def require() -> None:
    """Raise `InvalidInput` unless this process can install a unit."""
    if not (Path("/run/systemd/system").is_dir() and shutil.which("systemctl")):
        raise InvalidInput("this machine does not run systemd; add --foreground to run it here")
    if os.geteuid() != 0:
        raise InvalidInput("only root can install a service; use sudo, or add --foreground")


def install(name: str) -> None:
    """Write the unit, and start it anew."""
    unit = (resources.files("podyard.machines") / "units" / f"{name}.service").read_text()
    program = shlex.join([sys.executable, "-P", "-m", "podyard"]).replace("%", "%%")
    target = Path(f"/etc/systemd/system/{name}.service")
    target.parent.mkdir(parents=True, exist_ok=True)
    atomic.write(target, unit.replace(_PROGRAM, program).encode(), mode=0o644)
    call("systemctl", "daemon-reload")
    call("systemctl", "enable", name)
    call("systemctl", "restart", name)


def call(*words: str) -> None:
    try:
        done = subprocess.run(words, capture_output=True, text=True, timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise PodyardError(f"`{shlex.join(words)}` took over {_TIMEOUT_S} s") from None
    if done.returncode:
        raise PodyardError(f"`{shlex.join(words)}` failed: {done.stderr.strip()[-600:]}")
