"""Running jobs as another OS user than the one who owns the executor's credentials.

The executor starts as root, reads its credentials, and gives root up for good. From then on it
opens files as the jobs' user, so no path or link of a job's can lead it anywhere that the job
could not go itself. Its real user id is one that nobody has, which keeps jobs from signalling it
and from reading its memory.
"""

import os
import pwd
import sys
from pathlib import Path
from typing import TypedDict

from podyard_proto.parsing import InvalidInput

#: A user id that distributions hand to no one, and that containers still map.
UNUSED_UID = 65533


def assume(name: str, folder: Path) -> None:
    """Become the jobs' user, by name or id. `folder` is made for that user if it is missing."""
    try:
        user = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except (KeyError, OverflowError):
        raise InvalidInput(f"--worker-user: this host has no user {name!r}") from None
    if user.pw_uid in (0, UNUSED_UID):
        raise InvalidInput(f"--worker-user: {name} could read the executor's credentials")
    if sys.platform != "linux" or os.geteuid() != 0:
        raise InvalidInput("--worker-user needs Linux, and an executor that is started as root")
    try:
        if not os.path.lexists(folder):
            folder.mkdir(mode=0o700, parents=True)
            os.chown(folder, user.pw_uid, user.pw_gid, follow_symlinks=False)
        os.initgroups(user.pw_name, user.pw_gid)
        os.setresgid(user.pw_gid, user.pw_gid, user.pw_gid)
        os.setresuid(UNUSED_UID, user.pw_uid, UNUSED_UID)
    except OSError as error:
        raise InvalidInput(f"--worker-user: cannot become {name}: {error}") from None
    os.environ.update(HOME=user.pw_dir, USER=user.pw_name, LOGNAME=user.pw_name)
    for path in (sys.executable, __file__):
        if not os.path.exists(path):
            raise InvalidInput(f"--worker-user: {name} cannot reach {path}; install it elsewhere")
    if not os.access(folder, os.W_OK | os.X_OK, effective_ids=True):
        raise InvalidInput(f"--worker-user: {name} cannot write in {folder}; give another --dir")
    # One closed folder, such as root's own, would turn every "not found" into "permission denied".
    os.environ["PATH"] = os.pathsep.join(filter(os.path.isdir, os.get_exec_path())) or os.defpath


class ChildUser(TypedDict, total=False):
    """The keyword of `subprocess` that sets a child's user."""

    user: int


def for_child() -> ChildUser:
    """Keywords for `subprocess`, so that a job's process has the jobs' user id and no other."""
    return {} if os.getuid() == os.geteuid() else {"user": os.geteuid()}
