"""The invariants. The judge keeps its own books, from stored events and from what hosts do."""

from collections import defaultdict

from podyard_proto import layout, membership, scheduler
from podyard_proto.states import ENDED


class Violation(AssertionError):
    pass


def require(holds, invariant, detail):
    if not holds:
        raise Violation(f"{invariant}: {detail}")


class Judge:
    def __init__(self, world, hosts):
        self._world, self._hosts = world, hosts
        self.specs = {}
        self.outcomes = {}
        self._requests = {}
        self._finished = set()
        #: By job: its shares, and those that it gave up with the allocation that took them.
        self._placed = {}
        self._releasing = defaultdict(list)
        #: By job: its newest generation, and the hosts lost in each.
        self._generation = {}
        self._live = set()
        self._lost = defaultdict(set)
        self._ordered = set()
        #: By job and generation: the hosts on which a command ran to its end.
        self._done = defaultdict(set)

    def acknowledged(self, request_id, job_id):
        require(self._requests.get(request_id) == job_id, "no job lost", f"{job_id} is not stored")

    def stored(self, event):
        match event:
            case scheduler.Submitted(job_id=job_id, request_id=request_id):
                require(request_id not in self._requests, "one job a request", request_id)
                self._requests[request_id], self.specs[job_id] = job_id, event.spec
            case scheduler.StateChanged(job_id, state):
                require(job_id not in self.outcomes, "one outcome", f"{job_id} became {state}")
                if state in ENDED:
                    self.outcomes[job_id] = event
            case layout.Placed() | layout.Withdrawn():
                self._place(event.job_id, event.allocation, getattr(event, "shares", ()))
            case layout.Released(job_id, host, allocation):
                left = self._releasing[job_id]
                left[:] = [(n, share) for n, share in left if share.host != host or n > allocation]
            case membership.HostChanged(host, "lost"):
                self._lose(host, event.reason)
            case membership.GenerationStarted(job_id, generation):
                self._start(job_id, generation)
            case membership.GenerationEnded(job_id):
                self._live.discard(job_id)
            case membership.SaveOrdered(job_id, host, save) if save:
                self._ordered.add((job_id, host, save.step))
            case membership.CheckpointCommitted(job_id, checkpoint, host):
                number = checkpoint.generation
                replaced = host in self._lost[job_id, number]
                replaced &= self._generation[job_id].number > number
                asked = (job_id, host, checkpoint.step) in self._ordered
                require(asked or not replaced, "a replaced host commits nothing", event)
            case membership.Finished(job_id, state):
                require(job_id not in self._finished, "one outcome", f"{job_id} finished again")
                self._finished.add(job_id)
                steps = self.specs[job_id].steps or 0
                require(state == "failed" or event.step == steps, "all steps are taken", event)

    def worker_starts(self, host, job_id, worker):
        for other_id, other in host.live_workers():
            shared = set(other.share.chips) & set(worker.share.chips)
            require(not shared, "no device held twice", f"{other_id}, {job_id} on {host.name}")
        number = worker.generation.number
        for other_host in self._hosts.values():
            for other_id, other in other_host.live_workers():
                older = other.generation.number
                if other_id == job_id and older < number:
                    fenced = other_host.name in self._lost[job_id, older]
                    require(fenced, "one live generation", f"{job_id} on {other_host.name}")

    def worker_ended(self, assignment, worker):
        if worker.exit.kind == "finished" and assignment.spec.command:
            self._done[assignment.job_id, worker.generation.number].add(worker.share.host)

    def holders(self):
        return [job for job, shares in self._placed.items() if shares or self._releasing[job]]

    def _place(self, job_id, allocation, shares):
        before, self._placed[job_id] = self._placed.get(job_id, ()), shares
        self._releasing[job_id] += [(allocation, share) for share in before if share not in shares]
        mine = {share.host: share for share in shares}
        for other in self._placed.keys() - {job_id} if shares else ():
            for held in (*self._placed[other], *(share for _, share in self._releasing[other])):
                if share := mine.get(held.host):
                    clash = share.exclusive or held.exclusive or set(share.chips) & set(held.chips)
                    require(not clash, "no device held twice", f"{job_id} on {held.host}")

    def _lose(self, host, reason):
        suspect = self._world.now <= self._hosts[host].suspect_until
        require(suspect, "no false failure", f"{host}: {reason}")
        for job_id in self._live:
            generation = self._generation[job_id]
            if any(member.peer.host == host for member in generation.members):
                self._lost[job_id, generation.number].add(host)

    def _start(self, job_id, generation):
        before = self._generation.get(job_id)
        number = before.number if before else 0
        is_next = job_id not in self._live and generation.number == number + 1
        require(is_next, "one live generation", f"{job_id} starts {generation.number}")
        is_done = before and len(self._done[job_id, number]) == len(before.members)
        again = job_id in self._finished or (is_done and not self._lost[job_id, number])
        require(not again, "no job runs again after its end", job_id)
        self._generation[job_id] = generation
        self._live.add(job_id)
