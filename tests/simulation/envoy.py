"""A shell for an Envoy's core. It records and acts in the order that the real one does."""

from dataclasses import dataclass

import msgspec

from convoyfl.core.envoy import site as core
from convoyfl.core.envoy.holding import Holding, Safeguards
from convoyfl.protocol.jobs import TaskDone
from convoyfl.protocol.messages import Consent, TaskId, encode, heartbeat_period
from simulation.network import Connection, new_scope
from simulation.process import Process

_decode = msgspec.msgpack.Decoder(Holding).decode


@dataclass(slots=True, eq=False)
class Memory:
    """A site's state, and also what it hands on. Two runs of one task leave unequal ones."""

    task: TaskId
    given: tuple
    before: "Memory | None"
    released: str | None  # as the worker was told

    @property
    def fingerprint(self):
        return repr(self.given)


class Envoy(Process):
    def __init__(self, world, name):
        self.name, self.is_cut, self.started, self._starts = name, False, [], 0
        self.answer = ("willing", "")  # its operator's
        super().__init__(world)

    def start(self):
        self._starts += 1
        holdings = list(map(_decode, self.disk.values()))
        self.core = core.EnvoyCore(self.name, str(self._starts), holdings, Safeguards())
        self.life, self.connection = new_scope(), None
        self.worker, self._transfers, self._timer = [], [], []  # scopes, none of them open
        self._memory, self._lost_after = None, 30
        self.beat()

    def crash(self):
        super().crash()
        for scope in (self.worker, self._transfers, self._timer):
            scope.clear()
        if self.connection:
            self.connection.close(noticed=not self.is_cut)

    def stored(self, run):
        return _decode(self.disk[run])

    def decide(self, answer, reason=""):
        self.answer = answer, reason
        if self.core and self.core.assignment:
            self._review(self.core.assignment)

    def worker_died(self, failed):
        if self.worker:
            self._tell(self.core.worker_failed, failed)

    def ordered(self, connection, orders):
        connection.has_brought_orders = True
        self.core.ordered(orders)
        new_pace, self._lost_after = orders.lost_after != self._lost_after, orders.lost_after
        self._act(new_pace)

    def beat(self):
        world, connection = self.world, self.connection
        first = not (connection and connection.is_open and connection.to_director)
        if first:
            reachable = world.director.core and not self.is_cut
            connection = self.connection = Connection(world, self) if reachable else None
        if connection:
            beat = self.core.heartbeat(first)
            connection.carry("beats", connection.to_director, world.director.take_heartbeat, beat)
        self._timer.clear()
        self._timer = new_scope()
        world.after(heartbeat_period(self._lost_after), self._timer, self.beat)

    def _tell(self, event, *arguments):
        event(*arguments)
        self._act()

    def _act(self, beat=False):
        for command in self.core.take_commands():
            if self.is_doomed and self.meets_doom():
                return
            if type(command) is not str:
                if _EFFECTS[type(command)](self, command) is False:
                    self._act(beat)
                    return
            elif command == "beat":
                beat = True
            else:
                (self.worker if command == "stop_worker" else self._transfers).clear()
        if beat:
            self.beat()

    def _review(self, assignment):
        def judge():
            self._tell(self.core.reviewed, Consent(assignment, *self.answer))

        self.world.after(self.world.delay(), self.life, judge)

    def _fetch(self, command):
        if command.task.id.round % 2:  # the real one commits here only if it has files to drop
            self._write(command.holding)
        world, self._transfers = self.world, self._transfers or new_scope()
        event = self.core.fetched, command.task.id, world.mishap()
        world.after(world.delay(), self._transfers, self._tell, *event)

    def _start_worker(self, command):
        world = self.world
        assert not self.worker, "a site has two workers"
        self.worker, self._memory = new_scope(), command.own and world.unpack(command.own.graph)
        failed = world.mishap()
        event = (self.core.worker_failed, failed) if failed else (self.core.worker_ready,)
        world.after(world.delay(), self.worker, self._tell, *event)

    def _run(self, command):
        world, task = self.world, command.task
        world.invariants.running(self, task.id, self._memory, command.released)
        self.started.append(task.id)
        self._memory = Memory(task.id, world.unpack(task.state), self._memory, command.released)
        seconds, failed = world.outcome(self.name, task.id)
        if failed:
            world.after(seconds, self.worker, self.worker_died, failed)
        else:
            own = world.own(self._memory)
            done = TaskDone("join", own.graph, own, [], seconds, {}, [], self._memory.fingerprint)
            world.after(seconds, self.worker, self._tell, self.core.worker_finished, done)

    def _keep(self, command):
        """False if a result that was about to be delivered has been replaced by a failure."""
        if failed := self.world.mishap():
            return not self.core.not_kept(failed, command.holding.run)
        self._write(command.holding)
        return True

    def _write(self, holding):
        self.disk[holding.run] = encode(holding)
        self.world.invariants.kept(self.name, holding)

    def _deliver(self, command):
        assert self.core.is_willing(), "a result leaves a site that has not agreed"
        if command.result.state:
            self.world.invariants.leaving(self.name, self.world.unpack(command.result.state))
        if (connection := self.connection) and connection.is_open and connection.has_brought_orders:
            take = self.world.director.take_result
            connection.carry("results", connection.to_director, take, command.result)


_EFFECTS = {
    core.Review: lambda envoy, command: envoy._review(command.assignment),
    core.FetchTask: Envoy._fetch,
    core.StartWorker: Envoy._start_worker,
    core.RunTask: Envoy._run,
    core.Keep: Envoy._keep,
    core.Tidy: lambda envoy, command: envoy._write(command.holding),
    core.Deliver: Envoy._deliver,
    core.Complain: lambda envoy, command: envoy.world.invariants.refused(command.failed.text),
}
