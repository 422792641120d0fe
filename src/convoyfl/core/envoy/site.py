"""An Envoy's decisions: make what runs at the site match the Director's latest orders.

No result is ever acknowledged. The Envoy holds it, and the state behind it, until a later task
names its base, and sends it again whenever the Director still asks for that task.

Orders are not taken on trust where they would cost the site what it holds: see `Holding.objection`.
"""

from dataclasses import dataclass
from typing import Literal

from convoyfl.core.envoy.holding import Holding, Release, Safeguards
from convoyfl.core.past import includes
from convoyfl.errors import Failure
from convoyfl.protocol.jobs import Failed, TaskDone
from convoyfl.protocol.messages import (
    Assignment,
    Consent,
    Heartbeat,
    Orders,
    OwnState,
    Settlement,
    Task,
    TaskId,
    TaskResult,
)


@dataclass(slots=True)
class Review:
    """Fetch the experiment and judge it by the site's settings. Answer with `reviewed`."""

    assignment: Assignment


@dataclass(slots=True)
class FetchTask:
    """Drop the files that neither of these needs, and get the task's. Answer with `fetched`."""

    holding: Holding
    task: Task


@dataclass(slots=True)
class StartWorker:
    own: OwnState | None


@dataclass(slots=True)
class RunTask:
    task: Task
    released: str | None


@dataclass(slots=True)
class Keep:
    """Commit the holding before going on."""

    holding: Holding


@dataclass(slots=True)
class Tidy:
    """The run has left this site, for now or for good."""

    holding: Holding


@dataclass(slots=True)
class Deliver:
    result: TaskResult


@dataclass(slots=True)
class Complain:
    """Tell the operator why the site has refused a task."""

    failed: Failed


Signal = Literal["stop_worker", "stop_transfers", "beat"]
EnvoyCommand = (
    Review | FetchTask | StartWorker | RunTask | Keep | Tidy | Deliver | Complain | Signal
)


class EnvoyCore:
    def __init__(
        self, site: str, instance: str, holdings: list[Holding], safeguards: Safeguards
    ) -> None:
        self.holdings = {each.run: each for each in holdings if not each.settled}
        self.assignment: Assignment | None = None
        self.consent: Consent | None = None
        self.task: Task | None = None
        self.worker: Literal["preparing", "idle", "busy"] | None = None
        self._site = site
        self._instance = instance
        self._worker_at: TaskId | None = None  # the task after which the worker's memory stands
        self._fetched = False
        self._early_failure: Failed | None = None
        self._settled = {each.run for each in holdings if each.settled}
        self._refusal: TaskResult | None = None  # of the present task; no holding records it
        self._orders = Orders(1)  # the latest
        self._beats = 0
        self._obeyed = (0, 0)  # the serial of the latest orders
        self._ask_from = 0  # the heartbeat from which it asks what it has missed
        self._out: list[EnvoyCommand] = []
        self._safeguards = safeguards
        for holding in holdings:
            self._withhold_if_outdated(holding)

    def take_commands(self) -> list[EnvoyCommand]:
        commands, self._out = self._out, []
        return commands

    def heartbeat(self, first: bool = False) -> Heartbeat:
        self._beats += 1
        if first:  # orders from an earlier connection no longer count
            self._obeyed, self._ask_from = (self._beats, 0), self._beats
        unanswered = self._obeyed <= (self._ask_from, 0)
        return Heartbeat(
            self._instance,
            self.consent,
            self.task.id if self.task else None,
            finished=self._held_result() is not None,
            unsettled=list(self.holdings) if unanswered else [],
            number=self._beats,
        )

    def ordered(self, orders: Orders) -> None:
        serial = orders.serial
        if serial <= self._obeyed:
            return  # repeated or overtaken
        if serial[1] != self._obeyed[1] + 1:
            self._ask_from = self._beats + 1  # later orders make up for all but a settlement
        self._obeyed = serial
        earlier, self._orders = self._orders, orders
        # An old copy of the Director may mean other code and tasks by the same names.
        has_gone_back = bool(earlier.past) and not includes(orders.past, earlier.past[-1])
        if orders.assignment != self.assignment or has_gone_back:
            self._change_run(orders.assignment)
        if orders.answer:
            self._out.append("beat")
        for settlement in orders.settled:
            self._settle(settlement)
        if orders.task != (self.task.id if self.task else None):
            self._change_task(orders.details)
        elif orders.resend and self.is_willing() and (result := self._held_result()):
            self._out.append(Deliver(result))

    def reviewed(self, consent: Consent) -> None:
        if consent.assignment != self.assignment or consent == self.consent:
            return
        was_willing, self.consent = self.is_willing(), consent
        self._out.append("beat")
        if not self.is_willing():
            self._fetched = False
            self._stop_worker()
            self._out.append("stop_transfers")
        elif not was_willing:
            holding = self._take_up(consent.assignment)
            if self.task:
                self._begin(self.task)
            elif not (
                holding.states or consent.reason or holding.objection_to_director(self._orders.past)
            ):
                self._start_worker(None, None)  # it loads while the aggregator's `start` runs

    def fetched(self, task: TaskId, failed: Failed | None = None) -> None:
        if self.task is None or self.task.id != task or not self.is_willing():
            return
        if failed:
            self._report(failed)
        else:
            self._fetched = True
            self._run_when_ready()

    def worker_ready(self) -> None:
        self.worker = "idle"
        self._run_when_ready()

    def worker_finished(self, done: TaskDone) -> None:
        assert self.task
        task, holding = self.task.id, self.holdings[self.task.id.run]
        self.worker, self._worker_at, self._fetched = "idle", task, False
        holding.states.append((task, done.own))
        holding.seed = done.own.seed
        holding.finished = task
        if holding.released_from(self.task.base) is None:
            holding.releases = [Release(self.task.base, done.fingerprint)]
        holding.results_sent += 1
        holding.bytes_sent += sum(b.size for b in (done.state.skeleton, *done.state.buffers))
        holding.attributes_sent |= done.attributes
        self._hold(TaskResult(task, done.state, done.join, done.metrics, done.seconds))

    def worker_failed(self, failed: Failed) -> None:
        phase = self.worker
        self._stop_worker()
        if self.task and not self._held_result():
            self._report(failed)
        elif phase == "preparing":
            self._early_failure = failed  # the next task is told; an idle worker lost nothing

    def retire_worker(self) -> None:
        """End an idle worker, so that the next task starts a new one from the saved state."""
        self._stop_worker()

    def not_kept(self, failed: Failed, run: str) -> bool:
        """The run's held result could not be stored or read, so it must not count.

        Returns whether there was one. It is then replaced by the failure.
        """
        result = self._held_result()
        if result is None or result.state is None or result.task.run != run:
            return False
        holding = self.holdings[run]
        holding.states = [each for each in holding.states if each[0] != result.task]
        self._stop_worker()
        self._report(failed, keep=False)
        return True

    def forget(self, emptied: Holding) -> None:
        """The operator has deleted what the site held of a run, and this is what stays."""
        self.holdings[emptied.run] = emptied

    def data_accepted(self) -> None:
        """The operator has accepted new data, so a worker that began before that proves nothing."""
        self._early_failure = None
        if self.worker == "preparing":
            self._stop_worker()
            self._change_task(self.task)

    def is_willing(self) -> bool:
        return self.consent is not None and self.consent.answer == "willing"

    def _holding(self, assignment: Assignment) -> Holding:
        if assignment.run in self._settled:
            return Holding(assignment.run, assignment.owner, settled=True)
        return self.holdings[assignment.run]

    def _take_up(self, assignment: Assignment) -> Holding:
        run = assignment.run
        if run in self._settled:
            return self._holding(assignment)
        # Not kept again: if that failed, it would take back a result that may have counted.
        if run not in self.holdings or self.holdings[run].is_deleted:
            holding = self.holdings.setdefault(run, Holding(run, assignment.owner))
            holding.is_deleted = False
            self._out.append(Keep(holding))
            self._ask_from = self._beats + 1  # an answer under way does not cover this run
        return self.holdings[run]

    def _held_result(self) -> TaskResult | None:
        if self._refusal:
            return self._refusal
        holding = self.holdings.get(self.task.id.run) if self.task else None
        result = holding.result if holding else None
        return result if result and self.task and result.task == self.task.id else None

    def _withhold_if_outdated(self, holding: Holding) -> None:
        """The state behind it stays, since the Director may have the result already."""
        result, made_under = holding.result, holding.made_under
        if result and made_under and not self._safeguards.admit(result, made_under):
            text = f"{self._site} withheld its result, which was made before its settings changed."
            failure = Failure(self._site, "exception", None, result.task.round, text)
            holding.result = TaskResult(result.task, failure=failure, retry=True)
            holding.made_under = self._safeguards

    def _change_run(self, assignment: Assignment | None) -> None:
        self._stop_worker()
        self._out.append("stop_transfers")
        if self.assignment and self.assignment.run in self.holdings:
            self._out.append(Tidy(self.holdings[self.assignment.run]))
        self.assignment = assignment
        self.consent = self.task = self._early_failure = self._refusal = None
        if assignment:
            self._out.append(Review(assignment))

    def _change_task(self, task: Task | None) -> None:
        if self.task:
            self._out.append("stop_transfers")
        if self.worker == "busy":
            self._stop_worker()
        self.task = task
        self._fetched = False
        self._refusal = None
        if task and self.is_willing():
            self._begin(task)

    def _begin(self, task: Task) -> None:
        assert self.assignment
        holding = self._holding(self.assignment)
        # First: a held result may have this task's id, and yet answer another broadcast.
        if objection := holding.objection(task, self._orders):
            self._refuse(task, Failed("storage", task.step, f"{self._site} {objection}"))
            return
        if holding.told_of != task.id and self._orders.past:
            holding.told_of, holding.told_at = task.id, self._orders.past[-1]
        if result := self._held_result():
            self._out.append(Deliver(result))
            return
        base = [each for each in holding.states if each[0] == task.base]
        holding.states = base
        if self._early_failure:
            self._report(self._early_failure)
            return
        if self.worker is None or self._worker_at != task.base:
            self._start_worker(base[0][1] if base else None, task.base)
        self._out.append(FetchTask(holding, task))

    def _refuse(self, task: Task, failed: Failed) -> None:
        """Answer with a failure, and leave the holding just as it is."""
        self._stop_worker()
        self._refusal = self._as_result(task.id, failed)
        self._out += [Complain(failed), Deliver(self._refusal)]

    def _run_when_ready(self) -> None:
        if self.task and self._fetched and self.worker == "idle":
            self.worker = "busy"
            released = self.holdings[self.task.id.run].released_from(self.task.base)
            self._out.append(RunTask(self.task, released))

    def _start_worker(self, own: OwnState | None, at: TaskId | None) -> None:
        self._stop_worker()
        self.worker, self._worker_at = "preparing", at
        self._out += [StartWorker(own), "beat"]

    def _stop_worker(self) -> None:
        if self.worker:
            self.worker = None
            self._out.append("stop_worker")

    def _report(self, failed: Failed, keep: bool = True) -> None:
        assert self.task
        self._fetched = False
        self._early_failure = None
        self._out.append("stop_transfers")
        self._hold(self._as_result(self.task.id, failed), keep)

    def _as_result(self, task: TaskId, failed: Failed) -> TaskResult:
        failure = Failure(self._site, failed.kind, failed.step, task.round, failed.text)
        return TaskResult(task, failure=failure, retry=failed.retry)

    def _hold(self, result: TaskResult, keep: bool = True) -> None:
        holding = self.holdings[result.task.run]
        holding.result, holding.made_under = result, self._safeguards
        # Kept first: once the Director counts this result, the state behind it must not be lost.
        self._out += [Keep(holding), Deliver(result)] if keep else [Deliver(result)]

    def _settle(self, settlement: Settlement) -> None:
        holding = self.holdings.get(settlement.run)
        if holding and not holding.objection_to_director(settlement.past):
            holding.settle(settlement)
            del self.holdings[settlement.run]
            self._settled.add(settlement.run)
            self._out += [Keep(holding), Tidy(holding)]
