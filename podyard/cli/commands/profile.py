import shlex
from pathlib import Path

from podyard.cli.options import JobId, Json, Url
from podyard.cli.output import FAILED, note, print_json, say
from podyard.client import AsyncClient
from podyard_shared.wording import counted, ranks_in_words


async def command(
    job: JobId,
    /,
    *,
    steps: int = 3,
    to: Path | None = None,
    rank: int | None = None,
    timeout: str = "15m",
    url: Url = None,
    json: Json = False,
) -> int:
    """Record JAX's trace of a running job's next steps, and copy it to this machine.

    Parameters
    ----------
    steps
        How many whole steps to record.
    to
        The folder to copy into; by default one named after the job.
    rank
        Only this rank; by default all.
    timeout
        How long to wait for the steps.
    """
    async with AsyncClient(url) as client:
        note(f"Recording {counted(steps, 'step')} of {job}.")
        profile = await client.profile(job, steps, to, rank=rank, timeout=timeout)
    failed = [one for one in profile.ranks if one.error]
    for one in failed:
        note(f"rank {one.rank} has no trace: {one.error}")
    if json:
        print_json(profile)
    else:
        whole = [one for one in profile.ranks if not one.error]
        ranks, first = ranks_in_words(one.rank for one in whole), whole[0]
        say(f"recorded {ranks} to {profile.to}")
        say(f"rank {first.rank} has steps {first.first_step} to {first.last_step}")
        say(f"open it with: uvx xprof --logdir {shlex.quote(profile.to)}")
        if any(name.endswith(".trace.json.gz") for name in profile.files):
            say("or open one rank's .trace.json.gz at https://ui.perfetto.dev")
    return FAILED if failed else 0
