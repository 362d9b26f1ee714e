from importlib import import_module
from pathlib import Path

from podyard.cli.options import Http, Json, Url
from podyard.client.address import require_url
from podyard_proto.subjects import Service
from podyard_shared.shell.main import run


def command(
    service: Service,
    /,
    *,
    config: Path | None = None,
    http: Http = "127.0.0.1:0",
    url: Url = None,
    json: Json = False,
) -> int:
    """Run one control service, until SIGTERM. Its log is JSON lines on standard error.

    Parameters
    ----------
    config
        The cluster's config file; it is read again when it changes.
    """
    built = import_module(f"podyard_{service}.service").build()
    return run(built, url=require_url(url), config=config, http=http)
