"""Setting up the machines of a secured cluster, with one command for each.

`control` is the machine with NATS and the services, and `host` one that joins with a token. Either
runs in the foreground, or as one of the `units` that `systemd` installs.
"""

from pathlib import Path

from podyard.local.folder import data_home

#: In a control machine's folder, this file has the URL by which its admin connects.
ADMIN_URL_FILE = "admin-url"


def control_folder(*, foreground: bool) -> Path:
    return data_home() / "control" if foreground else Path("/var/lib/podyard")
