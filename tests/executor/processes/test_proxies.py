from urllib.request import proxy_bypass_environment

import pytest

from podyard_executor.processes.proxies import exemptions

PROXY = "http://proxy.example:3128"


def test_with_no_proxy_nothing_is_set():
    assert exemptions({"no_proxy": "a", "http_proxy": ""}, ["192.0.2.7"]) == {}


@pytest.mark.parametrize("listed", ["no_proxy", "NO_PROXY"])
def test_downloads_keep_the_proxy_and_what_was_exempt_stays_so(listed):
    added = exemptions({"HTTPS_PROXY": PROXY, listed: "mirror.example"}, ["192.0.2.7"])
    assert added.keys() == {"no_proxy", "NO_PROXY", "no_grpc_proxy"}
    for names in added.values():
        for host in ("mirror.example", "192.0.2.7", "localhost", "metadata.google.internal"):
            assert proxy_bypass_environment(host, {"no": names})
        assert not proxy_bypass_environment("downloads.example", {"no": names})


def test_a_star_stays_alone_and_grpc_is_told_of_every_host():
    environment = {"grpc_proxy": PROXY, "no_proxy": "*", "no_grpc_proxy": "own.example"}
    added = exemptions(environment, ["192.0.2.1", "192.0.2.2"])
    assert added["no_proxy"] == added["NO_PROXY"] == "*"
    assert {"own.example", "192.0.2.1", "192.0.2.2"} <= set(added["no_grpc_proxy"].split(","))
