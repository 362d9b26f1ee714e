"""A job's outputs and its log as downloads. They pass through in chunks, whatever their size."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from pathlib import PurePosixPath
from urllib.parse import quote

from starlette.responses import Response, StreamingResponse

from podyard.cli.describe import log_line
from podyard.client import AsyncClient
from podyard.errors import PodyardError
from podyard_shared.printable import printable

#: SVG is not among them, because it is markup and can hold scripts.
_IMAGES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
}


def image_type(path: str) -> str | None:
    return _IMAGES.get(PurePosixPath(path).suffix.lower())


async def output(client: AsyncClient, job: str, path: str) -> Response:
    files = await client.files(job)
    if path not in files.files:
        raise PodyardError("\n".join([f"{job} has no file {path!r}", *files.missing]), "not_found")

    async def chunks() -> AsyncIterator[bytes]:
        async with aclosing(files.read(path)) as reading:
            async for chunk in reading:
                yield chunk

    # With the length, a browser can tell a download that broke off from a whole one.
    headers = _headers(PurePosixPath(path).name) | {"content-length": str(files.files[path].size)}
    kind = image_type(path) or "application/octet-stream"
    return StreamingResponse(chunks(), headers=headers, media_type=kind)


async def log(client: AsyncClient, job: str) -> Response:
    job_id = (await client.status(job)).job_id

    async def chunks() -> AsyncIterator[str]:
        async for lines in client.log_pages(job_id):
            yield "".join(printable(log_line(line)) + "\n" for line in lines)

    return StreamingResponse(chunks(), headers=_headers(f"{job_id}.log"), media_type="text/plain")


def _headers(name: str) -> dict[str, str]:
    return {
        "content-disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}",
        "content-security-policy": "default-src 'none'; sandbox",
        "content-encoding": "identity",
        "cache-control": "no-store",
    }
