"""Keeping a cluster's own traffic away from a proxy, which everything else goes on using.

JAX's coordinator and libtpu speak gRPC, which sends even a call to loopback through `http_proxy`.
Cloud storage clients ask the metadata service for their credentials, and no proxy can reach that.
"""

from collections.abc import Iterable, Mapping

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "grpc_proxy", "all_proxy")
_ALWAYS_DIRECT = ("localhost", "127.0.0.1", "::1", "metadata.google.internal", "169.254.169.254")


def exemptions(environment: Mapping[str, str], hosts: Iterable[str] = ()) -> dict[str, str]:
    """The variables to add so that `hosts`, loopback and the metadata service are reached directly.

    What is exempt already stays so. With no proxy there are none, since JAX warns of each.
    """
    if not any(value and name.lower() in _PROXY_VARIABLES for name, value in environment.items()):
        return {}
    direct = [*_ALWAYS_DIRECT, *hosts]

    def extended(listed: str) -> str:
        names = (name.strip() for name in (*listed.split(","), *direct))
        return ",".join(dict.fromkeys(filter(None, names)))

    # Programs differ in which spelling they prefer, so each gets the names of both.
    given = [environment.get(name, "") for name in ("no_proxy", "NO_PROXY")]
    # A star exempts everything, but only if it stands alone. gRPC does not know it.
    both = "*" if "*" in given else extended(",".join(given))
    for_grpc = extended(",".join([environment.get("no_grpc_proxy", ""), *given]))
    return {"no_proxy": both, "NO_PROXY": both, "no_grpc_proxy": for_grpc}
