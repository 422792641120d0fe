"""Shells for the cores, in virtual time. They record and act in the order that the real ones do."""

import heapq
import itertools
import random

import msgspec

from convoyfl.core import envoy as site
from convoyfl.core.director import DirectorCore
from convoyfl.core.state import Dismiss, Drive, Record, RunState, Save, Send
from convoyfl.jobs import Cursor, Failed, FanOut, StepDone, TaskDone
from convoyfl.messages import (
    ENDED,
    Blob,
    Bundle,
    Experiment,
    Heartbeat,
    OwnState,
    Packed,
    Resumption,
    Rules,
    Settlement,
    Stance,
    Submission,
    encode,
    heartbeat_period,
)

BUNDLE = Bundle([], "flow", "Flow")


def packed(value):
    return Packed(Blob("0" * 32, 0, encode(value)), [])


def unpacked(state):
    return msgspec.msgpack.decode(state.skeleton.data)


def own(value):
    return OwnState(packed(value), [], [], {})


class World:
    """A site's own state is the list of its tasks, and the aggregator's the list of its joins.

    `outcome(site, task)` gives the seconds that a task takes, and a `Failed` or None.
    """

    def __init__(self, sites, seed=0, tick=0.1):
        self.random = random.Random(seed)
        self.now = 0.0
        self.tick = tick
        self.outcome = lambda name, task: (1, None)
        self.step_outcome = lambda run: (0, None)
        self.latency = lambda: 0.001
        self.repeats = 0.0
        self.watcher = Watcher()
        self.rounds, self.required = {}, {}
        self._agenda, self._order = [], itertools.count()
        self.director = Director(self)
        self.envoys = {name: Envoy(self, name) for name in sites}

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), action, arguments))

    def advance(self, seconds, done=lambda: False):
        end = self.now + seconds
        while self._agenda and self._agenda[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)
            if done():
                return True
        self.now = end
        return False

    def submit(self, run, sites=None, rounds=1, required=(), **rules):
        self.rounds[run], self.required[run] = rounds, list(required)
        experiment = Experiment(BUNDLE, list(sites or self.envoys), Rules(**rules), "")
        self.director.core.submit(
            Submission(run, experiment, packed([]), None), "user", 0, self.now
        )
        self.director.act()
        self.director.commit()

    def state(self, run):
        return self.director.core.find(run) or self.director.stored(run)

    def joins(self, run):
        return ["".join(join) for join in unpacked(self.state(run).checkpoint)]

    def failures(self, run):
        self.director.commit()
        found = (event.failure for each, event in self.director.events if each == run)
        return [(failure.origin, failure.kind, failure.round) for failure in found if failure]


class Watcher:
    def committed(self, before, after): ...

    def joining(self, state, job): ...

    def running(self, envoy, task, history): ...


class Process:
    """Whatever it has planned dies with it."""

    def __init__(self, world):
        self.world, self.life, self.core = world, 0, None

    def after(self, seconds, action, *arguments):
        life = self.life
        self.world.after(seconds, lambda: self.life == life and action(*arguments))

    def crash(self):
        self.life, self.core = self.life + 1, None


class Connection:
    """Ordered while it lasts, as a stream is. Whatever is under way when it breaks is lost."""

    def __init__(self, envoy):
        self.envoy, self.world = envoy, envoy.world
        self._director_life, self._arrivals = envoy.world.director.life, {}

    @property
    def is_open(self):
        return self._director_life == self.world.director.life

    def carry(self, stream, deliver, message):
        world = self.world
        for _ in range(2 if world.random.random() < world.repeats else 1):
            arrival = max(self._arrivals.get(stream, 0), world.now + world.latency())
            self._arrivals[stream] = arrival + 1e-9
            world.after(arrival - world.now, self._arrive, deliver, message)

    def _arrive(self, deliver, message):
        if self.envoy.is_cut:
            self.close()
        elif self.is_open:
            deliver(self, message)

    def close(self):
        self._director_life = None
        self.world.director.closed(self)


class Director(Process):
    def __init__(self, world):
        super().__init__(world)
        self.disk, self.events = {}, []
        self.start()

    def start(self):
        self.core = DirectorCore(self.world.now)
        self.connections, self.workers, self._unsaved, self._unwritten = {}, {}, {}, []
        states = map(self.stored, self.disk)
        self.core.recover([state for state in states if state.status not in ENDED], self.world.now)
        self.act()
        self.after(self.world.tick, self._tick)

    def stored(self, run):
        return msgspec.msgpack.decode(self.disk[run], type=RunState)

    def commit(self):
        for run, state in self._unsaved.items():
            self.world.watcher.committed(self.stored(run) if run in self.disk else None, state)
            self.disk[run] = encode(state)
        self.events += self._unwritten
        self._unsaved, self._unwritten = {}, []

    def act(self):
        actions = []
        for command in self.core.take_commands():
            if isinstance(command, Save):
                self._unsaved[command.run.id] = command.run
            elif isinstance(command, Record):
                self._unwritten.append((command.run, command.event))
            else:
                actions.append(command)
        if actions:
            self.commit()
        for action in actions:
            if isinstance(action, Send) and (connection := self.connections.get(action.site)):
                connection.carry("orders", connection.envoy.ordered, action.orders)
            elif isinstance(action, Drive):
                self._drive(action.run, action.job)
            elif isinstance(action, Dismiss):
                self.workers.pop(action.run.id, None)

    def stop(self, run):
        self.core.stop(run, "user", self.world.now)
        self.act()

    def resume(self, run, redo=False):
        self.commit()
        state = self.stored(run)
        self.disk[run] = self.disk.pop(run)  # to the end of the queue
        self.core.resume(state, Resumption(run, "token", redo=redo), "", self.world.now)
        self.act()
        self.commit()

    def received(self, connection, message):
        name, now, settled = connection.envoy.name, self.world.now, None
        if not isinstance(message, Heartbeat):
            self.core.result(name, message, now)
            self.act()
            return
        if self.connections.get(name) is not connection:
            if name in self.connections:
                self.connections[name].close()
            self.connections[name] = connection
            states = map(self.stored, message.unsettled)
            settled = [
                Settlement(s.id, s.members[name].base) for s in states if s.status == "completed"
            ]
        self.core.heartbeat(name, message, now, settled)
        self.act()

    def closed(self, connection):
        if self.core and self.connections.get(connection.envoy.name) is connection:
            del self.connections[connection.envoy.name]
            self.core.disconnected(connection.envoy.name)

    def _tick(self):
        self.core.tick(self.world.now)
        self.act()
        self.commit()
        self.after(self.world.tick, self._tick)

    def _drive(self, state, job):
        if job.inputs is not None:
            self.world.watcher.joining(state, job)
        worker = self.workers.setdefault(state.id, unpacked(state.own.graph) if state.own else [])
        seconds, failed = self.world.step_outcome(state.id)
        self.after(seconds, self._step, state, job, worker, failed)

    def _step(self, state, job, joins, failed):
        if self.workers.get(state.id) is not joins:
            return
        if job.inputs is not None:
            joins.append({each.site: unpacked(each.state) for each in job.inputs})
        cursor, fan_out = Cursor(None), None
        if len(joins) < self.world.rounds[state.id]:
            cursor = Cursor("train", "sites")
            fan_out = FanOut(state.sites, self.world.required[state.id], packed(len(joins)))
        reply = failed or StepDone("step", cursor, packed(joins), [], own(joins), fan_out)
        self.core.aggregator_replied(state.id, reply, self.world.now)
        self.act()


class Envoy(Process):
    def __init__(self, world, name):
        super().__init__(world)
        self.name, self.disk, self.is_cut, self.started = name, {}, False, []
        self.start()

    def start(self):
        holdings = [msgspec.msgpack.decode(row, type=site.Holding) for row in self.disk.values()]
        self.core = site.EnvoyCore(
            self.name, str(self.life), [h for h in holdings if not h.settled]
        )
        self.connection = self.worker = self._transfer = None
        self._lost_after, self._timer = 30, 0
        self._beat()

    def crash(self):
        super().crash()
        self.worker = None
        if self.connection:
            self.connection.close()

    def ordered(self, connection, orders):
        if orders.lost_after != self._lost_after:
            self._lost_after = orders.lost_after
            self._beat()
        self.core.ordered(orders)
        self._act()

    def _beat(self, timer=None):
        if timer not in (None, self._timer):
            return
        first = not (self.connection and self.connection.is_open)
        if first and self.world.director.core and not self.is_cut:
            self.connection = Connection(self)
        self._send("heartbeats", self.core.heartbeat(first))
        self._timer += 1
        self.after(heartbeat_period(self._lost_after), self._beat, self._timer)

    def _send(self, stream, message):
        if self.connection and self.connection.is_open:
            self.connection.carry(stream, self.world.director.received, message)

    def _later(self, seconds, still_wanted, event, *arguments):
        def happen():
            if still_wanted():
                event(*arguments)
                self._act()

        self.after(seconds, happen)

    def _act(self):
        core, world = self.core, self.world
        for command in core.take_commands():
            match command:
                case "beat":
                    self._beat()
                case "stop_worker":
                    self.worker = None
                case "stop_transfers":
                    self._transfer = None
                case site.Review(invitation):
                    self._later(
                        world.latency(), lambda: True, core.reviewed, Stance(invitation, "willing")
                    )
                case site.FetchTask(task):
                    mine = self._transfer = object()
                    self._later(
                        world.latency(), lambda t=mine: self._transfer is t, core.fetched, task.id
                    )
                case site.StartWorker(state):
                    mine = self.worker = unpacked(state.graph) if state else []
                    self._later(world.latency(), lambda w=mine: self.worker is w, core.worker_ready)
                case site.RunTask(_, task):
                    self._run(task)
                case site.Keep(holding) | site.Tidy(holding):
                    self.disk[holding.run] = encode(holding)
                case site.Deliver(result):
                    self._send("results", result)

    def _run(self, task):
        history = self.worker
        self.world.watcher.running(self, task, list(history))
        self.started.append(task.id)
        history.append(list(msgspec.structs.astuple(task.id)))
        seconds, failed = self.world.outcome(self.name, task.id)
        done = TaskDone("join", packed(history), own(history), [], seconds, {})
        event = self.core.worker_failed if failed else self.core.worker_finished
        self._later(seconds, lambda: self.worker is history, event, failed or done)


RAISED = Failed("exception", "train", "ValueError")
CRASHED = Failed("crash", "train", "SIGSEGV", retry=True)
