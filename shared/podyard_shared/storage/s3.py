"""Storage in S3, or on any server that speaks it."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

from podyard_shared.storage.location import File
from podyard_shared.storage.objects import CONNECT_TIMEOUT_S, READ_TIMEOUT_S, ObjectLocation

_ATTEMPTS = 5
#: botocore's names for the variables that choose a profile.
_PROFILE_SETTINGS = {
    "AWS_PROFILE": "profile",
    "AWS_CONFIG_FILE": "config_file",
    "AWS_SHARED_CREDENTIALS_FILE": "credentials_file",
}


class S3Location(ObjectLocation):
    """An `s3://` URL. Without keys or a profile, it uses the role of the host."""

    scheme = "s3"
    variables = (
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "AWS_REGION",
        "AWS_DEFAULT_REGION",
        "AWS_ENDPOINT_URL",
        "AWS_ENDPOINT_URL_S3",
        *_PROFILE_SETTINGS,
    )

    def size(self) -> int:
        if not self.key:
            raise self._error(404, "a bucket is not a file")
        with self._client() as client:
            return int(client.head_object(Bucket=self.bucket, Key=self.key)["ContentLength"])

    def upload(self, source: BinaryIO) -> None:
        with self._client() as client:
            client.upload_fileobj(source, self.bucket, self.key)

    def tensorstore_spec(self) -> dict[str, object]:
        spec: dict[str, object] = {"driver": "s3", "bucket": self.bucket, "path": self._prefix}
        with self._client() as client:
            endpoint, region = client.meta.endpoint_url, client.meta.region_name
        if endpoint.endswith(".amazonaws.com"):
            return spec  # TensorStore asks Amazon for the bucket's region.
        return spec | {"endpoint": endpoint.rstrip("/"), "aws_region": region}

    def _download(self, start: int, stop: int | None) -> bytes:
        last = "" if stop is None else stop - 1
        part = {"Range": f"bytes={start}-{last}"} if start or stop else {}
        with self._client() as client:
            try:
                answer = client.get_object(Bucket=self.bucket, Key=self.key, **part)
            except client.exceptions.ClientError as error:
                if _status(error) == 416:  # The range starts past the end.
                    return b""
                raise
            return bytes(answer["Body"].read())

    def _list(self, delimiter: str) -> Iterator[File]:
        with self._client() as client:
            pages = client.get_paginator("list_objects_v2").paginate(
                Bucket=self.bucket, Prefix=self._prefix, Delimiter=delimiter
            )
            for page in pages:
                for found in page.get("Contents", ()):
                    yield File(found["Key"].removeprefix(self._prefix), found["Size"])
                for found in page.get("CommonPrefixes", ()):
                    yield File(found["Prefix"].removeprefix(self._prefix), 0)

    def _delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._client() as client:
            client.delete_object(Bucket=self.bucket, Key=key)

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        """A client, whose errors are raised as `OSError`."""
        from botocore import exceptions

        try:
            yield _connect(os.getpid(), **self._settings)
        except exceptions.ClientError as error:
            raise self._error(_status(error), error) from error
        except (
            exceptions.NoCredentialsError,
            exceptions.PartialCredentialsError,
            exceptions.ProfileNotFound,
        ) as error:
            raise self._error(401, error) from error
        except (exceptions.BotoCoreError, ValueError) as error:
            raise self._error(None, error) from error


def _status(error: Any) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])


@functools.lru_cache(maxsize=32)
def _connect(pid: int, **settings: str) -> Any:
    """`pid` keeps a forked process from using its parent's connections."""
    import boto3
    import botocore.config
    import botocore.session

    session = botocore.session.Session()
    for variable, name in _PROFILE_SETTINGS.items():
        # A profile that is set here would outrank keys, which it does not in the environment.
        if variable in settings and settings[variable] != os.environ.get(variable):
            session.set_config_variable(name, settings[variable])
    return boto3.Session(botocore_session=session).client(
        "s3",
        aws_access_key_id=settings.get("AWS_ACCESS_KEY_ID"),
        aws_secret_access_key=settings.get("AWS_SECRET_ACCESS_KEY"),
        aws_session_token=settings.get("AWS_SESSION_TOKEN"),
        region_name=settings.get("AWS_REGION") or settings.get("AWS_DEFAULT_REGION"),
        endpoint_url=settings.get("AWS_ENDPOINT_URL_S3") or settings.get("AWS_ENDPOINT_URL"),
        config=botocore.config.Config(
            connect_timeout=CONNECT_TIMEOUT_S,
            read_timeout=READ_TIMEOUT_S,
            retries={"mode": "standard", "total_max_attempts": _ATTEMPTS},
            # Many servers other than Amazon's refuse the newer kinds of checksum.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        ),
    )
