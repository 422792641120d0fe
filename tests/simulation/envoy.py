"""A shell for an Envoy's core. It records and acts in the order that the real one does."""

from dataclasses import dataclass

import msgspec

from convoyfl.core.envoy import commands
from convoyfl.core.envoy.holding import Holding, Safeguards
from convoyfl.core.envoy.site import EnvoyCore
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
    """A site: its Envoy, its worker and its operator."""

    def __init__(self, world, name):
        self.name = name
        self.is_cut = False  # off from the network
        self.started = []  # every task that a worker here has begun
        self.answer = ("willing", "")  # its operator's, with the reason
        self._starts = 0
        super().__init__(world)

    def start(self):
        self._starts += 1
        holdings = list(map(_decode, self.disk.values()))
        self.core = EnvoyCore(self.name, str(self._starts), holdings, Safeguards())
        self.connection = None
        self.life = new_scope()
        # Scopes too, but closed for as long as nothing of their kind is planned.
        self.worker = []
        self._transfers = []
        self._timer = []
        self._memory = None  # the worker's
        self._lost_after = 30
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
        has_new_pace = orders.lost_after != self._lost_after
        self._lost_after = orders.lost_after
        self._act(must_beat=has_new_pace)

    def beat(self):
        world = self.world
        connection = self.connection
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

    def _act(self, must_beat=False):
        for command in self.core.take_commands():
            if self.is_doomed and self.meets_doom():
                return
            match command:
                case commands.SendHeartbeat():
                    must_beat = True  # the real link, too, sends one after all the commands
                case commands.StopTransfers():
                    self._transfers.clear()
                case commands.Deliver(result):
                    self._deliver(result)
                case commands.Commit(holding):
                    if not self._commit(holding):
                        self._act(must_beat)
                        return
                case commands.FetchTask(holding, task):
                    self._fetch(holding, task)
                case commands.RunTask(task, released):
                    self._run(task, released)
                case commands.StartWorker(own):
                    self._start_worker(own)
                case commands.StopWorker():
                    self.worker.clear()
                case commands.Review(assignment):
                    self._review(assignment)
                case commands.Tidy(holding):
                    self._write(holding)
                case commands.RecordRefusal(failed):
                    self.world.invariants.refused(failed.text)
                case _:
                    raise NotImplementedError(command)
        if must_beat:
            self.beat()

    def _review(self, assignment):
        def judge():
            self._tell(self.core.reviewed, Consent(assignment, *self.answer))

        self.world.after(self.world.delay(), self.life, judge)

    def _fetch(self, holding, task):
        world = self.world
        if task.id.round % 2:  # the real one commits here only if it has files to drop
            self._write(holding)
        self._transfers = self._transfers or new_scope()
        failed = world.mishap()
        world.after(world.delay(), self._transfers, self._tell, self.core.fetched, task.id, failed)

    def _start_worker(self, own):
        world = self.world
        assert not self.worker, "a site has two workers"
        self.worker = new_scope()
        self._memory = own and world.unpack(own.graph)
        failed = world.mishap()
        event = (self.core.worker_failed, failed) if failed else (self.core.worker_ready,)
        world.after(world.delay(), self.worker, self._tell, *event)

    def _run(self, task, released):
        world = self.world
        world.invariants.running(self, task.id, self._memory, released)
        self.started.append(task.id)
        self._memory = Memory(task.id, world.unpack(task.state), self._memory, released)
        seconds, failed = world.outcome(self.name, task.id)
        if failed:
            world.after(seconds, self.worker, self.worker_died, failed)
        else:
            own = world.own(self._memory)
            done = TaskDone("join", own.graph, own, [], seconds, {}, [], self._memory.fingerprint)
            world.after(seconds, self.worker, self._tell, self.core.worker_finished, done)

    def _commit(self, holding):
        """False if a result that was about to be delivered has been replaced by a failure."""
        if failed := self.world.mishap():
            return not self.core.not_kept(failed, holding.run)
        self._write(holding)
        return True

    def _write(self, holding):
        self.disk[holding.run] = encode(holding)
        self.world.invariants.kept(self.name, holding)

    def _deliver(self, result):
        assert self.core.is_willing(), "a result leaves a site that has not agreed"
        if result.state:
            self.world.invariants.leaving(self.name, self.world.unpack(result.state))
        connection = self.connection
        if connection and connection.is_open and connection.has_brought_orders:
            take = self.world.director.take_result
            connection.carry("results", connection.to_director, take, result)
