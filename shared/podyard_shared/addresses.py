"""Network addresses as text."""


def host_and_port(host: str, port: int) -> str:
    """The form that URLs and JAX take, in which an IPv6 address stands in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
