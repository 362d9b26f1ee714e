"""Calls to version 2 of the Cloud TPU API, and what its errors mean."""

import json
import threading
from collections.abc import Iterator
from typing import Any

import google.auth
import requests
from google.auth.exceptions import GoogleAuthError, TransportError
from google.auth.transport.requests import Request

from podyard_provisioner.orders import Failure, ProviderError

Json = dict[str, Any]

ENDPOINT = "https://tpu.googleapis.com"
SCOPE = "https://www.googleapis.com/auth/cloud-platform"

_TIMEOUT_S = 30.0
_PAGE_SIZE = 100
_MAX_PAGES = 200
#: An operation's error codes that mean no capacity: exhausted, a reservation that is too small,
#: and the bare internal error that a spot stock-out can come as.
_NO_CAPACITY = (8, 9, 13)


class ApiError(ProviderError):
    """The API answered with an error."""

    def __init__(self, status: int, error: Json) -> None:
        message = f"HTTP {status}: {error.get('message', 'no reason given')}"
        failure: Failure = "passing" if status >= 500 or status == 408 else "refused"
        if status == 429:
            # The API's own rate limit has the same status, and says nothing of the zone.
            is_rate = "per minute" in message
            failure = "passing" if is_rate else failure_of(error | {"code": 8})
        super().__init__(failure, message)
        self.status = status


def failure_of(error: Json) -> Failure:
    """What an operation's or a queued resource's error says of its zone."""
    text = json.dumps(error).lower()
    if "quota" in text:
        return "regional_quota" if "in region" in text else "quota"
    return "stock_out" if error.get("code") in _NO_CAPACITY or "preempted" in text else "refused"


class TpuApi:
    """The API at one endpoint. Its methods block, and may be called from several threads.

    It uses Google's application default credentials. An `http://` endpoint is a stand-in, for which
    none are looked for.
    """

    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint.rstrip("/")
        self._lock = threading.Lock()
        self._credentials: Any = None
        self._project: str | None = None

    def default_project(self) -> str:
        self._headers()
        if not self._project:
            raise ProviderError("refused", "the source needs a project")
        return self._project

    def call(self, method: str, path: str, body: Json | None = None, **query: str) -> Json:
        headers = self._headers()
        url = f"{self._endpoint}/v2/{path}"
        try:
            reply = requests.request(
                method, url, params=query, json=body, headers=headers, timeout=_TIMEOUT_S
            )
            is_json = reply.headers.get("Content-Type", "").startswith("application/json")
            if not reply.ok:
                raise ApiError(reply.status_code, reply.json().get("error", {}) if is_json else {})
            return dict(reply.json())
        except requests.RequestException as error:
            raise ProviderError("passing", f"{self._endpoint}: {type(error).__name__}") from None

    def list(self, parent: str, collection: str) -> Iterator[Json]:
        query = {"pageSize": str(_PAGE_SIZE)}
        for _ in range(_MAX_PAGES):
            page = self.call("GET", f"{parent}/{collection}", None, **query)
            if page.get("unreachable"):
                raise ProviderError("passing", f"the API cannot reach {page['unreachable'][0]}")
            yield from page.get(collection, ())
            if not page.get("nextPageToken"):
                return
            query["pageToken"] = page["nextPageToken"]
        raise ProviderError("passing", f"the list of {collection} has over {_MAX_PAGES} pages")

    def _headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        if self._endpoint.startswith("http://"):
            return headers
        try:
            with self._lock:
                if self._credentials is None:
                    self._credentials, self._project = google.auth.default([SCOPE])
                if not self._credentials.valid:
                    self._credentials.refresh(Request())
                self._credentials.apply(headers)
        except GoogleAuthError as error:
            failure: Failure = "passing" if isinstance(error, TransportError) else "refused"
            raise ProviderError(failure, f"no credentials for Google Cloud: {error}") from None
        return headers
