"""Which Podyard and JAX a host runs."""

from podyard_proto import features
from podyard_proto.inventory import Software


def installed() -> Software:
    """That of this process. It does not import JAX."""
    jax, jaxlib = _version("jax"), _version("jaxlib")
    both = jax if jax == jaxlib else f"{jax} with jaxlib {jaxlib}"
    return Software(_version("podyard"), both, features.known())


def unknown_to(software: Software | None, wanted: frozenset[str]) -> frozenset[str]:
    """Those of a job's features that an executor lacks."""
    return wanted.difference(software.features) if wanted and software else wanted


def in_words(software: Software | None) -> str:
    return f"Podyard {software.podyard}, JAX {software.jax}" if software else "no reported version"


def _version(package: str) -> str:
    # The import is slow, and every command would pay for it.
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "unknown"
