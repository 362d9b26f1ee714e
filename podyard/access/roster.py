"""A cluster's servers and principals, and the NATS configuration that follows from them."""

import hashlib
import json
import re
from collections.abc import Mapping

import msgspec

from podyard.access import roles
from podyard.access.roles import Config
from podyard_proto.access import Principal
from podyard_proto.base import Value
from podyard_proto.parsing import InvalidInput
from podyard_shared.addresses import host_and_port
from podyard_shared.bus.login import CA_FILE, PORT

FORMAT = 1
ACCOUNTS_FILE = "accounts.conf"
#: Servers reach each other this far above the clients' port, as in 4222 and 6222.
ROUTE_OFFSET = 2000

_ADDRESS = re.compile(r"(?:\[([0-9a-f:]+)\]|([a-z0-9][a-z0-9.-]{0,252}))(?::([0-9]{1,5}))?")


class Server(Value, frozen=True):
    """The address of one NATS server, as clients reach it."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Server":
        found = _ADDRESS.fullmatch(text.lower().removeprefix("tls://"))
        if not found or not 0 < (port := int(found[3] or PORT)) < 65536 - ROUTE_OFFSET:
            raise InvalidInput(f"{text[:80]!r} is not a server's address, such as nats-1:4222")
        if (found[1] or found[2]) in ("0.0.0.0", "::"):
            raise InvalidInput(
                f"give the name that clients use in --servers, and {text} as --listen"
            )
        return cls(found[1] or found[2], port)

    def address(self, host: str | None = None, offset: int = 0) -> str:
        return host_and_port(host or self.host, self.port + offset)


class Roster(Value, frozen=True):
    """A cluster's NATS servers, and who may connect to them. It is stored as `access.json`."""

    format: int
    servers: tuple[Server, ...]
    #: Where the servers listen, if not at their own addresses.
    listen: str | None
    route_password: str
    principals: dict[str, Principal]
    #: As in the cluster's `AccessList`. The revision is 0 until a gatekeeper has answered.
    revoked: tuple[str, ...] = ()
    revision: int = 0

    @property
    def url(self) -> str:
        return "tls://" + ",".join(server.address() for server in self.servers)

    def server_config(self, number: int) -> bytes:
        """One server's `nats.conf`. Its paths are relative, so its folder can be moved."""
        server = self.servers[number]
        pair = {"cert_file": "cert.pem", "key_file": "key.pem"}
        config: Config = {
            "server_name": server_name(number),
            "listen": server.address(self.listen),
            "tls": pair | {"handshake_first": True},
            "jetstream": {"store_dir": "data", "sync_interval": "always"},
        }
        if len(self.servers) > 1:
            login = f"route:{self.route_password}"
            config["client_advertise"] = server.address()
            config["cluster"] = {
                "name": "podyard",
                "listen": server.address(self.listen, ROUTE_OFFSET),
                "advertise": server.address(offset=ROUTE_OFFSET),
                "tls": pair | {"ca_file": CA_FILE},
                "authorization": {"user": "route", "password": self.route_password},
                "routes": [
                    f"nats://{login}@{other.address(offset=ROUTE_OFFSET)}"
                    for other in self.servers
                    if other != server
                ],
            }
        return _render(config) + f"include {ACCOUNTS_FILE}\n".encode()


def tag_of(principals: Mapping[str, Principal]) -> str:
    """A digest of who may do what. A server shows it among its tags once it has loaded that."""
    accounts = roles.accounts(dict(sorted(principals.items())))
    digest = hashlib.sha256(msgspec.json.encode(accounts))
    return f"podyard-access:{digest.hexdigest()[:16]}"


def accounts_config(principals: Mapping[str, Principal]) -> bytes:
    return _render(
        {
            "server_tags": [tag_of(principals)],
            "system_account": roles.SYSTEM,
            "accounts": roles.accounts(principals),
        }
    )


def server_name(number: int) -> str:
    return f"nats-{number}"


def _render(config: Config) -> bytes:
    lines = [f"{key}: {json.dumps(value, indent=2)}\n" for key, value in config.items()]
    return "".join(["# Written by `podyard access`, which overwrites changes.\n", *lines]).encode()
