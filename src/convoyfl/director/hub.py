"""The shell around the Director's core: it commits each decision, and then acts on it.

That order is what makes a crash harmless. No site and no Aggregator ever hears of a decision that
the next start could not find in the journal.

Decisions that lead to no action, such as taking a result while others are still awaited, need not
be committed at once. They share the next action's commit, or one that follows a moment later.
"""

import asyncio
import logging
import time
from collections.abc import Callable

from convoyfl.core.director.commands import Action, Dismiss, Drive, Record, Save, Send
from convoyfl.core.director.recollection import with_past
from convoyfl.core.director.scheduler import DirectorCore
from convoyfl.core.director.state import RunState
from convoyfl.core.director.waits import describe
from convoyfl.core.watchdog import AwakeClock
from convoyfl.director.aggregators import Aggregators
from convoyfl.director.files import RunFiles
from convoyfl.director.journal import DamagedRun, Journal
from convoyfl.director.recorder import Recorder
from convoyfl.errors import AGGREGATOR, Failure, Kind, StorageError
from convoyfl.node import background
from convoyfl.node.settings import DirectorSettings
from convoyfl.protocol.events import Notice, Printed
from convoyfl.protocol.jobs import Failed, PrivateSource, StepDone
from convoyfl.protocol.messages import ENDED, Orders
from convoyfl.protocol.reports import RunInfo

log = logging.getLogger("convoyfl")

_TICK = 0.1  # for deadlines only: no round waits for a tick
_LAZY_COMMIT = 0.05  # for decisions that nothing depends on yet


class Hub:
    """Whoever tells `core` of an event calls `act` next, with no `await` in between."""

    def __init__(
        self, journal: Journal, files: RunFiles, settings: DirectorSettings, private: PrivateSource
    ) -> None:
        self._clock = AwakeClock(time.monotonic(), longest_gap=3 * _TICK)
        self.core = DirectorCore(self.now(), 2 * settings.envoy_health_check_period)
        self.journal = journal
        self.files = files
        self.recorder = Recorder(journal, self.describe)
        self.outboxes: dict[str, Callable[[Orders], None]] = {}  # of the connected sites
        self.aggregators = Aggregators(
            journal,
            files,
            settings,
            private,
            experiment_of=self.recorder.experiment,
            on_text=self.note,
            on_reply=self.aggregator_replied,
        )
        self._lazy_commit: asyncio.TimerHandle | None = None

    def now(self) -> float:
        """The core's time: seconds that this process has been awake."""
        return self._clock.at(time.monotonic())

    def describe(self, state: RunState) -> RunInfo:
        return describe(self.core, state, self.now())

    def state_of(self, run: str) -> RunState | None:
        """Any run, whether or not it has ended."""
        return self.core.find(run) or self.recorder.run(run)

    # Starting and stopping

    def recover(self) -> None:
        """Take up the journal's unfinished runs. A damaged one is logged, and left as it is."""
        self.files.sweep_at_start(self.journal)
        self.journal.hold_reserve()
        runs = []
        for state in self.journal.runs_to_recover():
            if isinstance(state, DamagedRun) and state.failure:
                log.error(state.failure.error_traceback, extra={"run": state.id})
            else:
                self.note(state, Notice, "The Director restarted, and the run goes on.")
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
        await self.aggregators.close()

    # Events

    def note(
        self, state: RunState, kind: type[Notice | Printed], text: str, site: str = AGGREGATOR
    ) -> None:
        """Add text to a run's history. The core need not know, as it decides nothing by it."""
        self.recorder.record(state.id, kind(round=state.current_round, text=text, site=site))
        self._commit_soon()

    def aggregator_replied(self, state: RunState, reply: StepDone | Failed) -> None:
        if isinstance(reply, Failed) and reply.kind == "storage":
            self.journal.spend_reserve()
        self.core.aggregator_replied(state.id, reply, self.now())
        self.act(state if isinstance(reply, StepDone) else None)

    def storage_failed(self, run: str, error: Exception) -> None:
        """A run's files could not be read or written, so it fails. It can be resumed."""
        self.journal.spend_reserve()
        if state := self.core.find(run):
            self._fail(state, "storage", str(error))
            self.act()

    def site_call_failed(self, site: str, text: str) -> None:
        """A site's call has met a bug in the Director, so the site's run fails.

        Otherwise the site would call again for ever, while its run looked well.
        """
        if run := self.core.run_of(site):
            self._fail(run.state, "crash", text)
            self.act()

    def _fail(self, state: RunState, kind: Kind, text: str) -> None:
        failure = Failure(AGGREGATOR, kind, None, state.current_round, text)
        self.core.fail(state.id, failure, self.now())

    # Committing, and then acting

    @background.vital()  # commands that were taken from the core and then lost would hang the run
    def act(self, stepped: RunState | None = None) -> None:
        """Carry out the core's commands. `stepped` is a run whose Aggregator has just gone idle."""
        actions = self._take_commands()
        if actions or stepped:
            self._commit_then(actions, stepped)
        else:
            self._commit_soon()

    @background.vital()
    def commit(self) -> None:
        """Commit all that is waiting. If that cannot be done, the runs that it belongs to fail."""
        if self.recorder.is_behind:
            self._commit_then([])

    def send(self, site: str, orders: Orders) -> None:
        """Send orders, if the site is connected. All that they tell of must be committed."""
        if outbox := self.outboxes.get(site):
            outbox(with_past(orders, site, self.recorder.recollection))

    def _take_commands(self) -> list[Action]:
        """Hand what is for the journal to the recorder, and return the rest."""
        actions: list[Action] = []
        for command in self.core.take_commands():
            if isinstance(command, Save):
                self.recorder.save(command.run)
            elif isinstance(command, Record):
                self.recorder.record(command.run, command.event)
            else:
                actions.append(command)
        return actions

    def _commit_then(self, actions: list[Action], stepped: RunState | None = None) -> None:
        # Committed first: a site drops its older states, and we our older files, on these orders.
        if error := self._try_commit():
            actions = self._fail_unsaved_runs(error, actions)
        elif stepped:
            self.files.after_step(stepped)
        self._carry_out(actions)

    def _carry_out(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, Send):
                self.send(action.site, action.orders)
            elif isinstance(action, Drive):
                self.aggregators.drive(action.run, action.job)
            else:
                self._dismiss(action.run)

    def _dismiss(self, state: RunState) -> None:
        self.aggregators.dismiss(state.id)
        if state.status in ENDED:
            self.aggregators.when_gone(state.id, lambda: self._tidy(state.id))

    async def _tidy(self, run: str) -> None:
        try:
            state = self.state_of(run)  # it may have been resumed or deleted meanwhile
            if state and state.status in ENDED and run not in self.recorder.unsaved:
                self.files.tidy(state)
                self.journal.hold_reserve()
        except (StorageError, OSError) as error:
            log.warning(f"The run's folder could not be tidied: {error}", extra={"run": run})

    def _try_commit(self) -> StorageError | None:
        if self._lazy_commit:
            self._lazy_commit.cancel()
            self._lazy_commit = None
        try:
            self.recorder.commit()
        except StorageError as error:
            return error
        return None

    def _commit_soon(self) -> None:
        if self.recorder.is_behind and self._lazy_commit is None:
            self._lazy_commit = asyncio.get_running_loop().call_later(_LAZY_COMMIT, self.commit)

    # When a commit fails

    def _fail_unsaved_runs(self, error: StorageError, actions: list[Action]) -> list[Action]:
        """End the runs whose decisions could not be committed. Returns what is still safe to do."""
        self.journal.spend_reserve()
        # Ending one run can start the next in the queue, which is then unsaved too.
        while live := [state for run in self.recorder.unsaved if (state := self.core.find(run))]:
            for state in live:
                self._fail(state, "storage", str(error))
            actions = actions + self._take_commands()
        is_committed = self._try_commit() is None
        return [action for action in actions if self._is_still_safe(action, is_committed)]

    def _is_still_safe(self, action: Action, is_committed: bool) -> bool:
        """No work may begin for a run that has just failed, and no uncommitted end be settled."""
        if isinstance(action, Dismiss):
            return True
        if isinstance(action, Drive):
            return action.run.id in self.core.active
        task = action.orders.task
        if task and task.run not in self.core.active:
            return False
        return is_committed or not action.orders.settled
