"""Finding nats-server, or unpacking the distribution's signed package of it."""

import fcntl
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from podyard.errors import PodyardError
from podyard_proto.parsing import InvalidInput

#: The first release that can sync each write before it acknowledges it.
OLDEST = (2, 10)
#: The oldest series that its makers still mend: they keep only the current one and the one before.
MAINTAINED = (2, 14)
PROGRAM = "nats-server"
#: Where Debian puts it, which is not on an ordinary user's PATH.
SYSTEM_FOLDER = "/usr/sbin"
DEBIAN_KEYS = "/usr/share/keyrings/debian-archive-keyring.gpg"
APT_TIMEOUT_S = 300


def find_nats_server(setting: str | None = None) -> Path:
    """Try the setting, `PODYARD_NATS_SERVER`, `PATH`, our own cache, then the apt mirror."""
    if chosen := setting or os.environ.get("PODYARD_NATS_SERVER"):
        path = Path(shutil.which(os.path.expanduser(chosen)) or chosen).absolute()
        if fault := _fault(path):
            where = "the nats_server setting" if setting else "PODYARD_NATS_SERVER"
            raise InvalidInput(f"{where} names {path}, which {fault}")
        return path

    for folder in (*os.get_exec_path(), SYSTEM_FOLDER):
        if (found := shutil.which(PROGRAM, path=folder)) and not _fault(Path(found)):
            return Path(found).absolute()

    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "podyard"
    cached = cache / PROGRAM
    if _fault(cached):
        if not (shutil.which("apt-get") and shutil.which("dpkg-deb")):
            raise _missing("none was found")
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / f"{PROGRAM}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if _fault(cached):  # Whoever held the lock may have fetched it.
                unpack_package(cached)
    return cached


def _fault(path: Path) -> str | None:
    """Why this program will not do as the server; `None` if it will."""
    try:
        said = subprocess.run([path, "--version"], capture_output=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"cannot be run: {getattr(error, 'strerror', None) or error}"
    if not (match := re.search(rb"nats-server\D*(\d+)\.(\d+)", said)):
        return "is not nats-server"
    major, minor = int(match[1]), int(match[2])
    if (major, minor) < OLDEST:
        return f"is version {major}.{minor}; Podyard needs {OLDEST[0]}.{OLDEST[1]} or newer"
    return None


def _missing(cause: str) -> PodyardError:
    if sys.platform == "darwin" or shutil.which("brew"):
        command = "brew install nats-server"
    elif shutil.which("apk"):
        command = "apk add nats-server"
    elif shutil.which("pacman"):
        command = "pacman -S nats-server"
    else:
        command = "go install github.com/nats-io/nats-server/v2@latest"
    return PodyardError(
        f"a local cluster needs nats-server {OLDEST[0]}.{OLDEST[1]} or newer, and {cause}.\n"
        f"Install it, and have it on PATH:\n  {command}"
    )


def unpack_package(target: Path, suite: str | None = None) -> None:
    """Fetch the distribution's package with apt, and unpack its program to `target`.

    apt checks the signatures as it always does, but keeps all its state in a scratch folder.
    `suite` names another release of the distribution, such as Debian's "sid".
    """
    print(f"Fetching nats-server with apt, once, into {target.parent}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=target.parent) as name:
        scratch = Path(name)
        (scratch / "lists/partial").mkdir(parents=True)
        (scratch / "empty").mkdir()
        (scratch / "sources.list").write_text(_source_line(suite))
        (scratch / "apt.conf").write_text(
            # The machine's hooks would tidy the machine's own caches.
            "#clear APT::Update::Pre-Invoke;\n"
            "#clear APT::Update::Post-Invoke;\n"
            "#clear APT::Update::Post-Invoke-Success;\n"
            f'Dir::Etc::sourcelist "{scratch}/sources.list";\n'
            f'Dir::Etc::sourceparts "{scratch}/empty";\n'
            f'Dir::State::lists "{scratch}/lists";\n'
            f'Dir::Cache "{scratch}";\n'
            'Acquire::Languages "none";\n'
            'Acquire::AllowInsecureRepositories "false";\n'
            'APT::Get::AllowUnauthenticated "false";\n'
            'APT::Update::Error-Mode "any";\n'
        )
        _run(scratch, "apt-get", "-c", "apt.conf", "update")
        _run(scratch, "apt-get", "-c", "apt.conf", "download", PROGRAM)
        _run(scratch, "dpkg-deb", "-x", next(scratch.glob("*.deb")).name, "root")
        program = next(scratch.glob(f"root/usr/*bin/{PROGRAM}"), scratch / PROGRAM)
        if fault := _fault(program):
            raise _missing(f"the one in this distribution {fault}")
        program.replace(target)


def _source_line(wanted: str | None) -> str:
    """The machine's own mirror, and the release of it that has a server new enough."""
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        release = {}
    suite = release.get("UBUNTU_CODENAME") or release.get("VERSION_CODENAME", "")
    columns = "$(RELEASE) $(COMPONENT) $(REPO_URI)"
    targets = _run(None, "apt-get", "indextargets", "--no-release-info", "--format", columns)
    rows = [line.split() for line in targets.splitlines()]
    mirror = next((row[2] for row in rows if row[:2] == [suite, "main"]), None)
    if mirror is None:
        raise _missing("apt has no mirror of this distribution")
    if "UBUNTU_CODENAME" in release:
        return f"deb {mirror} {wanted or suite} universe\n"
    # Debian 12 has only 2.9, but Debian 13's build runs on it.
    suite = wanted or ("trixie" if suite == "bookworm" else suite)
    return f"deb [signed-by={DEBIAN_KEYS}] {mirror} {suite} main\n"


def _run(folder: Path | None, *command: str) -> str:
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=APT_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise _missing(f"{command[0]} took over {APT_TIMEOUT_S} s") from None
    if done.returncode:
        raise _missing(f"{command[0]} could not fetch it: {done.stderr.strip()[-600:]}")
    return done.stdout
