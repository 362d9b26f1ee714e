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
    build, url = import_module(f"podyard_{service}.service").build, require_url(url)
    # The provisioner passes the URL on to the hosts that it starts on this machine.
    built = build(url=url) if service == "provisioner" else build()
    return run(built, url=url, config=config, http=http)
