"""The real Director's `Hub`, with its core and its recorder, on a simulated machine.

So the order in which it commits and acts is the real one. What is simulated is all around it: the
clock, the journal, the Aggregators, and the calls by which users and sites reach it.
"""

from functools import partial, wraps

from convoyfl.director.hub import Hub
from convoyfl.node.settings import DirectorSettings
from convoyfl.protocol.jobs import PrivateSource
from convoyfl.protocol.messages import Resumption
from simulation.aggregators import Aggregators
from simulation.journal import Ignored, Journal
from simulation.network import new_scope
from simulation.process import Process

_SETTINGS = DirectorSettings()
_PRIVATE = PrivateSource()


class Crashed(BaseException):
    """Leaves the Hub's code in the middle of a decision. No handler of its own catches this."""


def _until_a_crash(method):
    """A call that a crash cuts short returns None, and nothing more of it happens."""

    @wraps(method)
    def call(*arguments, **keywords):
        try:
            return method(*arguments, **keywords)
        except Crashed:
            return None

    return call


class HubInVirtualTime(Hub):
    def __init__(self, world, journal):
        self._world = world
        super().__init__(journal, Ignored(), _SETTINGS, _PRIVATE)

    def now(self):
        return self._world.now

    def _commit_soon(self):
        """The next tick commits. That is later than the real timer, so more crashes fall before."""


class Director(Process):
    def __init__(self, world):
        self.journal = Journal(self)
        super().__init__(world)

    @property
    def records(self):
        return self.journal.records

    @_until_a_crash
    def start(self):
        self.life = new_scope()
        self.disk = self.journal.runs
        self.sessions = {}
        self.hub = HubInVirtualTime(self.world, self.journal)
        self.hub.aggregators = Aggregators(self)
        self.hub.recorder.observers.append(self.journal.observe)
        self.core = self.hub.core
        self.workers = self.hub.aggregators.workers
        self.world.after(self.world.tick, self.life, self._tick)
        self.hub.recover()

    def crash(self):
        super().crash()
        self.journal.lose_what_is_uncommitted()
        for worker in self.workers.values():
            worker.life.clear()

    def may_crash_here(self):
        """Called before each commit, and before each action that follows one."""
        if self.is_doomed and self.meets_doom():
            raise Crashed

    def stored(self, run):
        return self.journal.run(run)

    def copy_folder(self):
        return self.journal.copy()

    def restore_folder(self, copy):
        self.crash()
        self.journal.restore(copy)
        self.start()

    @_until_a_crash
    def commit(self):
        if self.core:
            self.hub.commit()

    @_until_a_crash
    def _tick(self):
        self.world.after(self.world.tick, self.life, self._tick)
        self.core.tick(self.world.now)
        self._act_durably()

    def _act_durably(self):
        self.hub.act()
        self.hub.commit()

    @_until_a_crash
    def replied(self, state, reply):
        self.hub.aggregator_replied(state, reply)

    @_until_a_crash
    def storage_failed(self, run, error):
        self.hub.storage_failed(run, error)

    # Users. A call that a crash cuts short is not acknowledged.

    @_until_a_crash
    def submit(self, submission):
        self.hub.recorder.admit(submission.run, submission.experiment)
        self.core.submit(submission, "user", 0, self.world.now)
        self._act_durably()
        self.world.invariants.acknowledged(submission.run, generation=1)

    @_until_a_crash
    def stop(self, run):
        self.core.stop(run, "user", self.world.now)
        self._act_durably()
        self.world.invariants.acknowledged(run, status="stopped")

    @_until_a_crash
    def resume(self, run, **changes):
        self.hub.commit()
        state = self.stored(run)
        request = Resumption(run, "token", **changes)
        generation = state.generation + 1
        self.world.invariants.resuming(state, request)
        self.core.resume(state, request, "", self.world.now)
        self.hub.recorder.admit(run, request.experiment)
        self._act_durably()
        self.world.invariants.acknowledged(run, generation=generation)

    @_until_a_crash
    def skip(self, run, site):
        self.core.skip(run, site, "user", self.world.now)
        self._act_durably()

    @_until_a_crash
    def delete(self, run):
        self.hub.commit()
        state = self.stored(run)
        self.hub.recorder.delete(state)
        self.world.invariants.deleted(run)
        self.core.deleted(state)
        self.hub.act()

    # Sites

    @_until_a_crash
    def take_result(self, connection, result):
        self.core.result(connection.envoy.name, result, self.world.now)
        self.hub.act()

    @_until_a_crash
    def take_heartbeat(self, connection, beat):
        site = connection.envoy.name
        if self.sessions.get(site) is not connection:
            if connection.was_accepted:
                return  # a newer one has replaced it
            self._accept(site, connection)
        settled = [each for run in beat.unsettled if (each := self.journal.settlement(run, site))]
        self.core.heartbeat(site, beat, self.world.now, settled)
        self.hub.act()

    def closed(self, connection):
        site = connection.envoy.name
        if self.sessions.get(site) is connection:
            del self.sessions[site]
            del self.hub.outboxes[site]
            self.core.disconnected(site)

    def _accept(self, site, connection):
        if site in self.sessions:
            self.sessions[site].close()
        connection.was_accepted = True
        self.sessions[site] = connection
        self.hub.outboxes[site] = partial(self._send, connection)

    def _send(self, connection, orders):
        self.may_crash_here()
        self.world.invariants.sending(orders)
        connection.carry("orders", connection.to_envoy, connection.envoy.ordered, orders)
