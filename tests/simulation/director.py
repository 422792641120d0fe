"""A shell for the Director's core. It records and acts in the order that the real one does."""

from typing import NamedTuple

import msgspec

from convoyfl.core.director.scheduler import DirectorCore
from convoyfl.core.director.state import Drive, Record, RunState, Save, Send
from convoyfl.core.past import Recollection, with_past
from convoyfl.protocol.jobs import Cursor, FanOut, StepDone
from convoyfl.protocol.messages import ENDED, Resumption, Settlement, encode
from simulation.network import new_scope
from simulation.process import Process

_decode = msgspec.msgpack.Decoder(RunState).decode
_TO_SITES, _PAUSE, _END = Cursor("train", "sites"), Cursor("pause"), Cursor(None)


class Memory(NamedTuple):
    """The aggregator's state."""

    joins: tuple = ()  # for each round, what each counted site handed on
    updates: tuple = ()


class Aggregator:
    def __init__(self, memory):
        self.memory, self.life = memory, new_scope()


class Director(Process):
    def __init__(self, world):
        self.records = []
        self._completed = {}  # decoded once, since every site may ask about these
        self.recollections = {}  # these two outlive a crash, as `disk` does
        self.deletions = {}
        self._lives = 0
        super().__init__(world)

    def start(self):
        self._lives += 1
        self.core, self.life = DirectorCore(self.world.now), new_scope()
        self.sessions, self.workers, self._unsaved, self._unwritten = {}, {}, {}, []
        states = [self.stored(run) for run in self.disk if run not in self._completed]
        self.core.recover([state for state in states if state.status not in ENDED], self.world.now)
        self.world.after(self.world.tick, self.life, self._tick)
        self.act()

    def crash(self):
        super().crash()
        for worker in self.workers.values():
            worker.life.clear()

    def stored(self, run):
        return self._completed.get(run) or _decode(self.disk[run])

    def copy_folder(self):
        return dict(self.disk), dict(self.recollections), dict(self.deletions)

    def restore_folder(self, copy):
        self.crash()
        self.disk, self.recollections, self.deletions = map(dict, copy)
        states = map(_decode, self.disk.values())
        self._completed = {state.id: state for state in states if state.status == "completed"}
        self.start()

    def recall(self, run):
        return self.recollections.get(run) or Recollection()

    def commit(self):
        """Returns whether the Director is still alive."""
        if self._unsaved or self._unwritten:
            if self.is_doomed and self.meets_doom():
                return False
            for run, state in self._unsaved.items():
                if run in self.disk and state.generation > self.world.invariants.generation(run):
                    del self.disk[run]  # a resumed run goes to the end of the queue
                self.disk[run] = encode(state)
                self.recollections[run] = self.recall(run).after_saving(state, self._lives)
                if state.status == "completed":
                    self._completed[run] = state
            self.world.invariants.committed(self._unsaved, self._unwritten)
            self.records += self._unwritten
            self._unsaved, self._unwritten = {}, []
        return True

    def act(self):
        actions = []
        for command in self.core.take_commands():
            kind = type(command)
            if kind is Save:
                self._unsaved[command.run.id] = command.run
            elif kind is Record:
                self._unwritten.append(command)
            else:
                actions.append(command)
        if actions and not self.commit():
            return
        for action in actions:
            if self.is_doomed and self.meets_doom():
                return
            kind = type(action)
            if kind is Send:
                if session := self.sessions.get(action.site):
                    orders = with_past(action.orders, action.site, self.recall)
                    session.carry("orders", session.to_envoy, session.envoy.ordered, orders)
            elif kind is Drive:
                self._drive(action.run, action.job)
            elif worker := self.workers.pop(action.run.id, None):
                worker.life.clear()

    def _tick(self):
        self.world.after(self.world.tick, self.life, self._tick)
        self.core.tick(self.world.now)
        self._act_durably()

    def _act_durably(self):
        self.act()
        return self.core is not None and self.commit()

    # Users. A call that a crash cuts short is not acknowledged.

    def submit(self, submission):
        self.core.submit(submission, "user", 0, self.world.now)
        if self._act_durably():
            self.world.invariants.acknowledged(submission.run, generation=1)

    def stop(self, run):
        self.core.stop(run, "user", self.world.now)
        if self._act_durably():
            self.world.invariants.acknowledged(run, status="stopped")

    def resume(self, run, **changes):
        if not self.commit():
            return
        state, request = self.stored(run), Resumption(run, "token", **changes)
        generation = state.generation + 1
        self.world.invariants.resuming(state, request)
        self.core.resume(state, request, "", self.world.now)
        if self._act_durably():
            self.world.invariants.acknowledged(run, generation=generation)

    def skip(self, run, site):
        self.core.skip(run, site, "user", self.world.now)
        self._act_durably()

    def delete(self, run):
        if self.commit():
            state = self.stored(run)
            del self.disk[run]
            self.deletions[run] = state
            self._completed.pop(run, None)
            self.world.invariants.deleted(run)
            self.core.deleted(state)
            self.act()

    # Sites

    def take_result(self, connection, result):
        self.core.result(connection.envoy.name, result, self.world.now)
        self.act()

    def take_heartbeat(self, connection, beat):
        site = connection.envoy.name
        if self.sessions.get(site) is not connection:
            if connection.was_accepted:
                return
            if site in self.sessions:
                self.sessions[site].close()
            self.sessions[site], connection.was_accepted = connection, True
        settled = self._settled(site, beat.unsettled) if beat.unsettled else None
        self.core.heartbeat(site, beat, self.world.now, settled)
        self.act()

    def closed(self, connection):
        if self.sessions.get(connection.envoy.name) is connection:
            del self.sessions[connection.envoy.name]
            self.core.disconnected(connection.envoy.name)

    def _settled(self, site, runs):
        over = (self._completed.get(run) or self.deletions.get(run) for run in runs)
        return [
            Settlement(state.id, state.members[site].base if site in state.members else None)
            for state in over
            if state
        ]

    # Aggregators

    def replied(self, run, reply):
        self.core.aggregator_replied(run, reply, self.world.now)
        self.act()

    def _drive(self, state, job):
        world = self.world
        world.invariants.stepping(state, job)
        if state.id not in self.workers:
            memory = world.unpack(state.own.graph if state.own else job.initial)
            self.workers[state.id] = Aggregator(memory)
        worker, (seconds, failed) = self.workers[state.id], world.step_outcome(state.id)
        if failed:
            world.after(seconds, worker.life, self.replied, state.id, failed)
        else:
            world.after(seconds, worker.life, self._step, state, job, worker)

    def _step(self, state, job, worker):
        world, flow, (joins, updates) = self.world, self.world.flows[state.id], worker.memory
        if job.revise:
            cursor, updates = job.cursor, (*updates, *map(world.unpack, job.updates))
        else:
            if job.inputs is not None:
                joins += ({each.site: world.unpack(each.state) for each in job.inputs},)
            cursor = _TO_SITES if len(joins) < flow.rounds else _END
            cursor = _PAUSE if flow.pauses and job.inputs is not None else cursor
        worker.memory, fan_out = Memory(joins, updates), None
        if cursor.foreach:
            sites = state.sites
            if flow.samples:
                sites = [site for site in sites if world.random.random() < 0.7] or sites
            required = [site for site in sites if site in flow.required]
            fan_out = FanOut(sites, required, world.pack((len(joins), updates, state.site_code)))
        own = world.own(worker.memory)
        self.replied(state.id, StepDone("step", cursor, own.graph, [], own, fan_out))
