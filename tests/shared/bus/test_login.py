"""URLs, credential files and TLS."""

import asyncio
import base64
import json
import secrets
import time

import nkeys
import pytest
from hypothesis import given
from hypothesis import strategies as st

from podyard.access import certificates
from podyard_proto.parsing import InvalidInput
from podyard_shared import bus
from podyard_shared.bus.login import Login, redact
from support import NatsServer, eventually
from support.secured import Secured


@pytest.mark.parametrize(
    ("url", "servers", "user", "password"),
    [
        ("host", "nats://host:4222", None, None),
        (" TLS://a:1, b ,tls://[::1]:3\n", "tls://a:1,tls://b:4222,tls://[::1]:3", None, None),
        ("nats://u:p@a:1,nats://u:p@b:2", "nats://a:1,nats://b:2", "u", "p"),
        ("nats://u:p,q@r%2F@a:1,b:2", "nats://a:1,nats://b:2", "u", "p,q@r/"),
    ],
)
def test_urls(url, servers, user, password):
    login = Login.read(url)
    assert (str(login), login.user, login.secrets.get("password")) == (servers, user, password)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("http://a", "not a NATS URL"),
        ("nats://a:port", "not a NATS URL"),
        ("tls://a,nats://b", "mixes"),
        ("tls://a?cred=x", "did you mean 'creds'"),
        ("tls://a?creds=/no/such.nk", "No such file"),
        (f"tls://a?creds={__file__}", "holds no user's nkey seed"),
        (f"tls://a?ca={__file__}", "not in PEM form"),
        ("nats://a?ca=ca.pem", "would be plain text"),
    ],
)
def test_a_bad_url_names_its_fault(url, message):
    with pytest.raises(InvalidInput, match=message):
        Login.read(url)


@given(st.text("ab:/@,?#%[]& =", max_size=6), st.text("ab:/@,?#%[]& =", max_size=6))
def test_no_error_shows_a_password(before, after):
    url = f"nats://user:{before}SECRET{after}@host:4222"
    try:
        shown = repr(Login.read(url))
    except InvalidInput as error:
        shown = str(error)
    assert "secret" not in (shown + redact(url)).lower()


def test_a_local_clusters_url_ignores_what_is_set_for_another_cluster(monkeypatch):
    monkeypatch.setenv("PODYARD_TLS_CA", "/etc/ca.pem")
    assert Login.read("nats://admin:pw@127.0.0.1:1").tls is None
    with pytest.raises(InvalidInput, match="plain text"):
        Login.read("nats://admin:pw@elsewhere:1")


async def test_a_server_of_another_authority_is_refused(tmp_path):
    (tmp_path / "other.pem").write_bytes(certificates.new_authority().certificate)
    with Secured(tmp_path) as secured, pytest.raises(bus.Unreachable, match="not trusted"):
        await bus.connect(f"{secured.url('admin')}&ca={tmp_path}/other.pem", name="admin")


async def test_nothing_goes_in_plain_text_at_first_or_at_a_reconnect(tmp_path):
    received = []

    async def plain(reader, writer):
        writer.write(b'INFO {"auth_required": true, "nonce": "n", "max_payload": 1000}\r\n')
        received.append(await reader.read(4096))
        writer.write(b"-ERR 'Authorization Violation'\r\n")
        writer.close()

    with Secured(tmp_path) as secured:
        client = await bus.connect(secured.url("admin"), name="admin")
        secured.stop("nats-0")
        async with await asyncio.start_server(plain, "127.0.0.1", secured.servers[0].port):
            await eventually(lambda: len(received) >= 2)
            with pytest.raises(bus.Unreachable, match="does not begin with TLS"):
                await bus.connect(secured.url("admin"), name="admin")
        assert all(data.startswith(b"\x16\x03") and b"CONNECT" not in data for data in received)
        secured.start_server(0)
        await eventually(lambda: client.is_connected)
        await bus.close(client)


async def test_a_discovered_server_is_reached_over_tls_too(tmp_path):
    with Secured(tmp_path, servers=3) as secured:
        url = f"tls://{secured.servers[0].address()}?creds={secured.credentials('admin')}"
        client = await bus.connect(url, name="admin")
        await eventually(lambda: client.discovered_servers)
        secured.stop("nats-0")
        await eventually(lambda: client.stats["reconnects"] and client.is_connected)
        assert client.connected_url.scheme == "tls"
        await bus.close(client)


async def test_a_client_certificate(tmp_path, monkeypatch):
    authority = certificates.new_authority()
    (tmp_path / "ca.pem").write_bytes(authority.certificate)
    for name, host in (("server", "127.0.0.1"), ("alice", "alice")):
        pair = certificates.issue(authority, name, [host])
        (tmp_path / f"{name}.pem").write_bytes(pair.certificate)
        (tmp_path / f"{name}.key").write_bytes(pair.key)
    config = f"""
        tls {{ cert_file: "{tmp_path}/server.pem", key_file: "{tmp_path}/server.key"
               ca_file: "{tmp_path}/ca.pem", verify_and_map: true, handshake_first: "1s" }}
        authorization {{ users: [{{user: alice}}] }}"""
    with NatsServer(tmp_path / "nats", config) as server:
        url = f"tls://alice@127.0.0.1:{server.port}"
        for variable, file in (("CA", "ca.pem"), ("CERT", "alice.pem"), ("KEY", "alice.key")):
            monkeypatch.setenv(f"PODYARD_TLS_{variable}", str(tmp_path / file))
        assert Login.read(url).user == "alice"
        await bus.close(await bus.connect(url, name="client"))


def _key(prefix):
    return nkeys.from_seed(nkeys.encode_seed(secrets.token_bytes(32), prefix))


def _jwt(signer, subject, name, **claims):
    def part(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    keys = {"iss": signer.public_key.decode(), "sub": subject.public_key.decode()}
    body = keys | {"iat": int(time.time()), "name": name, "nats": claims | {"version": 2}}
    head = {"typ": "JWT", "alg": "ed25519-nkey"}
    signed = b".".join(part(json.dumps(one).encode()) for one in (head, body))
    return (signed + b"." + part(signer.sign(signed))).decode()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
async def test_a_creds_file_of_an_operator(tmp_path, monkeypatch, newline):
    prefixes = nkeys.PREFIX_BYTE_OPERATOR, nkeys.PREFIX_BYTE_ACCOUNT, nkeys.PREFIX_BYTE_USER
    operator, account, user = map(_key, prefixes)
    system, free = _key(nkeys.PREFIX_BYTE_ACCOUNT), {"subs": -1, "data": -1, "payload": -1}
    preload = {
        one.public_key.decode(): _jwt(
            operator, one, "a", type="account", limits=free | {"conn": -1}
        )
        for one in (account, system)
    }
    config = f"""
        operator: "{_jwt(operator, operator, "o", type="operator")}"
        system_account: {system.public_key.decode()}
        resolver: MEMORY
        resolver_preload: {json.dumps(preload)}"""
    text = (
        f"-----BEGIN NATS USER JWT-----\n{_jwt(account, user, 'alice', type='user', **free)}\n"
        "------END NATS USER JWT------\n\nNKEY Seed printed below can be used to sign.\n\n"
        f"-----BEGIN USER NKEY SEED-----\n{user.seed.decode()}\n------END USER NKEY SEED------\n"
    )
    (tmp_path / "my.creds").write_text(text, newline=newline)
    with NatsServer(tmp_path / "nats", config) as server:
        with pytest.raises(bus.Unreachable, match="set PODYARD_CREDS"):
            await bus.connect(server.url, name="client")
        monkeypatch.setenv("PODYARD_CREDS", str(tmp_path / "my.creds"))
        assert Login.read(server.url).user == "alice"
        await bus.close(await bus.connect(server.url, name="client"))
