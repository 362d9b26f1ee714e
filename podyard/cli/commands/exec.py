import codecs
import sys
from typing import Annotated

from cyclopts import Parameter

from podyard.cli.options import JobId, Json, Url
from podyard.cli.output import note, print_json, printable
from podyard.client import AsyncClient
from podyard_proto.parsing import InvalidInput


async def command(
    job: JobId,
    /,
    *words: Annotated[str, Parameter(help="`--`, and then the command.")],
    rank: int = 0,
    url: Url = None,
    json: Json = False,
) -> int:
    """Run a command in the folder and environment of a job's worker, and exit with its code.

    Parameters
    ----------
    rank
        The worker beside which it runs.
    """
    if not words:
        raise InvalidInput("give a command after `--`: podyard exec JOB -- ls -l")
    utf8 = codecs.getincrementaldecoder("utf-8")
    decoders = {"stdout": utf8("replace"), "stderr": utf8("replace")}

    def show(data: bytes, stream: str) -> None:
        target = getattr(sys, stream)
        if target.isatty():
            target.write(printable(decoders[stream].decode(data)))
        else:
            target.buffer.write(data)
        target.flush()

    async with AsyncClient(url) as client:
        result = await client.exec(job, words, rank=rank, on_output=None if json else show)
    if json:
        print_json(result)
    if result.reason:
        note(f"podyard: the command did not finish: {result.reason}")
    return result.exit_code
