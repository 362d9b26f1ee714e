"""Time, chance and the network."""

import heapq
import itertools
import random

EPOCH = 1_700_000_000.0


class World:
    def __init__(self, seed, trace=None):
        self.random = random.Random(seed)
        self.now = 0.0
        #: Whether messages are still being lost, doubled and held up.
        self.stormy = True
        self.bus_down_until = 0.0
        self.steps = 0
        self._trace = trace
        self._agenda = []
        self._order = itertools.count()
        self._links = {}

    def say(self, who, what):
        if self._trace:
            self._trace(f"{self.now:8.3f} {who:13} {what}")

    def chance(self, probability):
        return self.stormy and self.random.random() < probability

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), action, arguments))

    def run(self, until):
        while self._agenda and self._agenda[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(self._agenda)
            self.steps += 1
            action(*arguments)
        self.now = until

    def latency(self):
        return self.random.random() * (0.6 if self.chance(0.05) else 0.01)

    def send(self, source, target, action, *arguments):
        """As NATS does: in order between two parties, and with no promise of arrival."""
        if not source.is_connected:
            return
        link = source.name, target.name
        free_at, lost_last = self._links.get(link, (0.0, False))
        lost = not lost_last and self.chance(0.03)
        arrival = max(free_at, self.now + self.latency()) + 1e-6
        self._links[link] = arrival, lost
        for _ in range(0 if lost else 2 if self.chance(0.05) else 1):
            self.after(arrival - self.now, target.receive, target.life, action, arguments)


class Party:
    """A process on the bus. It can be killed, frozen and cut off."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.is_up = True
        #: Counts its deaths, so that nothing meant for one run reaches the next.
        self.life = 0
        self.frozen_until = self.cut_until = 0.0

    @property
    def is_connected(self):
        return self.is_up and self.world.now >= max(self.cut_until, self.world.bus_down_until)

    def later(self, seconds, action, *arguments):
        self.world.after(seconds, self._wake, self.life, action, arguments)

    def receive(self, life, action, arguments):
        if self.is_connected:
            self._wake(life, action, arguments)

    def _wake(self, life, action, arguments):
        if life != self.life:
            return
        if self.world.now < self.frozen_until:
            self.later(self.frozen_until - self.world.now + 1e-9, action, *arguments)
        else:
            action(*arguments)
