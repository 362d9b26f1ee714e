import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from podyard import backup
from podyard.cli.options import Dir, Json, Url
from podyard.cli.output import print_json, say
from podyard.errors import PodyardError
from podyard.local import planning, processes
from podyard.local.folder import ClusterFolder, ClusterShape
from podyard_proto.parsing import InvalidInput
from podyard_proto.records import UnreadableLog
from podyard_shared import atomic, bus
from podyard_shared.settings.cluster import load_settings


async def command(
    file: Path,
    /,
    *,
    url: Url = None,
    dir: Dir = None,
    config: Path | None = None,
    json: Json = False,
) -> None:
    """Load a backup into a new cluster, before its services first start. It needs an admin.

    With no URL it makes a local cluster's folder, which `podyard up` then starts.

    Parameters
    ----------
    file
        What `podyard backup` wrote.
    config
        The cluster's config file, for `replicas` and `[retention]`.
    """
    if url and dir:
        raise InvalidInput("give --url or --dir, not both")
    if not file.is_file():
        raise InvalidInput(f"there is no file {file}")
    url = None if dir else url or os.environ.get("PODYARD_URL")
    settings = load_settings(config)
    try:
        contents = backup.survey(file)
    except UnreadableLog as error:
        raise InvalidInput(str(error)) from None
    with contextlib.nullcontext(url) if url else _local_server(dir, config) as found:
        client = await bus.connect(found, name="restore")
        try:
            await backup.restore(client, contents, settings)
        except backup.BUS_FAILURES as error:
            raise PodyardError(f"the restore failed; run it again, as an admin ({error})") from None
        finally:
            await bus.close(client)
    if json:
        print_json(contents.summary)
    else:
        then = (
            "the services and executors" if url else f"it: podyard up{f' --dir {dir}' * bool(dir)}"
        )
        say(f"Restored {contents.summary}. Now start {then}")


@contextlib.contextmanager
def _local_server(path: Path | None, config: Path | None) -> Iterator[str]:
    """A local cluster's NATS server, alone."""
    folder = ClusterFolder(path)
    folder.create()
    with folder.locked():
        if processes.running(folder):
            raise InvalidInput(f"a cluster is running in {folder.path}; restore into a new --dir")
        previous = folder.read_plan()
        shape = ClusterShape(config=str(config.absolute()) if config else None)
        plan = planning.make_plan(
            folder, previous.shape if previous else shape, previous, (), folder.checkpoints
        )
        atomic.write(folder.nats_config, planning.nats_config(folder, plan), mode=0o600)
        folder.write_plan(plan)
        with folder.log("nats").open("ab") as log:
            server = subprocess.Popen(plan.programs["nats"].command, stdout=log, stderr=log)
        try:
            yield plan.url
        finally:
            server.terminate()
            server.wait()
