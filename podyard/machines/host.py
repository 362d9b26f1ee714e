"""A host that joins a cluster: it makes a key, trades a token for a name, and keeps both."""

import pwd
import shlex
import socket
import ssl
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote, urlsplit

import msgspec

from podyard.machines import systemd
from podyard_proto.access import Join
from podyard_proto.base import Value
from podyard_proto.parsing import InvalidInput, parse
from podyard_shared import atomic
from podyard_shared.bus import join_tokens
from podyard_shared.bus.join_tokens import KeyPair, Token
from podyard_shared.bus.login import CA_FILE

#: As the executor's unit has them.
JOBS_USER = "podyard-jobs"
SETTINGS_FILE = Path("/etc/podyard/podyard.env")


class Identity(Value, frozen=True):
    """Who a host is in its cluster."""

    name: str
    pod: str
    servers: str
    credentials: str
    #: The name of the token that it joined with.
    token: str

    @property
    def url(self) -> str:
        return f"{self.servers}?creds={quote(self.credentials)}"


async def enrol(keys: Path, token: Token | None, name: str | None, pod: str | None) -> Identity:
    """Join with the token, unless the folder `keys` shows that this host already has."""
    keys = keys.expanduser().absolute()
    record = keys / "identity.json"
    if record.exists():
        try:
            known = msgspec.json.decode(record.read_bytes(), type=Identity)
        except msgspec.DecodeError as error:
            raise InvalidInput(f"{record} is damaged ({error}); remove it") from None
        if token is None or token.name == known.token:
            if name not in (None, known.name) or pod not in (None, known.pod):
                raise InvalidInput(
                    f"{keys} is that of {known.name} in the pod {known.pod}; another host on "
                    "this machine needs another --key-dir"
                )
            return known
    if token is None:
        raise InvalidInput("give a token; `podyard access token POD` makes one")

    # The key is kept before it is sent, so a join that is cut short costs the token nothing.
    keys.mkdir(parents=True, exist_ok=True, mode=0o700)
    draft = keys / f"{token.name}.nk"
    if not draft.exists():
        atomic.write(draft, f"{KeyPair.new().seed}\n".encode(), mode=0o600)
    key = KeyPair.from_seed(draft.read_text().strip())
    joined = await join_tokens.join(
        token, parse(Join, {"key": key.public, "pod": pod, "name": name})
    )

    credentials = keys / f"{joined.name}.nk"
    atomic.write(credentials, draft.read_bytes(), mode=0o600)
    atomic.write(keys / CA_FILE, ssl.DER_cert_to_PEM_cert(token.authority).encode(), mode=0o600)
    identity = Identity(joined.name, joined.pod, token.url, str(credentials), token.name)
    atomic.write(record, msgspec.json.encode(identity), mode=0o600)
    draft.unlink()
    return identity


def own_address(servers: str) -> str:
    """This machine's address on the way to the cluster, which other hosts most likely reach too."""
    server = urlsplit(servers.partition(",")[0])
    found = socket.getaddrinfo(server.hostname, server.port, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(found)  # IPv4 comes first.
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # It sends nothing.
        return str(probe.getsockname()[0])


def prepare_jobs_user() -> None:
    """Make the user that jobs run as, and check that it can run this installation."""
    try:
        user = pwd.getpwnam(JOBS_USER)
    except KeyError:
        systemd.call("useradd", "--system", "--create-home", JOBS_USER)
        user = pwd.getpwnam(JOBS_USER)
    try:
        check = [sys.executable, "-P", "-c", "import podyard_executor"]
        subprocess.run(
            check, user=user.pw_uid, group=user.pw_gid, cwd="/", capture_output=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        raise InvalidInput(
            f"the user {JOBS_USER}, which jobs run as, cannot run {sys.executable}; install "
            "Podyard and its Python outside any home folder, such as in /opt/podyard"
        ) from None


def install(identity: Identity, address: str, flags: Sequence[str]) -> None:
    """Have systemd run the executor, with these flags after the unit's own."""
    settings = {
        "PODYARD_URL": identity.servers,
        "PODYARD_CREDS": identity.credentials,
        "NAME": identity.name,
        "ADDRESS": address,
        "FLAGS": shlex.join(flags),
    }
    quoted = {
        name: value.replace("\\", "\\\\").replace('"', '\\"') for name, value in settings.items()
    }
    SETTINGS_FILE.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    text = "".join(f'{name}="{value}"\n' for name, value in quoted.items())
    atomic.write(SETTINGS_FILE, text.encode(), mode=0o600)
    systemd.install("podyard-executor")
