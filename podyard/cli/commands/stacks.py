from typing import Annotated

from cyclopts import Parameter

from podyard.cli.options import JobId, Json, Url
from podyard.cli.output import FAILED, note, print_json, say
from podyard.client import AsyncClient
from podyard_shared.wording import counted, ranks_in_words


async def command(
    job: JobId,
    /,
    *,
    every: Annotated[bool, Parameter(name="--all", negative=(), show_default=False)] = False,
    url: Url = None,
    json: Json = False,
) -> int:
    """Show what every rank of a running job is doing, with ranks that are alike shown once.

    Parameters
    ----------
    every
        Also show Podyard's and Python's own background threads.
    """
    async with AsyncClient(url) as client:
        found = await client.stacks(job)
    if json:
        print_json(found)
    else:
        shown = [group for group in found.groups if every or not group.is_background]
        for group in shown:
            thread = "main thread" if group.is_main else f"thread {group.thread}".strip()
            title = f"{ranks_in_words(group.ranks)}: {group.process}, {thread}"
            say("\n    ".join([title, *group.frames]) + "\n")
        if hidden := len(found.groups) - len(shown):
            note(f"--all shows {counted(hidden, 'more stack')}, of background threads")
    for problem in found.problems:
        note(problem)
    return 0 if found.groups else FAILED
