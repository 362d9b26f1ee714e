"""Storage in Google Cloud Storage."""

import contextlib
import functools
import os
import shutil
from collections.abc import Iterator
from typing import Any, BinaryIO

from podyard_shared.storage.location import PIECE_BYTES, File
from podyard_shared.storage.objects import CONNECT_TIMEOUT_S, READ_TIMEOUT_S, ObjectLocation

_RETRY_FOR_S = 20
_SCOPE = "https://www.googleapis.com/auth/devstorage.read_write"


class GcsLocation(ObjectLocation):
    """A `gs://` URL. Without a file of credentials, it uses the service account of the host."""

    scheme = "gs"
    variables = "GOOGLE_APPLICATION_CREDENTIALS", "STORAGE_EMULATOR_HOST"

    def size(self) -> int:
        if not self.key:
            raise self._error(404, "a bucket is not a file")
        with self._bucket() as bucket:
            blob = bucket.blob(self.key)
            blob.reload(**_limits())
            return int(blob.size)

    def write(self, content: bytes) -> None:
        with self._bucket() as bucket:
            bucket.blob(self.key).upload_from_string(
                content, "application/octet-stream", **_limits()
            )

    def upload(self, source: BinaryIO) -> None:
        with self._bucket() as bucket:
            blob = bucket.blob(self.key, chunk_size=PIECE_BYTES)
            with blob.open("wb", **_limits()) as target:
                shutil.copyfileobj(source, target, PIECE_BYTES)

    def tensorstore_spec(self) -> dict[str, object]:
        return {"driver": "gcs", "bucket": self.bucket, "path": self._prefix}

    def _download(self, start: int, stop: int | None) -> bytes:
        from google.api_core.exceptions import RequestRangeNotSatisfiable

        last = None if stop is None else stop - 1
        with self._bucket() as bucket:
            try:
                blob = bucket.blob(self.key)
                return bytes(blob.download_as_bytes(start=start or None, end=last, **_limits()))
            except RequestRangeNotSatisfiable:
                return b""

    def _list(self, delimiter: str) -> Iterator[File]:
        with self._bucket() as bucket:
            found = bucket.list_blobs(prefix=self._prefix, delimiter=delimiter or None, **_limits())
            for blob in found:
                yield File(blob.name.removeprefix(self._prefix), blob.size)
            for prefix in found.prefixes:
                yield File(prefix.removeprefix(self._prefix), 0)

    def _delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._bucket() as bucket:
            bucket.blob(key).delete(**_limits())

    @contextlib.contextmanager
    def _bucket(self) -> Iterator[Any]:
        """The bucket, whose errors are raised as `OSError`."""
        from google.api_core.exceptions import GoogleAPIError
        from google.auth.exceptions import GoogleAuthError, TransportError
        from google.cloud.storage.exceptions import DataCorruption, InvalidResponse

        try:
            yield _connect(os.getpid(), **self._settings).bucket(self.bucket)
        except InvalidResponse as error:
            raise self._error(error.response.status_code, error) from error
        except (GoogleAPIError, TransportError, DataCorruption, ValueError) as error:
            raise self._error(getattr(error, "code", None), error) from error
        except GoogleAuthError as error:
            raise self._error(None if error.retryable else 401, error) from error


def _limits() -> dict[str, object]:
    """How long a request may take, and for how long one that fails is tried again."""
    from google.cloud.storage.retry import DEFAULT_RETRY

    timeout = CONNECT_TIMEOUT_S, READ_TIMEOUT_S
    return {"timeout": timeout, "retry": DEFAULT_RETRY.with_timeout(_RETRY_FOR_S)}


@functools.lru_cache(maxsize=32)
def _connect(pid: int, **settings: str) -> Any:
    """`pid` keeps a forked process from using its parent's connections."""
    import google.auth
    from google.cloud.storage import Client

    if emulator := settings.get("STORAGE_EMULATOR_HOST"):
        options = {"api_endpoint": emulator}
        return Client(None, client_options=options, use_auth_w_custom_endpoint=False)
    if file := settings.get("GOOGLE_APPLICATION_CREDENTIALS"):
        return Client(None, google.auth.load_credentials_from_file(file, [_SCOPE])[0])
    return Client(None)
