"""A cloud in simulated time, and the provisioner's and the scheduler's cores on top of it."""

import math
from dataclasses import dataclass

import msgspec

from podyard_proto import layout, provisioner
from podyard_proto.host_verbs import Drain, Forget
from podyard_proto.parsing import parse
from podyard_proto.provisioning import Demand, Pods, Supply
from podyard_provisioner.core import Provisioner
from podyard_provisioner.expected_hosts import hosts_like, promised_host
from podyard_provisioner.orders import Answer, Create, Delete, ListedPod, Site, Survey
from podyard_shared.settings.cluster import ClusterSettings
from podyard_shared.shell.core import Configured, Report
from support.yard import Yard

OWNER = "c0ffee00"


@dataclass
class Machine:
    """One pod, as its cloud knows it."""

    name: str
    site: Site
    owner: str
    state: str = "waiting"
    paid_from: float | None = None
    #: When its hosts join, and when its deletion is complete.
    boots_at: float = math.inf
    gone_at: float = math.inf

    @property
    def hosts(self):
        return hosts_like(promised_host(self.site.settings), self.site.settings, self.name)


class Cloud:
    """Answers the provisioner's orders. `boot` and `halt` are called with a machine."""

    def __init__(self, clock, boot, halt):
        self._clock, self._boot, self._halt = clock, boot, halt
        self.machines = {}
        self.orders = []
        self.boot_s, self.delete_s = 10, 0
        #: How many machines can run at once. Others wait, as queued resources do.
        self.capacity = math.inf
        #: By zone: the failure and the text with which it refuses every `Create`.
        self.refusals = {}
        #: The kinds of order that take effect and are then answered by a passing fault.
        self.timing_out = ()
        self._paid_s = 0.0

    def answer(self, order):
        self.orders.append(order)
        found = ()
        if isinstance(order, Create):
            if refusal := self.refusals.get(order.site.zone):
                return Answer(order, (), *refusal)
            self.machines.setdefault(order.pod, Machine(order.pod, order.site, order.owner))
        elif isinstance(order, Delete):
            if (machine := self.machines.get(order.pod)) and machine.state != "deleting":
                self.stop(machine.name, "deleting")
                machine.gone_at = self._clock() + self.delete_s
        elif isinstance(order, Survey):
            here = (m for m in self.machines.values() if m.site.zone == order.site.zone)
            found = tuple(ListedPod(m.name, m.owner, m.site.source, m.state) for m in here)
        if isinstance(order, self.timing_out):
            return Answer(order, failure="passing", detail="the call timed out")
        return Answer(order, found)

    def stop(self, name, state="dead"):
        """Switch a machine off. From now on the list shows it in this state."""
        machine = self.machines[name]
        if machine.paid_from is not None:
            self._paid_s += self._clock() - machine.paid_from
            self._halt(machine)
        machine.state, machine.paid_from, machine.boots_at = state, None, math.inf

    def tick(self):
        now, room = self._clock(), self.capacity - len(self.running)
        for machine in list(self.machines.values()):
            if machine.state == "waiting" and room > 0:
                room -= 1
                machine.state, machine.paid_from = "running", now
                machine.boots_at = now + self.boot_s
            if machine.boots_at <= now:
                machine.boots_at = math.inf
                self._boot(machine)
            if machine.gone_at <= now:
                del self.machines[machine.name]

    @property
    def running(self):
        return [machine for machine in self.machines.values() if machine.paid_from is not None]

    @property
    def paid_s(self):
        """Of all machines, each from when it got capacity until it was switched off."""
        return self._paid_s + sum(self._clock() - machine.paid_from for machine in self.running)

    def asked(self, kind):
        """The pods that such orders were given for, each once, in order."""
        return list(dict.fromkeys(o.pod for o in self.orders if isinstance(o, kind)))


def source(**fields):
    return {"provider": "local", "accelerator": "cpu", "hosts": 2, "max_pods": 4} | fields


class ProvisionedYard(Yard):
    """A `Yard` with no hosts but those that a provisioner's core gets from a `Cloud`."""

    def __init__(self, **sources):
        self.cloud = Cloud(lambda: self.now, self._boot, self._halt)
        self.provisioner, self.provisioner_log = Provisioner(OWNER), []
        self.states_of_hosts = {}
        self._inbox, self._supply = [], Supply((), (), (), ())
        super().__init__(hosts=0, provision=sources)

    def configure(self, **settings):
        self._configured = Configured(parse(ClusterSettings, settings))
        self._inbox.append(self._configured)
        self.tell(self._configured)

    def restart_provisioner(self, log=None):
        """A new core, from the log as it would be stored. Answers on their way are lost."""
        stored = msgspec.json.encode(self.provisioner_log if log is None else log)
        self.provisioner_log = msgspec.json.decode(stored, type=list[provisioner.Event])
        self.provisioner, self._inbox = Provisioner("another"), [self._configured]
        for event in self.provisioner_log:
            self.provisioner.apply(event)

    def run(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.step()

    def step(self):
        """Give each core a turn. Returns whether the provisioner did or awaits anything."""
        self.cloud.tick()
        self.tell(Report("supply", self._supply))
        reports = [Report("demand", one) for one in self.published if isinstance(one, Demand)]
        inbox, self._inbox, self.published = [*self._inbox, *reports[-1:]], [], []
        turn = self.provisioner.decide(inbox, self.now)
        self.provisioner_log += turn.events
        for _, message in turn.sends:
            if isinstance(message, Supply):
                self._supply = message
            elif isinstance(message, Drain) and self.states_of_hosts[message.host] != "lost":
                self.set_host(message.host, "draining")
            elif isinstance(message, Forget) and self.states_of_hosts.pop(message.host, None):
                self.tell(layout.HostUnmapped(message.host))
        self._inbox += [Report("provider", self.cloud.answer(order)) for order in turn.orders]
        return bool(turn.events or turn.orders)

    def set_host(self, name, state):
        self.states_of_hosts[name] = state
        self.tell(layout.HostMapped(self.infos[name], state == "ready", "as it was told", state))

    def boot(self, pod):
        """Have the hosts of a pod join, where the cloud is not the simulated one."""
        self._boot(Machine(pod, self.provisioner.state.pods[pod].site, OWNER))

    def _boot(self, machine):
        self.add(*machine.hosts)
        self.states_of_hosts |= {host.name: "ready" for host in machine.hosts}

    def _halt(self, machine):
        for host in machine.hosts:
            if host.name in self.states_of_hosts:
                self.set_host(host.name, "lost")

    def pods(self, state=None):
        self.tell(Report("supply", self._supply))
        return [pod for pod in self.ask(Pods()).pods if state in (None, pod.state)]

    def pod_of(self, job_id):
        (pod,) = {self.infos[host].pod for host in self.hosts(job_id)}
        return pod
