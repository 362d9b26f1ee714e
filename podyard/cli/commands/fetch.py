from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from rich import filesize, progress

from podyard.cli.describe import OUTPUTS_HINT
from podyard.cli.options import JobId, Json, Url
from podyard.cli.output import console, note, print_json, print_table, say
from podyard.client import AsyncClient
from podyard.client.job_files import JobFiles

Switch = Annotated[bool, Parameter(negative=(), show_default=False)]


async def command(
    job: JobId,
    path: str | None = None,
    /,
    *,
    to: Path | None = None,
    checkpoint: Switch = False,
    best: Switch = False,
    list_only: Annotated[Switch, Parameter(name="--list")] = False,
    url: Url = None,
    json: Json = False,
) -> None:
    """Copy a job's outputs, or its checkpoint, to this machine. Run it again to resume.

    Parameters
    ----------
    path
        Only this file or folder.
    to
        The folder to copy into; by default one named after the job. Its other files stay.
    checkpoint
        Copy the newest checkpoint in place of the outputs.
    best
        Copy the checkpoint that `keep_best` kept in place of the outputs.
    list_only
        Only list the files.
    """
    async with AsyncClient(url) as client:
        if list_only:
            _list(await client.files(job, checkpoint=checkpoint, best=best), job, path, json)
            return
        with _bar() as bar:
            task = bar.add_task("", total=None)
            fetched = await client.fetch(
                job,
                path,
                to=to,
                checkpoint=checkpoint,
                best=best,
                on_progress=lambda done, total: bar.update(task, completed=done, total=total),
            )
    for line in fetched.left_out:
        note(f"left out on {line}")
    if json:
        print_json(fetched)
    elif not fetched.files:
        _say_none(job)
    else:
        count, size = len(fetched.files), sum(file.size for file in fetched.files)
        files = f"{count:,} file{'s' * (count != 1)}, {filesize.decimal(size)}"
        there = size - fetched.transferred
        resumed = f" ({filesize.decimal(there)} was there already)" if there else ""
        say(f"fetched {files}, to {fetched.to}{resumed}")


def _list(found: JobFiles, job: str, path: str | None, json: bool) -> None:
    files = found.under(path)
    if json:
        print_json({"files": files, "left_out": found.left_out, "missing": found.missing})
        return
    rows = ((file.path.replace("\n", "\\n"), filesize.decimal(file.size)) for file in files)
    if files or found.missing:
        print_table(["path", "size"], rows)
    else:
        _say_none(job)
    for line in (*(f"left out on {line}" for line in found.left_out), *found.missing):
        note(line)


def _say_none(job: str) -> None:
    say(f"{job} has no outputs")
    note(OUTPUTS_HINT)


def _bar() -> progress.Progress:
    screen = console(stderr=True)
    return progress.Progress(
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=screen,
        transient=True,
        disable=not screen.is_terminal,
    )
