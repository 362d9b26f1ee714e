"""Where the bus is, and how to be let in: from a URL, and from the environment.

    tls://[USER[:PASSWORD]@]HOST[:PORT][,HOST[:PORT]...][?creds=FILE&ca=FILE&cert=FILE&key=FILE]

Every file is read here, once, so a process may give up its right to read them afterwards.
"""

import base64
import ipaddress
import json
import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from nats.aio.client import RawCredentials

from podyard_proto.parsing import InvalidInput, suggest
from podyard_shared.addresses import host_and_port

#: The files that a URL may name, and the variable that stands in for each.
FILES = {
    "creds": "PODYARD_CREDS",
    "ca": "PODYARD_TLS_CA",
    "cert": "PODYARD_TLS_CERT",
    "key": "PODYARD_TLS_KEY",
}
#: Beside a credentials file, this is the authority to trust unless another is named.
CA_FILE = "ca.pem"
PORT = 4222

_SEED = re.compile(r"^\s*(SU[A-Z2-7]{56})\s*$", re.MULTILINE)
_JWT = re.compile(r"^\s*(eyJ[\w-]+\.([\w-]+)\.[\w-]+)\s*$", re.MULTILINE)


@dataclass(frozen=True)
class Login:
    """All that is needed to connect: the servers, the TLS context and the credentials."""

    #: The servers' URLs. They hold no credentials, so they may be shown.
    servers: tuple[str, ...]
    #: The name that the URL or the credentials give.
    user: str | None
    tls: ssl.SSLContext | None
    #: Keywords for nats-py's `connect`.
    secrets: Mapping[str, Any] = field(repr=False)

    def __str__(self) -> str:
        return ",".join(self.servers)

    @classmethod
    def read(cls, url: str) -> "Login":
        """Parse a URL and read its files. The message of an `InvalidInput` never holds a secret."""
        addresses, _, query = url.strip().partition("?")
        files = _files(query)
        servers = _servers(addresses)
        first = servers[0]
        name, password = (part and unquote(part) for part in (first.username, first.password))
        # A local cluster's URL is complete in itself, whatever is set for another cluster.
        if not (password and first.scheme == "nats" and all(map(_is_loopback, servers))):
            files = {k: os.environ[v] for k, v in FILES.items() if os.environ.get(v)} | files

        secrets: dict[str, Any] = {}
        if password is not None:
            secrets = {"user": name, "password": password}
        elif "creds" in files:
            path = Path(files["creds"]).expanduser()
            owner, secrets = _credentials(path)
            name = name or owner
            if path.with_name(CA_FILE).exists():
                files.setdefault("ca", str(path.with_name(CA_FILE)))
        elif name and "cert" not in files:
            name, secrets = None, {"token": name}

        shown = tuple(f"{first.scheme}://{_address(server)}" for server in servers)
        if first.scheme != "tls" and (given := files.keys() - {"creds"}):
            raise InvalidInput(
                f"{shown[0]} would be plain text, though there is a certificate for it "
                f"({files[min(given)]}); use tls://"
            )
        return cls(shown, name or None, _context(files) if first.scheme == "tls" else None, secrets)


def redact(url: str) -> str:
    """The URL without its credentials."""
    scheme = re.match(r"\s*(\w+)://", url)
    places = re.sub(r"^\s*\w+://", "", url).rpartition("@")[2].partition("?")[0]
    return f"{scheme[1] if scheme else 'nats'}://{places}"


def _servers(addresses: str) -> list[SplitResult]:
    servers: list[SplitResult] = []
    # A comma with an `@` after it, and no scheme between, is part of a password.
    for one in map(str.strip, re.split(r",(?![^/]*@)", addresses)):
        scheme = servers[0].scheme if servers else "nats"
        try:
            server = urlsplit(one if "://" in one else f"{scheme}://{one}")
            valid = server.scheme in ("nats", "tls") and server.hostname and server.port != 0
        except ValueError:
            valid = False
        if not valid or server.path.strip("/") or "#" in one:
            raise InvalidInput(f"{redact(addresses)} is not a NATS URL such as tls://HOST:4222")
        if servers and server.scheme != scheme:
            raise InvalidInput("the URL mixes tls:// and nats://; use one for all its servers")
        servers.append(server)
    return servers


def _address(server: SplitResult) -> str:
    return host_and_port(str(server.hostname), server.port or PORT)


def _is_loopback(server: SplitResult) -> bool:
    try:
        return ipaddress.ip_address(str(server.hostname)).is_loopback
    except ValueError:
        return server.hostname == "localhost"


def _files(query: str) -> dict[str, str]:
    if "@" in query and query.partition("=")[0] not in FILES:
        raise InvalidInput("a `?` in a URL's password must be written %3F")
    files = {}
    for pair in filter(None, query.split("&")):
        key, _, value = pair.partition("=")
        if key not in FILES:
            raise InvalidInput(f"the URL has an unknown option {key[:20]!r}; {suggest(key, FILES)}")
        files[key] = unquote(value)
    return files


def _credentials(path: Path) -> tuple[str, dict[str, Any]]:
    """The owner's name and nats-py's keywords, from an nkey seed or a `.creds` file."""
    if re.search("SU[A-Z2-7]{56}", str(path)):
        raise InvalidInput("give the path of the credentials file, not its content")
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InvalidInput(f"cannot read the credentials {path}: {error.strerror}") from None
    if not (seed := _SEED.search(text)):
        raise InvalidInput(f"{path} is not a NATS credentials file: it holds no user's nkey seed")
    if not (jwt := _JWT.search(text)):
        return path.stem, {"nkeys_seed_str": seed[1]}
    try:
        name = json.loads(base64.urlsafe_b64decode(jwt[2] + "==")).get("name")
    except (ValueError, AttributeError):
        raise InvalidInput(f"the JWT in {path} is damaged") from None
    # The file is written out anew, because nats-py cannot read one with CRLF line ends, and loops
    # for ever on some malformed ones.
    tidy = f"BEGIN NATS USER JWT\n{jwt[1]}\nBEGIN USER NKEY SEED\n{seed[1]}\n"
    return str(name or path.stem), {"user_credentials": RawCredentials(tidy)}


def _context(files: Mapping[str, str]) -> ssl.SSLContext:
    ca, cert, key = (os.path.expanduser(files.get(k, "")) or None for k in ("ca", "cert", "key"))
    if key and not cert:
        raise InvalidInput(f"the key {key} needs its certificate, as {FILES['cert']} or cert=")
    reading = ca
    try:
        context = ssl.create_default_context(cafile=ca)
        if cert:
            reading = f"{cert} with the key {key}" if key else cert
            context.load_cert_chain(cert, key, password="")
    except OSError as error:
        cause = (
            "it is not in PEM form, or does not match" if isinstance(error, ssl.SSLError) else ""
        )
        raise InvalidInput(f"cannot use {reading} for TLS: {cause or error.strerror}") from None
    return context
