"""Simulated Aggregators, which run a flow that only remembers what it has joined."""

from typing import NamedTuple

from convoyfl.protocol.jobs import Cursor, FanOut, StepDone
from simulation.network import new_scope

_TO_SITES = Cursor("train", "sites")
_PAUSE = Cursor("pause")
_END = Cursor(None)


class Memory(NamedTuple):
    """The aggregator's state."""

    joins: tuple = ()  # for each round, what each counted site handed on
    updates: tuple = ()


class Worker:
    def __init__(self, run, memory):
        self.run = run
        self.memory = memory
        self.life = new_scope()


class Aggregators:
    """Takes the place of the Hub's own `Aggregators`."""

    def __init__(self, director):
        self.workers = {}
        self._director = director
        self._world = director.world

    def drive(self, state, job):
        world = self._world
        director = self._director
        director.may_crash_here()
        world.invariants.stepping(state, job)
        if state.id not in self.workers:
            memory = world.unpack(state.own.graph if state.own else job.initial)
            self.workers[state.id] = Worker(state, memory)
        worker = self.workers[state.id]
        seconds, failed = world.step_outcome(state.id)
        if failed:
            world.after(seconds, worker.life, director.replied, state, failed)
        else:
            world.after(seconds, worker.life, self._step, state, job, worker)

    def dismiss(self, run):
        self._director.may_crash_here()
        if worker := self.workers.pop(run, None):
            worker.life.clear()

    def when_gone(self, run, work):
        """That is when files are tidied, and there are none."""

    def _step(self, state, job, worker):
        world = self._world
        flow = world.flows[state.id]
        joins, updates = worker.memory
        if job.revise:
            updates += tuple(map(world.unpack, job.updates))
            cursor = job.cursor
        else:
            is_join = job.inputs is not None
            if is_join:
                joins += ({each.site: world.unpack(each.state) for each in job.inputs},)
            if is_join and flow.pauses:
                cursor = _PAUSE
            else:
                cursor = _TO_SITES if len(joins) < flow.rounds else _END
        worker.memory = Memory(joins, updates)
        fan_out = self._fan_out(state, flow, worker.memory) if cursor.foreach else None
        own = world.own(worker.memory)
        self._director.replied(state, StepDone("step", cursor, own.graph, [], own, fan_out))

    def _fan_out(self, state, flow, memory):
        sites = state.sites
        if flow.samples:
            sites = [site for site in sites if self._world.random.random() < 0.7] or sites
        required = [site for site in sites if site in flow.required]
        broadcast = self._world.pack((len(memory.joins), memory.updates, state.site_code))
        return FanOut(sites, required, broadcast)
