import os
import subprocess
import sys
from typing import Any

import msgspec

from podyard.cli.options import JobFile, Json, Overrides
from podyard.cli.output import print_json, say
from podyard.job_file import files_of, load_job
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput, parse_duration


def command(
    file: JobFile, /, *, overrides: Overrides = None, timeout: str = "10m", json: Json = False
) -> None:
    """Check a job without a cluster: its fields, its folder, and that its program loads.

    Parameters
    ----------
    timeout
        How long the program may take to load.
    """
    spec = load_job(file, overrides=overrides or ())
    files = files_of(spec)
    size = sum(file.size for file in files)
    program = _load_program(spec, parse_duration(timeout)) if spec.program else {}
    if json:
        print_json({"ok": True, "job": spec, "files": len(files), "bytes": size, **program})
        return
    say(f"{file}: the job {spec.name} is valid")
    say(f"  ships {len(files):,} files, {size / 1024:,.0f} KiB, from {spec.workdir}")
    if program:
        say(f"  {program['parameters']:,} parameters, {program['partitions']} partitions")


def _load_program(spec: JobSpec, timeout: float) -> dict[str, Any]:
    try:
        done = subprocess.run(
            [sys.executable, "-B", "-P", "-m", "podyard_executor.worker.check"],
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
