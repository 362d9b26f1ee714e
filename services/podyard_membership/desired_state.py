"""A host's whole desired state, as a function of membership's state."""

from podyard_membership.state import PlacedJob, State
from podyard_proto.hosts import Assignment, Desired


def desired(state: State, name: str, heartbeat_interval: float) -> Desired:
    host = state.hosts[name]
    assignments = tuple(_assignment(state.jobs[job_id], name) for job_id in sorted(host.jobs))
    return Desired(host.boot, host.version, heartbeat_interval, assignments, host.measurement)


def _assignment(job: PlacedJob, host: str) -> Assignment:
    is_member = host in job.members and host not in job.gone
    stopping = job.stopping if is_member else None
    joined = job.generation if host in job.shares and not (is_member or job.is_program) else None
    must_wait = job.withdrawn is not None or len(job.shares) < job.placed.min_workers
    return Assignment(
        job_id=job.job_id,
        user=job.placed.user,
        spec=job.placed.spec,
        allocation=job.allocation,
        folder=job.folder,
        token=job.token,
        share=job.shares.get(host),
        generation=job.generation if is_member else None,
        ending=stopping.ending if stopping else None,
        # If a hang has no suspect, every worker prints its stack.
        dump=stopping is not None
        and (
            host in stopping.hosts or (stopping.cause in ("hung", "fatal") and not stopping.hosts)
        ),
        mirror=job.keepers.get(host),
        save=job.order.save if job.order and job.order.host == host else None,
        kept=tuple(job.checkpoints) if job.pruner == host else (),
        is_over=job.is_over,
        store=stopping is not None and must_wait and not (job.is_program or job.is_over),
        joins=joined.members[0].peer if joined else None,
        is_being_saved=job.order is not None,
        resolver=job.resolver,
        pins=job.pins or (),
    )
