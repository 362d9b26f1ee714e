"""Which cluster is meant, and which user."""

import getpass
import os
import re

from podyard.errors import PodyardError
from podyard.local.folder import ClusterFolder
from podyard_shared.bus.login import Login


def find_url(url: str | None = None) -> str | None:
    """The given URL, else `PODYARD_URL`, else that of the default local cluster, if it is up."""
    return url or os.environ.get("PODYARD_URL") or ClusterFolder().url_if_running()


def require_url(url: str | None = None) -> str:
    if found := find_url(url):
        return found
    raise PodyardError("no cluster: start one with `podyard up`, or give --url or PODYARD_URL")


def user_of(login: Login) -> str:
    """The user to act as: `PODYARD_USER`, else the credentials' owner, else the OS user."""
    if named := os.environ.get("PODYARD_USER") or login.user:
        return named
    try:
        return re.sub(r"[^A-Za-z0-9_-]", "_", getpass.getuser())[:63]
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid{os.getuid()}"
