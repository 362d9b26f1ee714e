"""What only the submitter's machine can check of a job: its secrets, packages and `$NAME`s."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput

_VARIABLE = re.compile(r"\$(?:([A-Z_][A-Z0-9_]*)\b|\{([A-Za-z_]\w*)\})")
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "fish"})


def with_secrets(spec: JobSpec, environment: Mapping[str, str] = os.environ) -> JobSpec:
    """The spec with each secret's value in `env`, which is how it travels.

    A secret that the environment lacks keeps the value that `env` already has.
    """
    values = {name: environment.get(name) or spec.env.get(name, "") for name in spec.secrets}
    for name, value in values.items():
        if not value.strip():
            raise InvalidInput(f"secrets: {name} is not set here, or is empty; export it first")
        if re.search("[\ud800-\udfff]", value):
            raise InvalidInput(f"secrets: the value of {name} is not UTF-8 text")
    return replace(spec, env=spec.env | values) if values else spec


def check_package_files(spec: JobSpec, shipped: Collection[str]) -> None:
    """Refuse a job whose hosts would lack a file that its packages need, or refuse its JAX."""
    # Imported here, so that other jobs are submitted faster.
    from podyard_executor.workspace import projects
    from podyard_executor.workspace.requirements import RequirementList

    workdir = Path(spec.workdir or ".")
    if spec.project:
        lock = projects.Lock.read(workdir)
        if spec.program and (refusal := projects.jax_refusal(lock.jax_versions)):
            raise InvalidInput(f"project: {refusal}")
        for name in projects.NEEDED_FILES:
            if not (workdir / name).is_file():
                raise InvalidInput(
                    f"project: {workdir} has no {name}; run `uv lock` there, or set `workdir` to "
                    "the project's folder"
                )
        field, needed = "project", [workdir / name for name in lock.deciding_paths]
    else:
        field, needed = "requirements", RequirementList.read(spec.all_requirements, workdir).files
    for name in (os.path.relpath(path, workdir) for path in needed if path.is_file()):
        if name.startswith("../"):
            raise InvalidInput(f"{field}: {name} is outside `workdir`, so it is not shipped")
        if name not in shipped:
            raise InvalidInput(
                f"{field}: {name} is ignored, so it is not shipped; add !{name} to .podyardignore"
            )


def remarks(spec: JobSpec, environment: Mapping[str, str] = os.environ) -> Iterator[str]:
    """What is valid, but is unlikely to do what its writer meant. No value is quoted."""
    words = spec.command or ()
    shell = next((at for at, word in enumerate(words) if Path(word).name in _SHELLS), len(words))
    has_script = any(re.fullmatch(r"-\w*c\w*", word) for word in words[shell:])
    for name in _variables_in(*(words[:shell] if has_script else words)):
        if name in spec.secrets:
            advice = "read it from the environment, since anyone on a host can see a command line"
        else:
            advice = 'read it from the environment, or write ["sh", "-c", "..."]'
        yield f"command: no shell runs it, so ${name} stays as it is written; {advice}"
    for name in _variables_in(*words[shell:]) if has_script else ():
        if name in spec.secrets:
            yield f"command: the shell may put ${name} on a command line, where others can see it"
    for key, value in spec.env.items():
        if key not in spec.secrets and _variables_in(value):
            yield f"env.{key}: a $NAME in it stays as it is written; `secrets` passes on a variable"
    for name in spec.secrets:
        if not (environment.get(name) or spec.env.get(name)):
            yield f"secrets: {name} is not set here, and must be where the job is submitted"


def _variables_in(*texts: str) -> list[str]:
    found = (match[1] or match[2] for text in texts for match in _VARIABLE.finditer(text))
    return list(dict.fromkeys(found))
