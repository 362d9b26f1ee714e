import asyncio
import os
import sys
import uuid
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from podyard import bundles
from podyard.cli import compiling
from podyard.cli.options import JobFile, Json, Overrides
from podyard.cli.output import print_json, say
from podyard.cli.packages import install
from podyard.job_file import files_of, is_bare_name, load_job
from podyard.submission_checks import check_package_files, remarks
from podyard_executor.common.tool_messages import CompileFor, ProgramRefused, ProgramReport
from podyard_executor.processes.tool_process import NoAnswer, TimedOut, ToolProcess
from podyard_proto.job import JobSpec
from podyard_proto.job_verbs import Submit
from podyard_proto.parsing import InvalidInput, parse_duration
from podyard_shared.job_checks import check_size, check_spec
from podyard_shared.job_ids import is_job_id

#: How much of a failed process's output is shown.
_OUTPUT_CHARS = 2000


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
    _check_as_submitted(spec, files)
    warnings = list(remarks(spec))
    size = sum(file.size for file in files)
    question: JobSpec | CompileFor = spec
    if compile or target or slices != 1:
        question = compiling.question(spec, target, slices)
    program = _load_program(spec, question, parse_duration(timeout)) if spec.program else None
    if program and program.compiled:
        compiling.require_fit(program.compiled)
    if json:
        found = _as_json(program) if program else {}
        shipped = {"files": len(files), "bytes": size}
        print_json({"ok": True, "job": spec, **shipped, "warnings": warnings, **found})
        return
    say(f"{file}: the job {spec.name} is valid")
    say(f"  ships {len(files):,} files, {size / 1024:,.0f} KiB, from {spec.workdir}")
    if program:
        _describe(program)
    for warning in warnings:
        say(f"  warning: {warning}")


def _check_as_submitted(spec: JobSpec, files: tuple[bundles.ShippedFile, ...]) -> None:
    """Raise `InvalidInput` for whatever `submit` would refuse on any cluster."""
    for field in ("resume_from", "init_from"):
        source = getattr(spec.checkpoint, field)
        if source and is_bare_name(source) and not is_job_id(source):
            raise InvalidInput(f"checkpoint.{field}: no folder or job is {source!r}")
    if not spec.bundle:
        if spec.has_packages:
            check_package_files(spec, {file.name for file in files})
        # Only packing tells whether each file can be read, and whether all of them fit.
        bundle = bundles.pack(Path(spec.workdir or "."), files)
        spec = msgspec.structs.replace(spec, bundle=bundle.digest, workdir=None)
    # The secrets need only be set where the job is submitted.
    check_spec(msgspec.structs.replace(spec, secrets=()))
    check_size(len(msgspec.json.encode(Submit(msgspec.to_builtins(spec), uuid.uuid4().hex))))


def _describe(program: ProgramReport) -> None:
    details = program.details
    partitions = f", {details['partitions']} partitions" if "partitions" in details else ""
    say(f"  {program.parameters:,} parameters{partitions}")
    if counts := program.device_counts:
        say(f"  can run on these numbers of devices: {', '.join(map(str, counts))}")
    if program.compiled:
        say("\n".join(compiling.describe(program.compiled)))


def _as_json(program: ProgramReport) -> dict[str, object]:
    optional = {"device_counts": program.device_counts, "compiled": program.compiled}
    present = {name: value for name, value in optional.items() if value}
    return {"parameters": program.parameters, **program.details, **present}


def _load_program(spec: JobSpec, question: JobSpec | CompileFor, timeout: float) -> ProgramReport:
    """Has a tool load the program, in the job's folder and with the job's environment."""
    python, variables = sys.executable, os.environ | spec.env
    if spec.has_packages:
        environment = install(spec, timeout)
        python, variables = environment.python, environment.activate(variables)
    tool: ToolProcess[ProgramReport | ProgramRefused] = ToolProcess(
        "tpu_compile" if isinstance(question, CompileFor) else "check",
        ProgramReport | ProgramRefused,
        # A check leaves nothing in the user's folder, not even __pycache__.
        variables | {"PYTHONDONTWRITEBYTECODE": "1"},
        python=python,
        folder=spec.workdir,
    )

    async def ask() -> ProgramReport | ProgramRefused:
        try:
            answer = await tool.ask(question, timeout)
            await tool.let_exit()  # The program may have temporary files to remove.
            return answer
        finally:
            await tool.close()

    try:
        answer = asyncio.run(ask())
    except TimedOut:
        raise TimeoutError(f"{spec.program} did not load in {timeout:g} s") from None
    except NoAnswer as error:
        if error.exit_code is None:
            raise OSError(f"cannot load {spec.program}: {error}") from None
        output = "\n".join(error.output)[-_OUTPUT_CHARS:]
        message = f"{spec.program} exited with {error.exit_code} as it loaded\n{output}"
        raise InvalidInput(message.strip()) from None
    if isinstance(answer, ProgramRefused):
        raise InvalidInput(f"{spec.program}: {answer.reason.rstrip()}")
    return answer
