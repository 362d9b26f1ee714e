"""A job's outputs: logging what its hosts have kept, and waiting for those that are not done.

Each host copies its new files to storage by itself whenever its worker exits. The next generation
does not wait for that. The job's end does, and so does a host's release, which deletes its folder.
"""

from msgspec.structs import replace

from podyard_membership.context import TurnContext
from podyard_membership.state import PlacedJob
from podyard_proto import limits
from podyard_proto import membership as events
from podyard_shared import outputs

#: A host gives up by itself, unless its storage hangs.
_PATIENCE_S = limits.KEEPING_S + 60


def is_keeping(context: TurnContext, job: PlacedJob, host: str) -> bool:
    """Whether the host is still copying the job's outputs, and is worth waiting for."""
    report = context.report(job, host)
    if not (report and report.keeping) or context.is_lost_or_faulty(host):
        return False
    return job.last is None or context.elapsed(job.last.time) < _PATIENCE_S


def record(context: TurnContext, job: PlacedJob) -> None:
    """Log what is new in the hosts' reports, and warn of a host that never finished copying."""
    before, news = context.observed.keeping.pop(job.job_id, set()), False
    for host in sorted(job.hosts):
        report = context.report(job, host)
        kept = report.outputs if report else None
        if kept and not (kept.name in job.outputs and job.outputs[kept.name].kept == kept):
            context.emit(events.OutputsKept(job.job_id, host, kept))
            news = True
        if is_keeping(context, job, host):
            context.observed.keeping.setdefault(job.job_id, set()).add(host)
        elif host in before and (report is None or report.keeping):
            text = f"{host} stopped before it had kept the job's outputs, so some may be missing"
            context.warn(job, "outputs lost", text)
    if news:
        _list(context, job)


def _list(context: TurnContext, job: PlacedJob) -> None:
    """Tell the scheduler what the status is to show."""
    lists = {name: event.kept for name, event in job.outputs.items()}
    # Past the end of a list that was cut, it is not known whether the workers agree.
    ends = [one.files[-1].path for one in lists.values() if one.more and one.files]
    if ends:
        lists = {
            name: replace(one, files=tuple(f for f in one.files if f.path <= min(ends)))
            for name, one in lists.items()
        }
    merged = outputs.merge(lists)
    shown = list(merged)[: outputs.count_listed(merged)]
    context.emit(
        events.OutputsListed(
            job.job_id,
            outputs.folder_of(job.folder, job.placed.spec, job.job_id),
            {name: event.host for name, event in job.outputs.items()},
            {path: merged[path][1].size for path in shown},
            more=bool(ends) or len(shown) < len(merged),
        )
    )
    lacking = [one for one in lists.values() if one.left_out]
    texts = [f"outputs left out on rank {one.rank}: {one.left_out}" for one in lacking]
    if len(texts) > 1:
        texts[1:] = ["other workers left some out too, which `podyard fetch` names"]
    context.warn(job, "outputs", "; ".join(texts))
