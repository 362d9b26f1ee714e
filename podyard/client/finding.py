"""From what users know of jobs to the jobs: names, prefixes, sweeps and searches."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

import msgspec

from podyard.client.connection import Connection
from podyard.client.paging import pages
from podyard.errors import PodyardError
from podyard_proto import job_verbs, subjects
from podyard_proto.base import Message
from podyard_proto.feed import Ended, EndedPage
from podyard_proto.parsing import InvalidInput, suggest
from podyard_proto.search_verbs import Curve, Find, Found, GetCurve, Listed, Search, SearchPage
from podyard_proto.storage_verbs import Tail, TailPage
from podyard_shared import job_ids


class JobStatus(job_verbs.JobStatus, frozen=True, tag="JobStatus"):
    """A job's status. Read it as `status.state`, or as JSON: `status["metrics"]["loss"]`."""

    def __getitem__(self, field: str) -> Any:
        return msgspec.json.decode(msgspec.json.encode(self))[field]


class Finder(Connection):
    """The part of `AsyncClient` that finds jobs, and reads their statuses and curves."""

    async def resolve(self, job: str) -> str:
        """The id of a job that is given by its id, a unique prefix of that, or its name.

        Of several jobs with one name, it is the newest.
        """
        found = await self.find(job)
        if found.sweep:
            raise InvalidInput(
                f"{found.sweep} is a sweep, and one job is needed here; "
                f"`podyard jobs --sweep {found.sweep}` lists them"
            )
        return found.job_ids[0]

    async def resolve_all(self, jobs: str | Iterable[str]) -> list[str]:
        """As `resolve`, for several. A sweep's id stands for its jobs, and no job comes twice."""
        given = [jobs] if isinstance(jobs, str) else jobs
        return list(dict.fromkeys([i for job in given for i in (await self.find(job)).job_ids]))

    async def find(self, job: str) -> Found:
        """The job, or the sweep's jobs, that a word stands for. A whole id is taken on trust."""
        if job_ids.is_whole(subjects.token(job, "job id")):
            return Found((job,))
        try:
            return await self.request("find", Find(job), Found)
        except PodyardError as error:
            if error.code == "not_found" and job_ids.is_job_id(job):
                return Found((job,))  # Output may be stored under an id that no job has any more.
            raise

    async def status(self, job_id: str) -> JobStatus:
        request = job_verbs.Status(await self.resolve(job_id))
        return await self.request("status", request, JobStatus)

    async def search(self, text: str = "", **options: Any) -> SearchPage:
        """One page of the jobs that match, with their `total` and the next page's `cursor`.

        The options are the fields of `Search`: the filters `states`, `name`, `labels`, `sweep` and
        `user`; `order`, `metric` and `descending`; `fold`; and `cursor` and `limit`.
        """
        request = _checked(Search, options | {"text": text})
        return await self.request("search", request, SearchPage)

    async def ended(self, cursor: int = 0) -> EndedPage:
        """One page of the jobs that have ended since `cursor`, with the cursor to go on from."""
        return await self.request("ended", _checked(Ended, {"cursor": cursor}), EndedPage)

    async def search_all(self, text: str = "", **options: Any) -> AsyncIterator[Listed]:
        """The rows of every page of `search`."""
        request = _checked(Search, {"limit": 1000} | options | {"text": text})
        async for page in pages(self, "search", request, SearchPage):
            for row in page.rows:
                yield row

    async def curve(
        self,
        job: str,
        metric: str = "loss",
        points: int = 1000,
        *,
        first_step: int = 0,
        last_step: int | None = None,
    ) -> Curve:
        """A metric's `steps` and `values`, thinned to at most `points` so that spikes survive."""
        fields = {"metric": metric, "points": points, "first_step": first_step}
        fields |= {"last_step": last_step, "job_id": await self.resolve(job)}
        request = _checked(GetCurve, fields)
        while (curve := await self.request("curve", request, Curve)).more:
            pass
        return curve

    async def tail(self, job: str, lines: int = 200, **options: Any) -> TailPage:
        """About the last `lines` of a job's log, however long that is.

        The options are the other fields of `Tail`: `rank`, `text`, `before` and `after`.
        """
        fields = options | {"lines": lines, "job_id": await self.resolve(job)}
        return await self.request("tail", _checked(Tail, fields), TailPage)


def _checked(kind: type[Message], fields: dict[str, Any]) -> Message:
    for name in fields.keys() - set(kind.__struct_fields__):
        raise InvalidInput(f"unknown option {name!r}; {suggest(name, kind.__struct_fields__)}")
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise InvalidInput(str(error)) from None
