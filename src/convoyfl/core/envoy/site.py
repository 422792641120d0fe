"""An Envoy's decisions: make what runs at the site match the Director's latest orders.

Orders name at most one run (the *assignment*) and one task. The core compares them with what the
site is doing, and closes the gap. Three rules shape how:

1. Nothing of a run is executed, and no result of it leaves, without the site's *consent*. The
   operator may give or withdraw that at any moment.
2. No result is ever acknowledged. The site commits it together with the state behind it, holds both
   until a later task names its base, and sends it again whenever the Director still asks for it.
3. Orders are not taken on trust where they would cost the site what it holds: see
   `Holding.objection`.

The run and its task are the two machines below. Two more have files of their own: `conversation`
says which orders count, and `worker` follows the process that runs the steps. "Stop all" stands for
StopWorker and StopTransfers.

The run. Its state is `assignment` and `consent`, which are also what the Director is told.

    state        event                     next state   commands
    -----------  ------------------------  -----------  ----------------------------------------
    any          ordered: another run      reviewing    stop all, Tidy the last run, Review
    any          ordered: no run           no run       stop all, Tidy the last run
    reviewing,   reviewed: willing         taking part  SendHeartbeat, Commit a new holding; then
    not willing                                         begin the task, or StartWorker ahead of it
    in a run     reviewed: other answers   not willing  SendHeartbeat, stop all
    any          ordered: a settlement     the same     Commit and Tidy the run that it names

The task. Its state is a `Stage`. It *begins* as soon as it is ordered and the site takes part.

    state        event                     next state   commands
    -----------  ------------------------  -----------  ----------------------------------------
    any          ordered: another task     WAITING      StopTransfers, StopWorker if it is busy
    any          reviewed: not willing     WAITING      stop all
    WAITING      begins, but site objects  ANSWERED     StopWorker, RecordRefusal, Deliver
    WAITING      begins, result is held    ANSWERED     Deliver
    WAITING      begins, worker had failed ANSWERED     StopTransfers, Commit, Deliver
    WAITING      begins otherwise          FETCHING     StartWorker if need be, FetchTask
    FETCHING     fetched                   FETCHED
    FETCHING     fetched, with a failure   ANSWERED     StopTransfers, Commit, Deliver
    FETCHED      the worker is idle        RUNNING      RunTask
    RUNNING      worker_finished           ANSWERED     Commit, Deliver
    under way    worker_failed             ANSWERED     stop all, Commit, Deliver
    ANSWERED     ordered: resend           ANSWERED     Deliver
    ANSWERED     not_kept                  ANSWERED     stop all, Deliver a failure in its place

"Under way" is FETCHING, FETCHED or RUNNING.
"""

from dataclasses import dataclass
from enum import Enum, auto

from convoyfl.core.envoy.commands import (
    Commit,
    Deliver,
    EnvoyCommand,
    FetchTask,
    RecordRefusal,
    Review,
    SendHeartbeat,
    StopTransfers,
    Tidy,
)
from convoyfl.core.envoy.conversation import Conversation
from convoyfl.core.envoy.holding import Holding, Safeguards
from convoyfl.core.envoy.worker import WorkerSlot, WorkerState
from convoyfl.errors import Failure
from convoyfl.protocol.jobs import Failed, TaskDone
from convoyfl.protocol.messages import (
    Assignment,
    Consent,
    Heartbeat,
    Orders,
    Settlement,
    Task,
    TaskId,
    TaskResult,
)


class Stage(Enum):
    """How far the site has come with the task that it was ordered to do."""

    WAITING = auto()  # for the site's consent to the run
    FETCHING = auto()  # the task's files; a worker may be loading meanwhile
    FETCHED = auto()  # only the worker is not ready yet
    RUNNING = auto()
    ANSWERED = auto()  # with a result or a failure, which is sent as often as it is asked for


_UNDER_WAY = (Stage.FETCHING, Stage.FETCHED, Stage.RUNNING)


@dataclass(slots=True)
class CurrentTask:
    """The task that the latest orders name."""

    task: Task
    stage: Stage = Stage.WAITING
    refusal: TaskResult | None = None  # kept here, because a refusal must not change the holding


class EnvoyCore:
    """Takes events as method calls, and gives commands through `take_commands`.

    All that must outlive a crash is in the holdings, so a new core needs only the committed ones.
    `instance` tells this start of the Envoy from any other.
    """

    def __init__(
        self, site: str, instance: str, holdings: list[Holding], safeguards: Safeguards
    ) -> None:
        self._site = site
        self._instance = instance
        self._safeguards = safeguards
        self._commands: list[EnvoyCommand] = []
        self._emit = self._commands.append

        self.holdings = {each.run: each for each in holdings if not each.settled}
        self._settled_runs = {each.run for each in holdings if each.settled}

        self.assignment: Assignment | None = None
        self.consent: Consent | None = None  # None until the assignment has been reviewed
        self._current: CurrentTask | None = None
        self._conversation = Conversation()
        self._worker = WorkerSlot(self._emit)
        # Of a worker that failed to load while no task was there to fail. The next task reports it.
        self._early_failure: Failed | None = None

        for holding in holdings:
            self._withhold_if_outdated(holding)

    # What the shell reads

    @property
    def task(self) -> Task | None:
        return self._current.task if self._current else None

    @property
    def worker(self) -> WorkerState:
        return self._worker.state

    def is_willing(self) -> bool:
        """Whether the site takes part in the assigned run."""
        return self.consent is not None and self.consent.answer == "willing"

    def take_commands(self) -> list[EnvoyCommand]:
        """All that has been decided since the last call. Each command is handed out once."""
        commands = self._commands.copy()
        self._commands.clear()
        return commands

    def heartbeat(self, first: bool = False) -> Heartbeat:
        """The next heartbeat to send. `first` says that it opens a connection."""
        number = self._conversation.number_heartbeat(first)
        return Heartbeat(
            instance=self._instance,
            consent=self.consent,
            task=self._task_id(),
            finished=self._answer() is not None,
            unsettled=list(self.holdings) if self._conversation.is_asking else [],
            number=number,
        )

    # Events from the Director

    def ordered(self, orders: Orders) -> None:
        """Orders have come. Stale ones change nothing."""
        if self._conversation.is_stale(orders):
            return
        # An old copy of the Director may mean other code and tasks by the same names.
        has_gone_back = self._conversation.has_gone_back(orders)
        self._conversation.accept(orders)
        if orders.assignment != self.assignment or has_gone_back:
            self._change_run(orders.assignment)
        if orders.answer:
            self._emit(SendHeartbeat())
        for settlement in orders.settled:
            self._settle(settlement)
        if orders.task != self._task_id():
            self._change_task(orders.details)
        elif orders.resend and self.is_willing():
            self._deliver_again()

    def fetched(self, task: TaskId, failed: Failed | None = None) -> None:
        """The task's files are at the site, or `failed` says why they cannot be."""
        current = self._current
        if current is None or current.task.id != task or current.stage is not Stage.FETCHING:
            return
        if failed:
            self._fail(current, failed)
        else:
            current.stage = Stage.FETCHED
            self._run_if_ready()

    # Events from the operator

    def reviewed(self, consent: Consent) -> None:
        """The site has judged its assignment, for the first time or anew."""
        if consent.assignment != self.assignment or consent == self.consent:
            return
        was_willing = self.is_willing()
        self.consent = consent
        self._emit(SendHeartbeat())
        if not self.is_willing():
            self._stand_down()
        elif not was_willing:
            self._take_part(consent)

    def forget(self, emptied: Holding) -> None:
        """The operator has deleted what the site held of a run, and this is what stays."""
        self.holdings[emptied.run] = emptied

    def data_accepted(self) -> None:
        """The operator has accepted new data.

        A worker that began to load before that would still reject the data, so it starts again,
        and its failure is dropped if it has already failed.
        """
        self._early_failure = None
        if self._worker.state is WorkerState.PREPARING:
            self._worker.stop()
            self._change_task(self.task)

    # Events from the worker

    def worker_ready(self) -> None:
        """The worker has loaded, and can take a task."""
        self._worker.ready()
        self._run_if_ready()

    def worker_finished(self, done: TaskDone) -> None:
        """The worker has run its task, and the files that `done` names are durable."""
        assert self._current
        task = self._current.task
        self._worker.finished(task.id)
        self.holdings[task.id.run].add_finished(task, done)
        result = TaskResult(task.id, done.state, done.join, done.metrics, done.seconds)
        self._commit_and_deliver(self._current, result)

    def worker_failed(self, failed: Failed) -> None:
        """The worker raised, crashed or froze. If it was idle between tasks, nothing is lost."""
        was_preparing = self._worker.state is WorkerState.PREPARING
        self._worker.stop()
        if self._current and self._current.stage in _UNDER_WAY:
            self._fail(self._current, failed)
        elif was_preparing:
            self._early_failure = failed

    def retire_worker(self) -> None:
        """End an idle worker, so that the next task starts a new one from the saved state."""
        self._worker.stop()

    # Events from the disk

    def not_kept(self, failed: Failed, run: str) -> bool:
        """The run's held result could not be stored or read, so it must not count.

        Returns whether there was one. It is then replaced by the failure, which is delivered
        without a commit, since the disk has just failed.
        """
        result = self._answer()
        if result is None or result.state is None or result.task.run != run:
            return False
        failure = self._as_result(result.task, failed)
        holding = self.holdings[run]
        holding.drop_state_after(result.task)
        holding.hold(failure, self._safeguards)
        self._early_failure = None
        self._worker.stop()
        self._emit(StopTransfers())
        self._emit(Deliver(failure))
        return True

    # The run

    def _change_run(self, assignment: Assignment | None) -> None:
        self._stand_down()
        if self.assignment and self.assignment.run in self.holdings:
            self._emit(Tidy(self.holdings[self.assignment.run]))
        self.assignment = assignment
        self.consent = None
        self._current = None
        self._early_failure = None
        if assignment:
            self._emit(Review(assignment))

    def _stand_down(self) -> None:
        """Stop all work for the run. What the site holds of it stays."""
        if self._current:
            self._current.stage = Stage.WAITING
        self._worker.stop()
        self._emit(StopTransfers())

    def _take_part(self, consent: Consent) -> None:
        self._open_holding(consent.assignment)
        if self._current:
            self._begin(self._current)
        elif self._expects_a_first_task(consent):
            # Started ahead of the task, it loads while the aggregator's `start` step runs.
            self._worker.start(own=None, base=None)

    def _expects_a_first_task(self, consent: Consent) -> bool:
        """Whether the next task will need a worker that starts afresh."""
        holding = self._holding(consent.assignment)
        is_bound_to_fail = bool(consent.reason)
        objection = holding.objection_to_director(self._conversation.past)
        return not (holding.states or is_bound_to_fail or objection)

    # The task

    def _task_id(self) -> TaskId | None:
        return self._current.task.id if self._current else None

    def _change_task(self, task: Task | None) -> None:
        if self._current:
            self._emit(StopTransfers())
        if self._worker.state is WorkerState.BUSY:
            self._worker.stop()
        self._current = CurrentTask(task) if task else None
        if self._current and self.is_willing():
            self._begin(self._current)

    def _begin(self, current: CurrentTask) -> None:
        assert self.assignment
        task = current.task
        holding = self._holding(self.assignment)
        past = self._conversation.past
        # Objections come first. An old copy of the Director can give a task the id of a held
        # result, though that result answered another broadcast.
        if objection := holding.objection(task, past, self._conversation.received):
            self._refuse(current, Failed("storage", task.step, f"{self._site} {objection}"))
            return
        holding.note_told_of(task.id, past)
        if answer := self._answer():
            current.stage = Stage.ANSWERED
            self._emit(Deliver(answer))
            return
        own = holding.go_back_to(task.base)
        if self._early_failure:
            self._fail(current, self._early_failure)
            return
        if not self._worker.can_go_on_from(task.base):
            self._worker.start(own, task.base)
        current.stage = Stage.FETCHING
        self._emit(FetchTask(holding, task))

    def _run_if_ready(self) -> None:
        current = self._current
        if current and current.stage is Stage.FETCHED and self._worker.state is WorkerState.IDLE:
            task = current.task
            current.stage = Stage.RUNNING
            self._worker.run(task, self.holdings[task.id.run].released_from(task.base))

    # The task's answer

    def _answer(self) -> TaskResult | None:
        """The site's answer to the current task, if it has one, also from before a restart."""
        current = self._current
        if current is None:
            return None
        if current.refusal:
            return current.refusal
        holding = self.holdings.get(current.task.id.run)
        return holding.result_of(current.task.id) if holding else None

    def _commit_and_deliver(self, current: CurrentTask, result: TaskResult) -> None:
        current.stage = Stage.ANSWERED
        holding = self.holdings[result.task.run]
        holding.hold(result, self._safeguards)
        # Commit first: once the Director counts this result, the state behind it must not be lost.
        self._emit(Commit(holding))
        self._emit(Deliver(result))

    def _deliver_again(self) -> None:
        if answer := self._answer():
            self._emit(Deliver(answer))

    def _fail(self, current: CurrentTask, failed: Failed) -> None:
        self._early_failure = None
        self._emit(StopTransfers())
        self._commit_and_deliver(current, self._as_result(current.task.id, failed))

    def _refuse(self, current: CurrentTask, failed: Failed) -> None:
        """Answer with a failure, and leave the holding just as it is."""
        self._worker.stop()
        current.stage = Stage.ANSWERED
        current.refusal = self._as_result(current.task.id, failed)
        self._emit(RecordRefusal(failed))
        self._emit(Deliver(current.refusal))

    def _as_result(self, task: TaskId, failed: Failed) -> TaskResult:
        failure = Failure(self._site, failed.kind, failed.step, task.round, failed.text)
        return TaskResult(task, failure=failure, retry=failed.retry)

    # The holdings

    def _holding(self, assignment: Assignment) -> Holding:
        """The run's holding. A settled run gets a stand-in, which objects to every task."""
        if assignment.run in self._settled_runs:
            return Holding(assignment.run, assignment.owner, settled=True)
        return self.holdings[assignment.run]

    def _open_holding(self, assignment: Assignment) -> None:
        """Commit a holding for a run that is new here, or that the operator had deleted."""
        run = assignment.run
        is_open = run in self.holdings and not self.holdings[run].is_deleted
        # An open one is not committed again. If that failed, `not_kept` would take back a result
        # that the Director may have counted.
        if is_open or run in self._settled_runs:
            return
        holding = self.holdings.setdefault(run, Holding(run, assignment.owner))
        holding.is_deleted = False
        self._emit(Commit(holding))
        self._conversation.ask_again()  # the heartbeats so far have not listed this run

    def _settle(self, settlement: Settlement) -> None:
        holding = self.holdings.get(settlement.run)
        if holding is None or holding.objection_to_director(settlement.past):
            return
        holding.settle(settlement)
        del self.holdings[settlement.run]
        self._settled_runs.add(settlement.run)
        self._emit(Commit(holding))
        self._emit(Tidy(holding))

    def _withhold_if_outdated(self, holding: Holding) -> None:
        """Replace a held result by a failure if it was made under looser settings than today's.

        The state behind it stays, since the Director may have the result already.
        """
        result = holding.result
        if result and holding.made_under and not self._safeguards.admit(result, holding.made_under):
            text = f"{self._site} withheld its result, which was made before its settings changed."
            failed = Failed("exception", None, text, retry=True)
            holding.hold(self._as_result(result.task, failed), self._safeguards)
