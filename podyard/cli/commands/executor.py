import dataclasses
import os
import re
import socket
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from podyard.cli.options import Json, Url
from podyard.client.address import require_url
from podyard.local.folder import data_home
from podyard_executor import agent
from podyard_executor.processes import proxies
from podyard_executor.settings import ExecutorSettings
from podyard_proto import subjects


@dataclasses.dataclass(frozen=True)
class ExecutorFlags(ExecutorSettings):
    url: Url = dataclasses.field(default=None, repr=False)  # type: ignore[assignment]
    name: str = re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname().partition(".")[0])[:63]
    """The host's name in the cluster."""
    dir: Path | None = None  # type: ignore[assignment]
    """A folder of its own; by default ~/.local/share/podyard/hosts/NAME."""


def command(
    *, flags: Annotated[ExecutorFlags | None, Parameter(name="*")] = None, json: Json = False
) -> int:
    """Offer this host's devices to a cluster. SIGTERM drains it; SIGINT stops it at once."""
    flags = flags or ExecutorFlags()
    folder = flags.dir or data_home() / "hosts" / subjects.token(flags.name, "host name")
    os.environ.update(proxies.exemptions(os.environ))
    return agent.run(dataclasses.replace(flags, url=require_url(flags.url), dir=folder))
