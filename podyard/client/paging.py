"""Reading an answer that is too large for one message, page by page."""

from collections.abc import AsyncIterator
from typing import TypeVar

from msgspec.structs import replace

from podyard.client.connection import Connection
from podyard_proto.accounting import UsagePage
from podyard_proto.base import Message
from podyard_proto.host_verbs import HostList
from podyard_proto.job_verbs import JobList
from podyard_proto.layout_verbs import MapPage
from podyard_proto.provisioning import PodList
from podyard_proto.search_verbs import SearchPage
from podyard_proto.storage_verbs import EventPage, HistoryPage, LogPage

#: The last page of a list has no cursor.
ListPage = JobList | HostList | MapPage | PodList | UsagePage | SearchPage
#: A stream may grow, so every page has a cursor to go on from, and says if there is `more` now.
StreamPage = LogPage | HistoryPage | EventPage
Page = TypeVar("Page", bound=ListPage | StreamPage)


async def pages(
    connection: Connection,
    verb: str,
    request: Message,
    page_type: type[Page],
    *,
    timeout: float | None = None,
    at_most: int | None = None,
) -> AsyncIterator[Page]:
    """Send `request`, and again with each page's cursor, up to the end or `at_most` pages."""
    read = 0
    while read != at_most:
        page = await connection.request(verb, request, page_type, timeout)
        read += 1
        yield page
        if not (page.more if isinstance(page, StreamPage) else page.cursor is not None):
            return
        request = replace(request, cursor=page.cursor)
