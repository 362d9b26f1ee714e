import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

import msgspec
from cyclopts import Parameter

from podyard.cli import compiling
from podyard.cli.options import JobFile, Json, Overrides
from podyard.cli.output import note, print_json, say
from podyard.job_file import files_of, load_job
from podyard_executor.workspace.environments import Environment
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput, parse_duration


def command(
    file: JobFile,
    /,
    *,
    overrides: Overrides = None,
    compile: Annotated[bool, Parameter(negative=(), show_default=False)] = False,
    target: Annotated[str | None, Parameter(name="--for")] = None,
    slices: int = 1,
    timeout: str = "10m",
    json: Json = False,
) -> None:
    """Check a job without a cluster: its fields, its folder, and that its program loads.

    Parameters
    ----------
    compile
        Also compile it for a TPU, which need not be here, and see that it fits in a chip's memory.
    target
        The slice to compile for, such as v5e-16; by default the job's accelerator and topology.
    slices
        How many such slices.
    timeout
        How long the program may take to load and compile.
    """
    spec = load_job(file, overrides=overrides or ())
    files = files_of(spec)
    size = sum(file.size for file in files)
    module = ["podyard_executor.tools.check"]
    if compile or target or slices != 1:
        module = compiling.compiler(spec, target, slices)
    program = _load_program(spec, module, parse_duration(timeout)) if spec.program else {}
    if compiled := program.get("compiled"):
        compiling.require_fit(compiled)
    if json:
        print_json({"ok": True, "job": spec, "files": len(files), "bytes": size, **program})
        return
    say(f"{file}: the job {spec.name} is valid")
    say(f"  ships {len(files):,} files, {size / 1024:,.0f} KiB, from {spec.workdir}")
    if program:
        partitions = f", {program['partitions']} partitions" if "partitions" in program else ""
        say(f"  {program['parameters']:,} parameters{partitions}")
    if counts := program.get("device_counts"):
        say(f"  can run on these numbers of devices: {', '.join(map(str, counts))}")
    if compiled:
        say("\n".join(compiling.describe(compiled)))


def _load_program(spec: JobSpec, module: list[str], timeout: float) -> dict[str, Any]:
    try:
        done = subprocess.run(
            [_python(spec, timeout), "-B", "-P", "-m", *module],
            input=msgspec.json.encode(spec),
            cwd=spec.workdir,
            env=os.environ | spec.env,
            capture_output=True,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"{spec.program} did not load in {timeout:g} s") from None
    # The program may print too, even at exit.
    for line in reversed(done.stdout.splitlines()):
        if line.startswith(b'{"ok": '):
            verdict: dict[str, Any] = msgspec.json.decode(line)
            if not verdict.pop("ok"):
                raise InvalidInput(f"{spec.program}: {verdict['message'].rstrip()}")
            del verdict["message"]
            return verdict
    said = done.stderr.decode(errors="replace")[-2000:]
    raise InvalidInput(f"{spec.program} exited with {done.returncode} as it loaded\n{said}".strip())


def _python(spec: JobSpec, timeout: float) -> str:
    """One that has the job's requirements. Its environment is held until this process ends."""
    if not spec.requirements:
        return sys.executable
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "podyard"
    environment = Environment(cache / "environments", "", spec, Path(spec.workdir or ""))
    if installer := environment.installer:
        note(f"installing {', '.join(spec.requirements)}")
        done = subprocess.run(
            installer,
            cwd=spec.workdir,
            env=os.environ | spec.env,
            capture_output=True,
            timeout=timeout,
        )
        if done.returncode:
            said = (done.stdout + done.stderr).decode(errors="replace")[-2000:]
            raise InvalidInput(f"cannot install the requirements\n{said}".strip())
    return environment.python
