"""The shell around the Director's core: it records each decision, and then acts on it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from convoyfl.core.director.scheduler import DirectorCore
from convoyfl.core.director.state import Dismiss, Drive, Record, RunState, Save, Send
from convoyfl.core.director.waits import describe
from convoyfl.core.past import with_past
from convoyfl.core.watchdog import AwakeClock
from convoyfl.director.files import RunFiles
from convoyfl.director.journal import DamagedRun, Journal
from convoyfl.director.ledger import Ledger
from convoyfl.errors import AGGREGATOR, Failure, StorageError
from convoyfl.node import background, crashpoints
from convoyfl.node.settings import DirectorSettings
from convoyfl.node.supervisor import environment
from convoyfl.node.supervisor.loop import Listener, supervise
from convoyfl.node.supervisor.process import Worker, WorkerPaths, supervision_failure
from convoyfl.node.supervisor.turns import Turns
from convoyfl.protocol.jobs import Advance, Failed, PrivateSource, Reply, Setup, StepDone
from convoyfl.protocol.messages import ENDED, Orders
from convoyfl.protocol.reports import Event, RunInfo
from convoyfl.text import bounded

log = logging.getLogger("convoyfl")

_TICK = 0.1  # for deadlines only: no round waits for a tick
_LAZY_COMMIT = 0.05  # for decisions that nothing depends on yet

Action = Send | Drive | Dismiss


class Hub:
    def __init__(
        self, journal: Journal, files: RunFiles, settings: DirectorSettings, private: PrivateSource
    ) -> None:
        self._clock = AwakeClock(time.monotonic(), longest_gap=3 * _TICK)
        self.core = DirectorCore(self.now(), 2 * settings.envoy_health_check_period)
        self.journal = journal
        self.files = files
        self.ledger = Ledger(journal, self.describe)
        self.outboxes: dict[str, Callable[[Orders], None]] = {}
        self.supervisors: dict[str, Turns] = {}  # until each has cleaned up
        self._settings = settings
        self._private = private
        self._supervising: dict[str, asyncio.Future[None]] = {}
        self._workers: dict[str, Worker] = {}
        self._lazy_commit: asyncio.TimerHandle | None = None

    def now(self) -> float:
        return self._clock.at(time.monotonic())

    def describe(self, state: RunState) -> RunInfo:
        return describe(self.core, state, self.now())

    def state_of(self, run: str) -> RunState | None:
        return self.core.find(run) or self.ledger.run(run)

    def recover(self) -> None:
        self.files.sweep_at_start(self.journal)
        self.journal.hold_reserve()
        runs = []
        for state in self.journal.runs_to_recover():
            if isinstance(state, DamagedRun) and state.failure:
                log.error(state.failure.error_traceback, extra={"run": state.id})
            else:
                self.note(state, "notice", "The Director restarted, and the run goes on.")
                runs.append(state)
        self.core.recover(runs, self.now())
        self.act()

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            self.core.tick(self.now())
            self.act()

    async def close(self) -> None:
        """Leaves the runs as they are in the journal, to go on after the next start."""
        self.commit()
        self.ledger.write_log()
        self._supervising.clear()
        await asyncio.gather(*(turns.cancel() for turns in self.supervisors.values()))

    def note(self, state: RunState, kind: str, text: str, site: str = AGGREGATOR) -> None:
        self.ledger.record(Record(state.id, Event(kind, state.current_round, text, site)))
        self._commit_soon()

    def storage_failed(self, run: str, error: Exception) -> None:
        self.journal.spend_reserve()
        if state := self.core.find(run):
            self._fail_on_storage(state, error)
            self.act()

    def site_call_failed(self, site: str, text: str) -> None:
        """An error of our own. The site would call again for ever, while its run looked well."""
        if run := self.core.run_of(site):
            failure = Failure(AGGREGATOR, "crash", None, run.state.current_round, text)
            self.core.fail(run.state.id, failure, self.now())
            self.act()

    def _fail_on_storage(self, state: RunState, error: Exception) -> None:
        failure = Failure(AGGREGATOR, "storage", None, state.current_round, str(error))
        self.core.fail(state.id, failure, self.now())

    @background.vital()  # commands that were taken from the core and then lost would hang the run
    def act(self, stepped: RunState | None = None) -> None:
        """Carry out the core's commands. `stepped` is a run whose Aggregator has just gone idle."""
        actions = self._record_commands()
        if not actions and not stepped:
            self._commit_soon()
            return
        # Committed first: a site drops its older states, and we our older files, on these orders.
        if error := self._try_commit():
            actions = self._fail_unsaved_runs(error, actions)
        elif stepped:
            self.files.after_step(stepped)
        self._carry_out(actions)

    @background.vital()
    def commit(self) -> None:
        if self.ledger.is_behind and (error := self._try_commit()):
            self._carry_out(self._fail_unsaved_runs(error, []))

    def send(self, site: str, orders: Orders) -> None:
        if outbox := self.outboxes.get(site):
            outbox(with_past(orders, site, self.ledger.recollection))

    def _carry_out(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, Send):
                self.send(action.site, action.orders)
            elif isinstance(action, Drive):
                self._drive(action.run, action.job)
            else:
                self._dismiss(action.run)

    def _record_commands(self) -> list[Action]:
        actions: list[Action] = []
        for command in self.core.take_commands():
            if isinstance(command, Save):
                self.ledger.unsaved[command.run.id] = command.run
            elif isinstance(command, Record):
                self.ledger.record(command)
            else:
                actions.append(command)
        return actions

    def _try_commit(self) -> StorageError | None:
        if self._lazy_commit:
            self._lazy_commit.cancel()
            self._lazy_commit = None
        try:
            self.ledger.commit()
        except StorageError as error:
            return error
        return None

    def _commit_soon(self) -> None:
        if self.ledger.is_behind and self._lazy_commit is None:
            self._lazy_commit = asyncio.get_running_loop().call_later(_LAZY_COMMIT, self.commit)

    def _fail_unsaved_runs(self, error: StorageError, actions: list[Action]) -> list[Action]:
        """End the runs whose decisions could not be recorded. Returns what is still safe to do."""
        self.journal.spend_reserve()
        while live := [state for run in self.ledger.unsaved if (state := self.core.find(run))]:
            for state in live:
                self._fail_on_storage(state, error)
            actions = actions + self._record_commands()
        recorded = self._try_commit() is None

        def is_safe(action: Action) -> bool:
            if not isinstance(action, Send):
                return isinstance(action, Dismiss) or action.run.id in self.core.active
            task = action.orders.task
            return (not task or task.run in self.core.active) and (
                recorded or not action.orders.settled
            )

        return list(filter(is_safe, actions))

    # The Aggregators

    def _drive(self, state: RunState, job: Advance) -> None:
        if crashpoints.RESTARTS_WORKERS:
            self._dismiss(state)
        if worker := self._workers.get(state.id):
            worker.send(job)
        else:
            self._supervising[state.id] = self._follow_with(
                state.id, lambda: self._supervise(state, job)
            )

    def _dismiss(self, state: RunState) -> None:
        self._workers.pop(state.id, None)
        if task := self._supervising.pop(state.id, None):
            task.cancel()
        if state.status in ENDED:
            self._follow_with(state.id, lambda: self._tidy(state.id))

    def _follow_with(self, run: str, work: Callable[[], Awaitable[None]]) -> asyncio.Future[None]:
        """A run has one coroutine at a time, so two workers never share its folder."""
        if run not in self.supervisors:
            self.supervisors[run] = Turns(on_idle=lambda: self.supervisors.pop(run))
        return self.supervisors[run].add(work)

    async def _tidy(self, run: str) -> None:
        try:
            state = self.state_of(run)
            if state and state.status in ENDED and run not in self.ledger.unsaved:
                self.files.tidy(state)
                self.journal.hold_reserve()
        except (StorageError, OSError) as error:
            log.warning(f"The run's folder could not be tidied: {error}", extra={"run": run})

    async def _supervise(self, state: RunState, job: Advance) -> None:
        try:
            failed = await self._run_aggregator(state, job)
        except Exception as error:
            failed = supervision_failure(error)
        self._replied(state, failed)

    async def _run_aggregator(self, state: RunState, job: Advance) -> Failed:
        experiment, blobs = self.ledger.experiment(state.id), self.files.blobs(state.id)
        found = await environment.prepare(
            experiment.bundle,
            "the Director",
            self._settings.install_requirements,
            self.files.root / "environments",
        )
        for notice in found.notices:
            self.note(state, "notice", notice)
        if found.problem and found.cannot_import:
            return Failed("exception", None, found.problem)
        setup = Setup(state.id, None, experiment, str(blobs.path), self._private, state.own)
        paths = WorkerPaths(self.files.root / "workers", self.files.work(state.id), found.python)

        def started(worker: Worker) -> None:
            self._workers[state.id] = worker
            worker.send(job)

        listener = Listener(
            on_start=started,
            on_output=lambda text: self.note(state, "output", text),
            on_notice=lambda text: self.note(state, "notice", bounded(text)),
            on_reply=lambda reply: self._replied(state, reply),
        )
        return await supervise(setup, paths, blobs, self.journal, listener)

    def _replied(self, state: RunState, reply: Reply) -> None:
        if not isinstance(reply, StepDone | Failed):
            return  # that it is ready changes nothing, as its first job is waiting for it
        if self._supervising.get(state.id) is not asyncio.current_task():
            return  # dismissed meanwhile
        if isinstance(reply, Failed) and reply.kind == "storage":
            self.journal.spend_reserve()
        self.core.aggregator_replied(state.id, reply, self.now())
        self.act(state if isinstance(reply, StepDone) else None)
