from pathlib import Path

from podyard import backup
from podyard.cli.options import Json, Url
from podyard.cli.output import print_json, say
from podyard.client.address import require_url
from podyard.errors import PodyardError
from podyard_proto.parsing import InvalidInput
from podyard_proto.records import UnreadableLog
from podyard_shared import bus


async def command(file: Path, /, *, url: Url = None, json: Json = False) -> None:
    """Copy a running cluster's jobs, queues, bundles and output to a file. It needs an admin.

    Parameters
    ----------
    file
        Where to write it. It holds jobs' secrets, so only you can read it.
    """
    if file.is_dir() or not file.parent.is_dir():
        raise InvalidInput(f"cannot write {file}: give a file in a folder that exists")
    client = await bus.connect(require_url(url), name="backup")
    try:
        summary = await backup.back_up(client, file)
    except UnreadableLog as error:
        raise PodyardError(str(error), "unreadable") from None
    except backup.BUS_FAILURES as error:
        raise PodyardError(
            f"cannot read the cluster's streams; are you an admin? ({error})"
        ) from None
    finally:
        await bus.close(client)
    if json:
        print_json(summary)
    else:
        say(f"Wrote {file}: {summary}")
