"""Virtual time, and the connections that carry messages through it."""

import random
from heapq import heappop, heappush


def new_scope():
    """Plans are made in a scope, and its `clear()` calls them all off."""
    return [True]


ALWAYS = new_scope()


class Agenda:
    """What is planned to happen, and the clock. Plans for one moment keep their order."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self.events = 0
        self._plans = []
        self._planned = 0

    def after(self, seconds, scope, action, *arguments):
        self._planned = order = self._planned + 1
        heappush(self._plans, (self.now + seconds, order, scope, action, arguments))

    def advance(self, seconds, done=None):
        """Returns True as soon as `done()` holds after an event."""
        end = self.now + seconds
        plans = self._plans
        while plans and plans[0][0] <= end:
            self.now, _, scope, action, arguments = heappop(plans)
            if scope:
                self.events += 1
                action(*arguments)
                if done and done():
                    return True
        self.now = end
        return False


class Network:
    """Orderly, it acts as streams do: first in, first out, and a break loses all that is under way.

    Otherwise each message goes its own way, and may arrive long after its connection has closed.
    """

    def __init__(self):
        self.is_orderly = True
        self.delays = [0.001]
        self.repeats = self.losses = 0.0
        self.quiet_at = 0.0  # when the last message so far will have arrived


class Connection:
    """One connection of an Envoy, to one life of the Director."""

    def __init__(self, world, envoy):
        self.world = world
        self.envoy = envoy
        self.is_open = True  # as the Envoy sees it
        self.was_accepted = False
        self.has_brought_orders = False
        self.to_director = world.director.life
        self.to_envoy = envoy.life
        self._arrivals = {}

    def carry(self, stream, receiver, deliver, message):
        """Call `deliver` later, or twice, or never. `receiver` is the scope of its life."""
        world = self.world
        network = self.world.network
        draw = world.random.random
        delays = network.delays
        now = world.now
        luck = draw()
        if luck < network.losses:
            return
        for _ in (1, 2) if 1 - luck < network.repeats else (1,):
            arrival = now + delays[int(draw() * len(delays))]
            if network.is_orderly:
                earliest = self._arrivals.get(stream, 0)
                arrival = self._arrivals[stream] = (
                    arrival if arrival > earliest else earliest + 1e-9
                )
            if arrival > network.quiet_at:
                network.quiet_at = arrival
            world.after(arrival - now, receiver, self._arrive, deliver, message)

    def _arrive(self, deliver, message):
        is_orderly = self.world.network.is_orderly
        if self.envoy.is_cut:
            if is_orderly:
                self.close(noticed=False)
        elif not is_orderly or (self.is_open and self.to_director):
            deliver(self, message)

    def close(self, noticed=True):
        """Unless it has `noticed`, the Director goes on talking to nobody."""
        self.is_open = False
        if noticed and self.to_director:
            self.world.director.closed(self)
