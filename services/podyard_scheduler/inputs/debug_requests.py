"""Who may look inside a job, and on which hosts."""

from collections.abc import Iterable

from podyard_proto.debug_verbs import Exec
from podyard_proto.parsing import InvalidInput
from podyard_proto.scheduler import Executed
from podyard_scheduler.inputs.user_requests import Refusal, look_up
from podyard_scheduler.planning.context import SchedulingContext
from podyard_scheduler.state.index import JobIndex
from podyard_scheduler.state.job import Job
from podyard_shared.masking import masked
from podyard_shared.wording import ranks_in_words

_LOGGED_CHARS = 2000


def ranks(index: JobIndex, user: str, job_id: str) -> dict[str, int]:
    """The rank on each host of a job, which may still be loading there."""
    job = _running(index, user, job_id)
    placed = {share.host: rank for rank, share in enumerate(job.placed)}
    return {worker.host: worker.rank for worker in job.workers.values()} or placed


def working_hosts(index: JobIndex, user: str, job_id: str, rank: int | None) -> list[str]:
    """The host of one worker, or those of all."""
    job = _running(index, user, job_id)
    hosts = {worker.rank: worker.host for worker in job.workers.values()}
    if not hosts or len(hosts) < job.generation_workers:
        # The client asks again after this code, for as long as its patience lasts.
        raise Refusal("unavailable", f"the workers of {job_id} have not started yet")
    if rank is not None and rank not in hosts:
        raise InvalidInput(f"{job_id} has no rank {rank}, only {ranks_in_words(hosts)}")
    return [host for own, host in sorted(hosts.items()) if rank in (None, own)]


def require_hosts(index: JobIndex, user: str, job_id: str, hosts: Iterable[str]) -> None:
    """Refuse hosts that the user's job has never had. It may have ended since."""
    if strangers := set(hosts) - set(look_up(index, user, job_id).hosts):
        raise InvalidInput(f"{job_id} has not run on {min(strangers)}")


def execute(context: SchedulingContext, user: str, request: Exec) -> str:
    """Log a command that is to run beside a worker, and return that worker's host."""
    job_id = request.job_id
    (host,) = working_hosts(context.index, user, job_id, request.rank)
    spec = context.index.state.jobs[job_id].spec
    words, room = [], _LOGGED_CHARS
    for word in request.command:
        if room > 0:
            word = masked(word, spec.env, spec.secrets)
            words.append(word if len(word) < room else f"{word[:room]}...")
            room -= len(word) + 1
    context.emit(Executed(job_id, user, request.request_id, request.rank, host, tuple(words)))
    return host


def _running(index: JobIndex, user: str, job_id: str) -> Job:
    job = look_up(index, user, job_id)
    if not (isinstance(job, Job) and job.placed):
        raise Refusal("conflict", f"{job_id} is not running; it is {job.state}")
    return job
