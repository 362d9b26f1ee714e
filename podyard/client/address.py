"""Which cluster is meant, and which user."""

import contextlib
import getpass
import os
import re

from podyard import machines
from podyard.errors import PodyardError
from podyard.local.folder import ClusterFolder
from podyard_shared.bus.login import Login


def find_url(url: str | None = None) -> str | None:
    """The given URL, else `PODYARD_URL`, else that of a cluster that is up on this machine."""
    given = url or os.environ.get("PODYARD_URL")
    return given or ClusterFolder().url_if_running() or _control_machine_url()


def _control_machine_url() -> str | None:
    for foreground in (True, False):
        folder = machines.control_folder(foreground=foreground)
        with contextlib.suppress(OSError):  # Only its owner can read it.
            if ClusterFolder(folder).url_if_running():
                return (folder / machines.ADMIN_URL_FILE).read_text()
    return None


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
