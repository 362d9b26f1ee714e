from urllib.parse import urlsplit

import pytest

from podyard_shared.addresses import host_and_port


@pytest.mark.parametrize("host", ["nats-1", "127.0.0.1", "::1"])
def test_a_url_parser_gets_the_host_and_the_port_back(host):
    url = urlsplit(f"tls://{host_and_port(host, 4222)}")
    assert (url.hostname, url.port) == (host, 4222)
