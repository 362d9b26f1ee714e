"""Submitting a job, a sweep of them, or an old one again."""

import asyncio
import contextlib
import uuid
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from podyard.client.finding import Finder
from podyard.client.paging import pages
from podyard.errors import PodyardError
from podyard_proto import job_verbs, search_verbs
from podyard_proto.job import JobSpec
from podyard_proto.job_verbs import Accepted, JobStatus, Submit
from podyard_proto.parsing import InvalidInput, parse
from podyard_proto.storage_verbs import EventPage, Events
from podyard_shared import job_ids

# What packs and checks a job is imported where it is used, so that commands that only ask start
# faster.
if TYPE_CHECKING:
    from podyard.client.uploading import Uploader
    from podyard.job_file import JobSource
    from podyard.sweeps import Grid

#: How many of a sweep's jobs are sent before the answers are awaited.
_AT_ONCE = 100


class Submitter(Finder):
    """The part of `AsyncClient` that makes jobs."""

    async def submit(
        self,
        spec_or_path: "JobSource",
        params: Mapping[str, Any] | None = None,
        request_id: str | None = None,
        *,
        ship: bool = True,
    ) -> str:
        """Ship the job's folder and return its id. The same `request_id` gives the same job.

        With `ship=False`, the hosts find `workdir` at the same path as this machine does.
        """
        from podyard.job_file import load_job

        [job] = await self._prepare([load_job(spec_or_path, params)], ship)
        request = Submit(job, request_id or uuid.uuid4().hex)
        return (await self.request("submit", request, Accepted)).job_id

    async def estimate(
        self, spec_or_path: "JobSource", params: Mapping[str, Any] | None = None
    ) -> job_verbs.Estimate:
        """When the job would start if it were submitted now. Nothing is shipped or stored."""
        from podyard.job_file import load_job

        [job] = await self._prepare([load_job(spec_or_path, params)], ship=False)
        return await self.request("estimate", job_verbs.DryRun(job), job_verbs.Estimate)

    async def sweep(
        self,
        spec_or_path: "JobSource",
        grid: "Grid",
        overrides: Iterable[str] = (),
        request_id: str | None = None,
        *,
        ship: bool = True,
    ) -> search_verbs.Found:
        """Submit a job for each combination, as of `{"params.lr": [0.1, 0.01], "seed": [0, 1]}`.

        The result has `sweep` and `job_ids`. If one job is refused, the others are cancelled.
        """
        from podyard import sweeps
        from podyard.submission_checks import with_secrets
        from podyard_shared.job_checks import check_spec

        sweep = job_ids.sweep_from_seed(f"{self.user} {request_id or uuid.uuid4().hex}")
        axes = sweeps.read_grid(grid)
        specs = await asyncio.to_thread(sweeps.combinations, spec_or_path, axes, list(overrides))
        specs = sweeps.with_own_folders(specs, sweep)
        for spec in specs:
            check_spec(with_secrets(spec))
        requests = [
            Submit(job, f"{sweep}/{at}", sweep, tuple(axes))
            for at, job in enumerate(await self._prepare(specs, ship))
        ]
        stored: list[str] = []
        for first in range(0, len(requests), _AT_ONCE):
            asked = (self.request("submit", r, Accepted) for r in requests[first:][:_AT_ONCE])
            answers = await asyncio.gather(*asked, return_exceptions=True)
            stored += [answer.job_id for answer in answers if isinstance(answer, Accepted)]
            for error in answers:
                if isinstance(error, BaseException):
                    raise await self._abandon(sweep, stored, error)
        return search_verbs.Found(tuple(stored), sweep)

    async def spec(self, job: str) -> JobSpec:
        """One of the user's own jobs as it was submitted, less the values of its secrets."""
        return parse(JobSpec, (await self._stored_spec(await self.resolve(job))).job)

    async def rerun(
        self,
        job: str,
        overrides: Iterable[str] = (),
        request_id: str | None = None,
        *,
        resume: bool = False,
    ) -> str:
        """Submit a job's code and spec again; with `resume`, from its last checkpoint.

        Each override is as for `--set`. Secrets are read from the environment anew.
        """
        from podyard.job_file import load_job

        stored = await self._stored_spec(job_id := await self.resolve(job))
        if not stored.has_code:
            why = f"the cluster no longer has the code of {job_id}; submit it from its folder"
            raise PodyardError(why, "not_found")
        old = parse(JobSpec, stored.job)
        overrides = list(overrides)
        spec = load_job(stored.job | {"name": old.name}, overrides=overrides)
        if old.bundle and spec.workdir != old.workdir:
            raise InvalidInput("workdir: a rerun keeps the job's code; submit other code anew")
        # A job that came by way of the bus may have no folder at all.
        if old.workdir is None and not any(text.startswith("workdir=") for text in overrides):
            spec = replace(spec, workdir=None)
        if resume and old.program:
            saving = replace(spec.checkpoint, resume_from=job_id, init_from=None)
            spec = replace(spec, checkpoint=saving)
        elif resume:
            folder = await self._folder_of(job_id, old)
            spec = replace(spec, checkpoint=replace(spec.checkpoint, dir=folder))
        [fields] = await self._prepare([spec], ship=False)
        # It is not part of the sweep, but shows the same fields when it is compared with it.
        swept = tuple((await self.status(job_id)).swept)
        request = Submit(fields, request_id or uuid.uuid4().hex, swept=swept)
        return (await self.request("submit", request, Accepted)).job_id

    @cached_property
    def _uploader(self) -> "Uploader":
        from podyard.client.uploading import Uploader

        return Uploader(self)

    async def _prepare(self, specs: list[JobSpec], ship: bool) -> list[dict[str, Any]]:
        """Jobs as they are sent: with their secrets, and with each folder shipped once."""
        from podyard.submission_checks import with_secrets

        specs = [with_secrets(spec) for spec in specs]
        for spec in {spec.checkpoint: spec for spec in specs}.values():
            await self._check_origin(spec)
        digests: dict[object, str] = {}
        for at, spec in enumerate(specs):
            if ship and not spec.bundle:
                code = spec.workdir, spec.project, spec.all_requirements
                digests[code] = digests.get(code) or await self._uploader.upload(spec)
                specs[at] = replace(spec, bundle=digests[code], workdir=None)
        return [msgspec.to_builtins(spec) for spec in specs]

    async def _abandon(self, sweep: str, stored: list[str], error: BaseException) -> BaseException:
        """The error to raise for a sweep that is stored only in part."""
        if isinstance(error, PodyardError) and error.code in ("unavailable", "unreachable"):
            why = f"{error}; a part of the sweep may be stored: see `podyard jobs --sweep {sweep}`"
            return PodyardError(why, error.code)
        for job_id in reversed(stored):
            with contextlib.suppress(PodyardError):  # It may have ended already.
                await self.request("cancel", job_verbs.Cancel(job_id), JobStatus)
        why = f"{error}; the rest of the sweep {sweep} is cancelled" if stored else str(error)
        if isinstance(error, PodyardError):
            return PodyardError(why, error.code)
        return InvalidInput(why) if isinstance(error, InvalidInput) else error

    async def _stored_spec(self, job_id: str) -> search_verbs.Spec:
        return await self.request("spec", search_verbs.GetSpec(job_id), search_verbs.Spec)

    async def _folder_of(self, job_id: str, spec: JobSpec) -> str:
        """The checkpoint folder of a command that has ended."""
        status = await self.request("status", job_verbs.Status(job_id), JobStatus)
        if status.ended_at is None:
            why = f"{job_id} has not ended, and two commands would write to one folder"
            raise PodyardError(why, "conflict")
        if spec.checkpoint.dir:
            return spec.checkpoint.dir
        async for page in pages(self, "events", Events(job_id), EventPage):
            for event in (event for group in page.groups for event in group.events):
                if event["type"] == "Adopted":
                    return str(event["folder"])
        raise InvalidInput(
            f"the checkpoint folder of {job_id} is not known: it never started, or is too old; "
            "leave out --resume, and name the folder with --set checkpoint.dir=FOLDER"
        )

    async def _check_origin(self, spec: JobSpec) -> None:
        """Refuse a `resume_from` or `init_from` that names nothing, before any code is shipped.

        A job's id is sent as it is. The scheduler follows that job's checkpoints until this one
        starts, so a job that waits for another gets its last.
        """
        from podyard.job_file import is_bare_name

        for field in ("resume_from", "init_from"):
            source = getattr(spec.checkpoint, field)
            if not source or not is_bare_name(source):
                continue
            unknown = InvalidInput(f"checkpoint.{field}: no folder or job is {source!r}")
            if not job_ids.is_job_id(source):
                raise unknown
            try:
                await self.request("status", job_verbs.Status(source), JobStatus)
            except PodyardError as error:
                if error.code != "not_found":
                    raise
                raise unknown from None
