"""Durable storage: folders, `gs://` and `s3://` behind one interface. Nothing here imports JAX.

A *location* is a file or a folder in any of them, with the credentials that reach it. Those come
from environment variables: this process's own, or a job's. The client of an object store is
imported only when it is first used.

    location  what every kind of storage can do, and the errors that it raises
    local     a file system
    objects   what the two object stores have in common
    gcs, s3   Google Cloud Storage, and S3 or any server that speaks it
"""

import os
from collections.abc import Mapping

from podyard_proto.parsing import InvalidInput
from podyard_shared.storage.gcs import GcsLocation
from podyard_shared.storage.local import LocalLocation
from podyard_shared.storage.location import File, Location
from podyard_shared.storage.s3 import S3Location

__all__ = ["File", "Location", "is_url", "locate", "tensorstore_settings", "variables_of"]

_OBJECT_STORES: dict[str, type[GcsLocation | S3Location]] = {"gs": GcsLocation, "s3": S3Location}
#: These take about 15 s in all. By default TensorStore goes on for 15 minutes.
_TENSORSTORE_RETRIES = {"max_retries": 5, "initial_delay": "0.25s", "max_delay": "8s"}


def is_url(path: str) -> bool:
    return "://" in path


def tensorstore_settings() -> dict[str, object]:
    """What a TensorStore context needs, to open a `Location.tensorstore_spec` in this process."""
    # The search for credentials starts with these anyway, but logs an error for each other place.
    has_keys = os.environ.get("AWS_ACCESS_KEY_ID") and os.environ.get("AWS_SECRET_ACCESS_KEY")
    return {
        "aws_credentials": {"type": "environment" if has_keys else "default"},
        "gcs_request_retries": _TENSORSTORE_RETRIES,
        "s3_request_retries": _TENSORSTORE_RETRIES,
    }


def variables_of(path: str) -> tuple[str, ...]:
    """The environment variables that say how to reach a path or a URL."""
    kind = _OBJECT_STORES.get(path.partition("://")[0]) if is_url(path) else None
    return kind.variables if kind else ()


def locate(path: str | os.PathLike[str], environment: Mapping[str, str] | None = None) -> Location:
    """The location of a path or a URL. It asks nothing of the storage.

    `environment` has the credentials, and is this process's own by default. Raises `InvalidInput`
    for a URL of any other kind.
    """
    path = os.fspath(path)
    if not is_url(path):
        return LocalLocation(os.path.abspath(os.path.expanduser(path)))
    scheme, _, rest = path.partition("://")
    bucket, _, key = rest.partition("/")
    if scheme not in _OBJECT_STORES or not bucket:
        raise InvalidInput(f"{path} is not a folder, a gs://BUCKET/PATH or an s3://BUCKET/PATH")
    return _OBJECT_STORES[scheme](bucket, key, os.environ if environment is None else environment)
