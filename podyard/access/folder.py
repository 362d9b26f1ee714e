"""The folder that `podyard access` keeps.

access.json            the roster: servers, and each principal's role and public key
authority/             the certificate authority
servers/nats-N/        all that one NATS server and its gatekeeper need
ROLEs/NAME/            all that one principal needs: NAME.nk and ca.pem
"""

import contextlib
import fcntl
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from podyard.access import admission, certificates
from podyard.access.certificates import Pair
from podyard.access.roles import GATEKEEPER, SYSTEM
from podyard.access.roster import (
    ACCOUNTS_FILE,
    FORMAT,
    Roster,
    Server,
    accounts_config,
    server_name,
)
from podyard.access.server_folder import Seat, ServerFolder
from podyard.errors import PodyardError
from podyard_proto import subjects
from podyard_proto.access import AccessList, Principal, Role
from podyard_proto.parsing import InvalidInput, suggest
from podyard_shared import atomic
from podyard_shared.bus.join_tokens import KeyPair
from podyard_shared.bus.login import CA_FILE

_BUILT_IN: dict[str, Role] = {
    SYSTEM: "system",
    GATEKEEPER: "gatekeeper",
    subjects.ADMIN: "admin",
    **dict.fromkeys(subjects.ALL_SERVICES, "service"),
}


class AccessFolder:
    """The folder that holds a cluster's roster, its keys and its servers' configuration."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self._roster = self.path / "access.json"
        self._authority = self.path / "authority"

    def server(self, number: int) -> Path:
        return self.path / "servers" / server_name(number)

    def credentials(self, role: Role, name: str) -> Path:
        folder = self.path / (role if role in ("system", "gatekeeper") else f"{role}s/{name}")
        return folder / f"{name}.nk"

    def url(self, role: Role, name: str, server: Server | None = None) -> str:
        """The URL that connects as a principal of this folder: to one server, or to any."""
        servers = f"tls://{server.address()}" if server else self.read().url
        return f"{servers}?creds={quote(str(self.credentials(role, name)))}"

    def read(self) -> Roster:
        try:
            fields = msgspec.json.decode(self._roster.read_bytes(), type=dict)
            if (found := fields.get("format")) != FORMAT:
                raise PodyardError(f"{self._roster} has format {found}; Podyard reads {FORMAT}")
            return msgspec.convert(fields, Roster)
        except (FileNotFoundError, NotADirectoryError):
            raise InvalidInput(f"{self.path} is not set up; run `podyard access init`") from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise PodyardError(f"{self._roster} is damaged: {error}") from None

    def init(
        self, servers: Sequence[Server], listen: str | None, wanted: Sequence[tuple[Role, str]]
    ) -> Roster:
        """Set the folder up. Run again, it keeps every key, adds who is missing and renews
        certificates.
        """
        if len(servers) not in (0, 1, 3, 5) or len(set(servers)) < len(servers):
            raise InvalidInput("give one, three or five different servers: a majority must be up")
        self.path.mkdir(parents=True, exist_ok=True, mode=0o700)
        with self._locked():
            if self._roster.exists():
                roster = self.read()
            else:
                roster = Roster(FORMAT, (Server.parse("127.0.0.1"),), None, _password(), {})
            if servers or listen:
                roster = replace(roster, servers=tuple(servers) or roster.servers, listen=listen)
            wanted = [*((role, name) for name, role in _BUILT_IN.items()), *wanted]
            known = {(one.role, name) for name, one in roster.principals.items()}
            new = [one for one in dict.fromkeys(wanted) if one not in known]
            _check(roster, new)
            if not self._roster.exists():
                self._write_pair(self._authority, certificates.new_authority())
                _write(self.path / ".gitignore", b"*\n")  # Keeps keys out of commits and bundles.
            self._write_servers(roster)
            roster = self._admit(roster, new)
            for number in range(len(roster.servers)):
                for name in (SYSTEM, GATEKEEPER):
                    key = self.credentials(_BUILT_IN[name], name)
                    _write(self.server(number) / key.name, key.read_bytes())
            return roster

    def add(self, role: Role, names: Sequence[str]) -> Roster:
        self.read()
        with self._locked():
            roster, new = self.read(), [(role, name) for name in names]
            _check(roster, new)
            return self._admit(roster, new)

    def revoke(self, names: Sequence[str]) -> Roster:
        self.read()
        with self._locked():
            before = self.read()
            for name in names:
                if name not in before.principals:
                    hint = suggest(name, before.principals)[:300]
                    raise InvalidInput(f"nobody is named {name[:80]!r}; {hint}")
                if name in (SYSTEM, GATEKEEPER):
                    raise InvalidInput(f"`{name}` cannot be revoked: it is what puts that in force")
            kept = {name: one for name, one in before.principals.items() if name not in names}
            revoked = (*before.revoked, *(before.principals[name].key for name in names))
            roster = self._save(
                replace(before, principals=kept, revoked=revoked[-admission.REVOKED_KEPT :])
            )
            for name in names:
                folder = self.credentials(before.principals[name].role, name).parent
                shutil.rmtree(folder, ignore_errors=True)
            return roster

    def refresh(self) -> Roster:
        """Write the servers' accounts again, with what this release allows each role."""
        self.read()
        with self._locked():
            return self._save(self.read())

    def adopt(self, listed: AccessList, sent: Roster) -> Roster:
        """Take up the cluster's list, which answers `sent`. What changed here since is kept."""
        with self._locked():
            now = self.read()
            added = {
                name: one for name, one in now.principals.items() if name not in sent.principals
            }
            revoked = (*listed.revoked, *(key for key in now.revoked if key not in sent.revoked))
            gone = set(revoked)
            principals = {
                name: one
                for name, one in (listed.principals | added).items()
                if one.key not in gone
            }
            return self._save(
                replace(now, principals=principals, revoked=revoked, revision=listed.revision)
            )

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with (self.path / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _admit(self, roster: Roster, new: Sequence[tuple[Role, str]]) -> Roster:
        principals, authority = dict(roster.principals), self._read_authority().certificate
        for role, name in new:
            key = KeyPair.new()
            _write(path := self.credentials(role, name), f"{key.seed}\n".encode())
            _write(path.with_name(CA_FILE), authority)
            principals[name] = Principal(role, key.public)
        return self._save(replace(roster, principals=principals))

    def _save(self, roster: Roster) -> Roster:
        accounts = accounts_config(roster.principals)
        for number in range(len(roster.servers)):
            server = ServerFolder(self.server(number))
            if not server.has_gatekeeper:
                _write(server.path / ACCOUNTS_FILE, accounts)
            if GATEKEEPER in roster.principals:
                _write(server.seat_file, msgspec.json.encode(Seat(number, roster)))
        # The roster is written last, so that a command that was cut short can be given again.
        _write(self._roster, msgspec.json.format(msgspec.json.encode(roster)))
        return roster

    def _write_servers(self, roster: Roster) -> None:
        authority = self._read_authority()
        for number, server in enumerate(roster.servers):
            # The loopback names are for tunnels and published ports.
            hosts = dict.fromkeys([server.host, "localhost", "127.0.0.1"])
            folder = self.server(number)
            self._write_pair(folder, certificates.issue(authority, server_name(number), hosts))
            _write(folder / CA_FILE, authority.certificate)
            _write(folder / "nats.conf", roster.server_config(number))

    def _read_authority(self) -> Pair:
        return Pair(*((self._authority / name).read_bytes() for name in ("cert.pem", "key.pem")))

    @staticmethod
    def _write_pair(folder: Path, pair: Pair) -> None:
        _write(folder / "cert.pem", pair.certificate)
        _write(folder / "key.pem", pair.key)


def _check(roster: Roster, new: Sequence[tuple[Role, str]]) -> None:
    # Some file systems take Alice and alice for one folder.
    taken = {name.lower(): one.role for name, one in roster.principals.items()}
    for role, name in new:
        subjects.token(name, f"{role}'s name")
        if (kept_for := _BUILT_IN.get(name.lower(), role)) != role:
            raise InvalidInput(f"the name {name} is kept for the role {kept_for}")
        if name.lower() in taken:
            raise InvalidInput(
                f"the name {name} is taken, with the role {taken[name.lower()]}; "
                "to give it a new key, revoke it first"
            )
        taken[name.lower()] = role


def _password() -> str:
    return secrets.token_hex(24)


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    atomic.write(path, data, mode=0o600)
