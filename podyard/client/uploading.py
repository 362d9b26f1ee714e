"""Getting a job's folder into the cluster's store."""

import asyncio
from pathlib import Path

from podyard import bundles
from podyard.client.connection import Connection
from podyard.errors import PodyardError
from podyard.job_file import files_of
from podyard.submission_checks import check_package_files
from podyard_proto import limits
from podyard_proto.job import JobSpec
from podyard_proto.storage_verbs import Upload, Uploaded

#: How often an upload may be sent back to its start, as when the scheduler restarts.
RESTARTS = 5


class Uploader:
    """Packs a job's folder as a bundle, and sends it to the scheduler in chunks.

    It remembers the last folder that it packed, so that a sweep packs and sends it once.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = asyncio.Lock()
        self._last: tuple[object, bundles.Bundle] | None = None

    async def upload(self, spec: JobSpec) -> str:
        """Make sure that the cluster has the job's bundle, and return its digest."""
        async with self._lock:
            bundle = await asyncio.to_thread(self._pack, spec)
            await self._send(bundle)
        return bundle.digest

    def _pack(self, spec: JobSpec) -> bundles.Bundle:
        files = files_of(spec)
        if spec.has_packages:
            check_package_files(spec, {file.name for file in files})
        if self._last is None or self._last[0] != (spec.workdir, files):
            self._last = (spec.workdir, files), bundles.pack(Path(spec.workdir or "."), files)
        return self._last[1]

    async def _send(self, bundle: bundles.Bundle) -> None:
        size = len(bundle.data)
        chunk = Upload(bundle.digest, size)
        restarts = 0
        while restarts <= RESTARTS:
            offset = (await self._connection.request("upload", chunk, Uploaded)).received
            if offset >= size:
                return
            restarts += offset < chunk.offset + len(chunk.data)
            data = bundle.data[offset : offset + limits.CHUNK_BYTES]
            chunk = Upload(bundle.digest, size, offset, data)
        raise PodyardError("the upload of the job's folder was cut short again and again")
