"""Who is answered, and who is refused, by a real server on loopback."""

import http.client
import re

import pytest

from support.cluster import podyard
from support.nats import NatsServer
from support.web import serving

SOCKET = "/_nicegui_ws/socket.io/?EIO=4&transport=websocket"
UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A bus with no services, which is enough to serve a page."""
    with NatsServer(tmp_path_factory.mktemp("nats")) as server:
        yield server


@pytest.fixture(scope="module")
def web(server):
    with serving(server.url) as served:
        yield served


def get(web, path, **headers):
    connection = http.client.HTTPConnection(web.origin.removeprefix("http://"), timeout=30)
    try:
        connection.request("GET", path.removeprefix(web.origin), headers=headers)
        reply = connection.getresponse()
        return reply.status, reply.read().decode(), reply.headers
    finally:
        connection.close()


def test_the_page_loads_nothing_from_elsewhere_and_sets_no_cookie(web):
    status, text, headers = get(web, web.url())
    assert status == 200
    assert "default-src 'self'" in headers["content-security-policy"]
    assert "set-cookie" not in headers
    assert get(web, re.search(r'src="(/_nicegui/[^"]+)"', text)[1])[0] == 200


@pytest.mark.parametrize(
    "path",
    [
        "/",
        "/?token=",
        "/?token=wr%C3%B6ng",
        "/pods",
        "/jobs/j-0000000001/log",
        "/jobs/j-0000000001/output?path=a",
        "/_nicegui_ws/socket.io/?EIO=4&transport=polling",
        "/_nicegui/0/static/missing.js",
    ],
)
def test_nothing_is_told_without_the_token(web, path):
    status, text, _ = get(web, path)
    assert status == 403
    assert "needs its token" in text
    assert web.token not in text


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "site.example"},
        {"Host": "localhost.site.example"},
        {"Origin": "http://site.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
)
def test_other_names_and_origins_are_refused_even_with_the_token(web, headers):
    assert get(web, web.url(), **headers)[0] == 403
    assert get(web, web.url(SOCKET), **UPGRADE, **headers)[0] == 403


def test_a_socket_needs_the_token(web):
    assert get(web, SOCKET, **UPGRADE, Origin=web.origin)[0] == 403
    assert get(web, web.url(SOCKET), **UPGRADE, Origin=web.origin)[0] == 101


def test_a_forwarded_port_works(web):
    assert get(web, web.url(), Host="localhost:9000", Origin="http://localhost:9000")[0] == 200


def test_a_port_in_use_is_named(server, web):
    port = web.origin.rpartition(":")[2]
    done = podyard("web", "--no-browser", "--port", port, url=server.url)
    assert done.returncode == 1
    assert f"cannot listen on port {port}" in done.stderr
