import asyncio
import dataclasses
import os
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from podyard.cli.commands import executor
from podyard.cli.options import Json
from podyard.cli.output import note, print_json
from podyard.local import planning
from podyard.local.folder import data_home
from podyard.machines import host, systemd
from podyard_proto.parsing import InvalidInput
from podyard_shared.bus.join_tokens import Token

_TOKEN_VARIABLE = "PODYARD_TOKEN"


@dataclasses.dataclass(frozen=True)
class JoinFlags(executor.ExecutorFlags):
    url: Annotated[str | None, Parameter(parse=False)] = None
    name: str | None = None  # type: ignore[assignment]
    """The host's name, which starts with its pod's and a dash; by default POD-0, POD-1, ..."""
    address: str | None = None  # type: ignore[assignment]
    """Where the other hosts reach this one; by default where the control machine does."""
    pod: str | None = None
    """The pod that the token must be for."""


def command(
    token: Annotated[str | None, Parameter(env_var=_TOKEN_VARIABLE)] = None,
    /,
    *,
    foreground: bool = False,
    key_dir: Path | None = None,
    flags: Annotated[JoinFlags | None, Parameter(name="*")] = None,
    json: Json = False,
) -> None:
    """Make this machine a host of a secured cluster, and install its executor as a service.

    Given again, it keeps the host's name and key, and needs no token. Takes the executor's flags.

    Parameters
    ----------
    token
        From `podyard control` or `podyard access token`.
    foreground
        Run the executor in this process, as where there is no systemd.
    key_dir
        Where the host's key is kept; by default /etc/podyard/key, or with --foreground
        ~/.local/share/podyard/key.
    """
    flags, parsed = flags or JoinFlags(), Token.parse(token) if token else None
    if not foreground:
        systemd.require()
        if flags.dir or flags.worker_user or flags.http != JoinFlags.http:
            raise InvalidInput(
                "the service sets --dir, --worker-user and --http itself; they need --foreground"
            )
        host.prepare_jobs_user()
    usual = data_home() / "key" if foreground else Path("/etc/podyard/key")
    identity = asyncio.run(host.enrol(key_dir or usual, parsed, flags.name, flags.pod))
    address = flags.address or host.own_address(identity.servers)
    given = {
        field.name.replace("_", "-"): getattr(flags, field.name)
        for field in dataclasses.fields(flags)
        if getattr(flags, field.name) != field.default and field.name not in ("name", "address")
    }
    words = planning.as_words(given | {"pod": identity.pod})
    if not foreground:
        host.install(identity, address, words)
    if json:
        print_json({"name": identity.name, "pod": identity.pod, "address": address})
    else:
        note(f"This is {identity.name}, at {address}, in the cluster at {identity.servers}.")
    if foreground:
        # The executor takes this process's place, so that no job can read the token from it.
        own = planning.as_words({"url": identity.url, "name": identity.name, "address": address})
        os.environ.pop(_TOKEN_VARIABLE, None)
        sys.stdout.flush()
        os.execv(sys.executable, [*planning.PODYARD, "executor", *own, *words])
