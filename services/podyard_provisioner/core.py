"""The provisioner's decisions: which pods to ask for, and which to give back."""

import math
from collections.abc import Sequence

from podyard_proto import provisioner as events
from podyard_proto import subjects
from podyard_proto.provisioning import REPORT_S, SILENCE_S, Demand
from podyard_provisioner import lifecycle, reconciling, reports, scale_down, scale_up, zones
from podyard_provisioner.context import TurnContext, views_of
from podyard_provisioner.orders import Answer
from podyard_provisioner.state import State, apply
from podyard_shared.shell.core import Configured, Input, Report, Turn


class Provisioner:
    """The provisioner's pure core. Its calls to providers are the `orders` of its turns.

    `owner` becomes the cluster's label, unless the log already has one.
    """

    def __init__(self, owner: str, state: State | None = None) -> None:
        self.context = TurnContext(state or State())
        self._owner = owner
        self._demand: Demand | None = None
        self._future = scale_up.FutureMap()
        self._plan = scale_up.TrialResult()
        #: All that the last dry run depended on.
        self._planned_for: object = None
        self._checked_at = self._forgot_at = -math.inf

    @property
    def state(self) -> State:
        return self.context.state

    def apply(self, event: events.Event) -> None:
        apply(self.state, event)

    def decide(self, messages: Sequence[Input], now: float) -> Turn:
        context = self.context
        context.now, context.turn = now, Turn()
        if not self.state.owner:
            context.emit(events.OwnerChosen(self._owner))
        has_news = sum(map(self._take, messages)) > 0
        if not has_news and not context.is_past(self._checked_at, REPORT_S):
            return context.turn
        self._checked_at = now
        # An old map may not show a pod's jobs, so without a fresh one nothing is decided.
        if self._demand and not context.is_past(context.heard_at, SILENCE_S):
            self._manage(self._demand)
        reconciling.ask_providers(context)
        context.turn.sends.append((subjects.supply(), reports.supply(context, self._plan)))
        return context.turn

    def _take(self, message: Input) -> bool:
        """Take in one input, and return whether it is news."""
        context = self.context
        match message:
            case Configured(settings):
                context.sources, context.topology = dict(settings.provision), settings.layout
                self._planned_for = None
            case Report(body=Answer() as answer):
                reconciling.hear(context, answer)
            case Report(body=Demand() as demand):
                was_silent = context.is_past(context.heard_at, SILENCE_S)
                context.heard_at = context.now
                if demand == self._demand:
                    return was_silent
                self._demand, context.views = demand, views_of(demand)
            case _:
                return False
        return True

    def _manage(self, demand: Demand) -> None:
        context = self.context
        for pod in list(self.state.pods.values()):
            lifecycle.check(context, pod)
        for source in context.sources:
            scale_up.keep_minimum(context, source)
        self._plan_if_changed(demand)
        for name in self._plan.wanted & self.state.pods.keys():
            context.watches[name].wanted_at = context.now
        for source in dict.fromkeys(pod.site.source for pod in self.state.pods.values()):
            scale_down.give_back_spare(context, source, self._plan.wanted)
        self._clear_the_way()
        if context.is_past(self._forgot_at, lifecycle.REPEAT_S):
            self._forgot_at = context.now
            lifecycle.forget_hosts(context)

    def _plan_if_changed(self, demand: Demand) -> None:
        context = self.context
        inputs = (
            demand,
            [(pod.name, pod.state) for pod in self.state.pods.values()],
            [(s, zones.choose(context, s), scale_up.room(context, s)) for s in context.sources],
            sum(context.now - want.since >= scale_up.STARVED_S for want in demand.wants),
        )
        if not demand.wants:
            self._plan, self._planned_for = scale_up.TrialResult(), None
        elif inputs != self._planned_for:
            self._planned_for = inputs
            self._plan = scale_up.TrialPlacement(
                context, demand, self._future.fleet(context, demand)
            ).run()

    def _clear_the_way(self) -> None:
        """Replace a pod whose hosts have all been drained, if it keeps a job from a new one.

        Executors drain their hosts when the cloud gives notice, some time before the pod dies.
        """
        context = self.context
        for source in sorted({s for some in self._plan.held_up_by.values() for s in some}):
            for pod in context.staying(source):
                view = context.view(pod)
                is_empty = pod.state == "ready" and view.hosts and not view.is_busy
                if is_empty and all(host.state == "draining" for host in view.hosts):
                    context.leave(pod, "broken", f"its hosts are drained: {view.hosts[0].reason}")
