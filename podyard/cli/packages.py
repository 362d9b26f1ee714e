"""Installing a job's packages on this machine, for `check` and `run --here`."""

import os
import subprocess
from pathlib import Path

from podyard.cli.output import note
from podyard_executor.workspace.environments import Environment
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput

#: How much of a failed installer's output is shown.
_OUTPUT_CHARS = 2000


def install(spec: JobSpec, timeout: float) -> Environment:
    """The environment with the job's packages, which are installed first if need be.

    It is never closed, so nobody deletes it while this process runs.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "podyard"
    environment = Environment(cache / "environments", "", spec, Path(spec.workdir or ""))
    if installer := environment.installer:
        note(f"installing {', '.join(spec.all_requirements) or environment.name}")
        done = subprocess.run(
            installer,
            cwd=spec.workdir,
            env=os.environ | spec.env,
            capture_output=True,
            timeout=timeout,
        )
        if done.returncode:
            said = (done.stdout + done.stderr).decode(errors="replace")[-_OUTPUT_CHARS:]
            raise InvalidInput(f"cannot install {environment.name}\n{said}".strip())
    return environment
