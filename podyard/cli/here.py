"""`podyard run --here`: a job in the foreground, with the terminal and no cluster."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import NoReturn

import msgspec

from podyard.cli.output import note, print_json
from podyard.cli.packages import install
from podyard.local.folder import data_home
from podyard.submission_checks import with_secrets
from podyard_executor.common.tool_messages import RunHere
from podyard_executor.processes.process_tree import job_environment
from podyard_executor.workspace import job_variables
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput
from podyard_shared import current_job, job_ids
from podyard_shared.topology.accelerators import parse_shape

_INSTALL_S = 3600.0


def run_here(spec: JobSpec, json: bool) -> int:
    """Run the job in its own folder. This process becomes it, unless a debugger is attached."""
    spec = with_secrets(spec)
    for source in filter(None, (spec.checkpoint.resume_from, spec.checkpoint.init_from)):
        if job_ids.is_job_id(source):
            raise InvalidInput(
                f"--here knows no job {source}; run `podyard fetch {source} --checkpoint`, and "
                "give the folder"
            )
    job_id = job_ids.from_seed(f"{os.getpid()} {time.time()}")
    workdir = Path(spec.workdir or ".").absolute()
    python, environment = sys.executable, _environment(job_id, spec, workdir)
    if spec.has_packages:
        packages = install(spec, _INSTALL_S)
        python, environment = packages.python, packages.activate(environment)
    note(f"Running {spec.name} here, in {workdir}.")
    os.chdir(workdir)
    if spec.command:
        return _run_command(spec.command, environment, job_id, json)
    order = RunHere(job_id, spec, _devices(spec), json)
    if spec.has_packages or not sys.gettrace():
        _become_program(python, order, environment)
    from podyard_executor.tools import here

    os.environ.update(environment)
    return here.run(order)


def _become_program(python: str, order: RunHere, environment: Mapping[str, str]) -> NoReturn:
    # Python reads PYTHONHASHSEED only as it starts, and the same bits may depend on that.
    with tempfile.TemporaryFile() as file:
        file.write(msgspec.json.encode(order))
        file.seek(0)
        os.set_inheritable(file.fileno(), True)
        _become(
            [python, "-P", "-m", "podyard_executor.tools.here", str(file.fileno())], environment
        )


def _environment(job_id: str, spec: JobSpec, workdir: Path) -> dict[str, str]:
    """That of the only worker. Its checkpoints never go where a real run of the job would look."""
    (folder := data_home().absolute() / "checkpoints" / job_id).mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    own = (
        current_job.variables(job_id, spec, workdir)
        | job_variables.of_host("here", "127.0.0.1", str(folder))
        | job_variables.of_rank(generation=1, rank=0, workers=1, coordinator=coordinator)
    )
    return job_environment(os.environ, job_variables.FIXED_HASH_SEED | spec.env | own)


def _devices(spec: JobSpec) -> int:
    """How many devices the job starts with on a cluster."""
    asked, elastic = spec.resources, spec.elastic
    if asked.topology:
        return prod(parse_shape(asked.topology))
    workers = asked.workers or 1
    if elastic:
        workers = min(max(elastic.initial_workers, elastic.min_workers), elastic.max_workers)
    return workers * (asked.devices_per_worker or 1)


def _run_command(
    words: Sequence[str], environment: Mapping[str, str], job_id: str, json: bool
) -> int:
    try:
        if not json:
            _become(words, environment)
        code = subprocess.call(words, env=environment, stdout=sys.stderr)
    except OSError as error:
        raise InvalidInput(f"cannot run {words[0]!r}: {error.strerror}") from None
    print_json({"job_id": job_id, "state": "failed" if code else "completed", "exit_code": code})
    return code if code >= 0 else 128 - code


def _become(words: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    sys.stdout.flush()
    os.execvpe(words[0], list(words), environment)
