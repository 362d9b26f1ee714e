"""The folder of one NATS server, as its gatekeeper sees it.

nats.conf, cert.pem, key.pem, ca.pem    the server's configuration
accounts.conf                           the part of it that follows from the access list
roster.json                             the admin's roster, as of when the folder was copied
list.json                               the newest list that the gatekeeper has seen
system.nk, podyard-gatekeeper.nk        the gatekeeper's keys: to reload, and for the bus
"""

from pathlib import Path
from urllib.parse import quote

import msgspec

from podyard.access.roster import ACCOUNTS_FILE, Roster, Server, accounts_config
from podyard.errors import PodyardError
from podyard_proto.access import AccessList
from podyard_proto.base import Value
from podyard_proto.parsing import InvalidInput
from podyard_shared import atomic
from podyard_shared.bus.login import CA_FILE


class Seat(Value, frozen=True):
    """Which of the roster's servers a folder is for."""

    number: int
    roster: Roster


class ServerFolder:
    """Reads and writes the files by which one server knows who may connect."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self.seat_file = self.path / "roster.json"
        self._list = self.path / "list.json"

    @property
    def has_gatekeeper(self) -> bool:
        """Whether one has run here. From then on it alone writes `accounts.conf`."""
        return self._list.exists()

    def read_seat(self) -> Seat:
        try:
            return msgspec.json.decode(self.seat_file.read_bytes(), type=Seat)
        except (FileNotFoundError, NotADirectoryError):
            raise InvalidInput(
                f"{self.path} has no {self.seat_file.name}; give a servers/nats-N folder from "
                "`podyard access init`, and run that again if the folder is an older release's"
            ) from None
        except msgspec.DecodeError as error:
            raise PodyardError(f"{self.seat_file} is damaged: {error}") from None

    def read_list(self) -> AccessList:
        try:
            return msgspec.json.decode(self._list.read_bytes(), type=AccessList)
        except FileNotFoundError:
            return AccessList(0, {})
        except msgspec.DecodeError as error:
            raise PodyardError(f"{self._list} is damaged: {error}") from None

    def write_list(self, listed: AccessList) -> None:
        atomic.write(self._list, msgspec.json.encode(listed), mode=0o600)
        atomic.write(self.path / ACCOUNTS_FILE, accounts_config(listed.principals), mode=0o600)

    def authority(self) -> str:
        return (self.path / CA_FILE).read_text()

    def url(self, server: Server, name: str) -> str:
        return f"tls://{server.address()}?creds={quote(str(self.path / f'{name}.nk'))}"
