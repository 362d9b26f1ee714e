"""A cluster with one host of its own, a provisioner, and a cloud that fails too."""

from fault_simulation.cluster import STORM_S, Cluster
from fault_simulation.hosts import Executor
from fault_simulation.judge import require
from fault_simulation.services import FOLLOWS
from podyard_proto import provisioner as events
from podyard_proto.host_verbs import Drain, Forget, Undrain
from podyard_proto.provisioning import Demand, Supply
from podyard_provisioner.orders import Answer, Create, Delete, Site
from podyard_shared.shell.core import Command, Report
from support.provisioning import Cloud, Machine, source

_MAX_PODS = 2
_SOURCE = source(
    hosts=4,
    devices_per_host=2,
    zones=["a", "b"],
    max_pods=_MAX_PODS,
    idle_for=3,
    broken_after=5,
    retry_after=4,
    start_timeout=30,
)


class PodHost(Executor):
    """An executor that never comes back once its machine is switched off."""

    is_off = False

    def start(self):
        if not self.is_off:
            super().start()


class ProvisionedCluster(Cluster):
    services = tuple(FOLLOWS)
    more_settings = {"provision": {"spot": _SOURCE}}

    def __init__(self, seed, **options):
        super().__init__(seed, flat_hosts=1, **options)
        world = self.world
        self.cloud = Cloud(lambda: world.now, self._boot, self._halt)
        self.cloud.boot_s, self.cloud.delete_s = (world.random.uniform(0, 4) for _ in range(2))
        site = Site("spot", self.settings.provision["spot"], "a")
        self.cloud.machines["theirs"] = Machine("theirs", site, "another-cluster", "dead")
        self._names = set()
        for _ in range(world.random.randint(0, 3)):
            world.after(world.random.uniform(3, STORM_S), self._preempt)
        self._tick()

    @property
    def _ours(self):
        return [machine for machine in self.cloud.machines.values() if machine.name != "theirs"]

    def _unfinished(self):
        if trouble := super()._unfinished():
            return trouble
        pods = [*self._ours, *self.logs["provisioner"].writer.core.state.pods]
        return pods and f"{pods} were not given back"

    def stored(self, replica, stored):
        super().stored(replica, stored)
        self._names |= {event.pod for event in stored if isinstance(event, events.PodRequested)}

    def route(self, replica, turn):
        super().route(replica, turn)
        for _, message in turn.sends:
            if isinstance(message, Demand):
                self._tell(replica, "provisioner", Report("demand", message))
            elif isinstance(message, Supply):
                self._tell(replica, "scheduler", Report("supply", message))
            elif isinstance(message, Drain | Forget):
                self._tell(replica, "membership", Command("provisioner", message))
        for order in turn.orders:
            if isinstance(order, Create):
                require(order.pod in self._names, "a name is stored first", order.pod)
            self.world.after(self.world.latency(), self._call, replica, replica.core, order)

    def _ask(self, request):
        """An admin leaves provisioned hosts alone."""
        if not isinstance(request, Drain | Undrain) or request.host == "host-0":
            super()._ask(request)

    def _call(self, replica, core, order):
        """A call takes effect even if its caller has died, and its answer may be lost."""
        world = self.world
        if isinstance(order, Delete):
            self._judge_delete(order.pod)
        if isinstance(order, Create) and world.chance(0.1):
            answer = Answer(order, failure=world.random.choice(["stock_out", "passing"]))
        else:
            answer = self.cloud.answer(order)
        if world.chance(0.1):
            answer = Answer(order, failure="passing", detail="the call timed out")
        world.say("cloud", f"{type(order).__name__} {getattr(order, 'pod', order.site)}")
        staying = [machine.name for machine in self._ours if machine.state != "deleting"]
        require(len(staying) <= _MAX_PODS, "never above max_pods", staying)

        def deliver():
            if replica.core is core:
                replica.offer(Report("provider", answer))

        replica.later(world.latency(), deliver)

    def _judge_delete(self, pod):
        require(pod != "theirs", "only its own pods are deleted", pod)
        for host in self.hosts.values():
            # A host that was taken for lost may still be running a job that has gone on elsewhere.
            if host.info.pod == pod and self.world.now > host.suspect_until:
                require(not host.live_workers(), "no pod is deleted under a job", host.name)

    def _tick(self):
        self.world.after(0.25, self._tick)
        self.cloud.tick()

    def _preempt(self):
        if running := self.cloud.running:
            name, pick = self.world.random.choice(running).name, self.world.random.choice
            self.faults += 1
            self.world.say("fault", f"preempt: {name}")
            self.cloud.stop(name, pick(["dead", "dead", "running"]))
            if pick([True, False, False]):
                del self.cloud.machines[name]

    def _boot(self, machine):
        self.hosts |= {info.name: PodHost(self, info) for info in machine.hosts}

    def _halt(self, machine):
        for host in self.hosts.values():
            if host.info.pod == machine.name:
                host.kill()
                host.is_off, host.disk, host.suspect_until = True, {}, float("inf")
