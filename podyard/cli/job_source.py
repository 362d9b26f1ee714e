"""The job that `run` and `submit` are given: a job file, a Python file, or a command."""

import ast
from collections.abc import Iterable, Sequence
from pathlib import Path

from podyard.job_file import JobSource
from podyard_proto.parsing import InvalidInput


def job_source(verb: str, words: Sequence[str], after_dashes: Sequence[str]) -> JobSource:
    """`words` are all that are no flags, including those after `--`."""
    before = words[: len(words) - len(after_dashes)]
    if after_dashes and not before:
        return {"command": list(after_dashes)}
    if before and before[0].endswith(".py"):
        return _python_job(Path(before[0]).expanduser(), words[1:])
    if len(words) != 1:
        raise InvalidInput(
            "give a job file, a Python file, or `--` and a command: "
            f"podyard {verb} -- python main.py"
        )
    return Path(words[0])


def with_workers(overrides: Iterable[str] | None, workers: int | None) -> list[str]:
    size = [] if workers is None else ["elastic=null", f"resources.workers={workers}"]
    return [*(overrides or ()), *size]


def _python_job(path: Path, arguments: Sequence[str]) -> JobSource:
    """A script runs as `python FILE` would here. A file that only defines `program` is one."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"{path}: {error.strerror}") from None
    path, here = path.parent.resolve() / path.name, Path.cwd()
    name = "".join(c if (c.isascii() and c.isalnum()) or c == "_" else "-" for c in path.stem)[:63]
    if _is_program(source):
        if arguments:
            raise InvalidInput(f"{path.name} is a program, which takes --set params.NAME=VALUE")
        return {"name": name, "program": f"{path.stem}:program", "workdir": path.parent}
    workdir = here if path.is_relative_to(here) else path.parent
    command = ["python", str(path.relative_to(workdir)), *arguments]
    return {"name": name, "command": command, "workdir": workdir}


def _is_program(source: bytes) -> bool:
    """Whether the file defines `program` and never uses it, so that running it would do nothing."""
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError):
        return False  # The hosts' Python may be newer, and will say what is wrong otherwise.
    names = [node for node in ast.walk(module) if isinstance(node, ast.Name)]
    used = {name.id for name in names if isinstance(name.ctx, ast.Load)}
    defined = {node.name for node in module.body if isinstance(node, ast.FunctionDef)}
    for node in module.body:
        if isinstance(node, ast.Assign):
            defined |= {target.id for target in node.targets if isinstance(target, ast.Name)}
    has_main = any(isinstance(n, ast.If) and "__name__" in ast.unparse(n.test) for n in module.body)
    return "program" in defined - used and not has_main
