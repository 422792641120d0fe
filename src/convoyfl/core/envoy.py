"""An Envoy's decisions: make what runs at the site match the Director's latest orders.

No result is ever acknowledged. The Envoy holds it, and the state behind it, until a later task
names its base, and sends it again whenever the Director still asks for that task.
"""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from convoyfl.errors import Failure
from convoyfl.jobs import Failed, TaskDone
from convoyfl.messages import (
    Blob,
    Heartbeat,
    Invitation,
    Orders,
    OwnState,
    Settlement,
    Stance,
    Task,
    TaskId,
    TaskResult,
    TypeRule,
    files_of,
)


class Safeguards(Struct, frozen=True, array_like=True):
    """The site's settings that decide what a result may hold."""

    types: TypeRule | None = None
    safe_errors: bool = True

    def admit(self, result: TaskResult, made_under: "Safeguards") -> bool:
        if result.state:
            return self.types in (None, made_under.types)
        return made_under.safe_errors or not self.safe_errors


class Release(Struct, frozen=True, array_like=True):
    """The first result that left the site from one base, counted or not.

    Its random numbers are spent. Any other task from that base must draw new ones, or the
    difference of the two results would cancel the noise that protects them.
    """

    base: TaskId | None
    fingerprint: str


class Holding(Struct):
    """What a site keeps of a run."""

    run: str
    owner: str
    states: list[tuple[TaskId, OwnState]] = []  # after the base task, and after any since
    result: TaskResult | None = None
    settled: bool = False
    results_sent: int = 0
    bytes_sent: int = 0
    attributes_sent: dict[str, str] = {}
    made_under: Safeguards | None = None  # of `result`
    releases: list[Release] = []  # from the bases that the site still holds
    seed: bytes = b""  # as in `OwnState`; it outlives the states that no join counted

    def released_from(self, base: TaskId | None) -> str | None:
        return next((each.fingerprint for each in self.releases if each.base == base), None)

    def files(self) -> dict[str, Blob]:
        if self.settled:
            return {d: blob for _, own in self.states for d, blob in own.private_blobs().items()}
        result = self.result.state if self.result else None
        return files_of(result, *(own.graph for _, own in self.states))


@dataclass(slots=True)
class Review:
    """Fetch the experiment and judge it by the site's settings. Answer with `reviewed`."""

    invitation: Invitation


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


Signal = Literal["stop_worker", "stop_transfers", "beat"]
EnvoyCommand = Review | FetchTask | StartWorker | RunTask | Keep | Tidy | Deliver | Signal


class EnvoyCore:
    def __init__(
        self, site: str, instance: str, holdings: list[Holding], safeguards: Safeguards
    ) -> None:
        self.holdings = {holding.run: holding for holding in holdings}  # the unsettled ones
        self.invitation: Invitation | None = None
        self.stance: Stance | None = None
        self.task: Task | None = None
        self.worker: Literal["preparing", "idle", "busy"] | None = None
        self._site = site
        self._instance = instance
        self._worker_at: TaskId | None = None  # the task after which the worker's memory stands
        self._fetched = False
        self._early_failure: Failed | None = None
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
            self.stance,
            self.task.id if self.task else None,
            finished=self._held_result() is not None,
            unsettled=list(self.holdings) if unanswered else [],
            number=self._beats,
        )

    def ordered(self, orders: Orders) -> None:
        serial = orders.serial or (self._beats, self._obeyed[1] + 1)  # unnumbered: the newest
        if serial <= self._obeyed:
            return  # repeated or overtaken
        if serial[1] != self._obeyed[1] + 1:
            self._ask_from = self._beats + 1  # later orders make up for all but a settlement
        self._obeyed = serial
        if orders.invitation != self.invitation:
            self._change_run(orders.invitation)
        if orders.answer:
            self._out.append("beat")
        for settlement in orders.settled:
            self._settle(settlement)
        if orders.task != (self.task.id if self.task else None):
            self._change_task(orders.details)
        elif orders.resend and self.is_willing() and (result := self._held_result()):
            self._out.append(Deliver(result))

    def reviewed(self, stance: Stance) -> None:
        if stance.invitation != self.invitation or stance == self.stance:
            return
        was_willing, self.stance = self.is_willing(), stance
        self._out.append("beat")
        if not self.is_willing():
            self._fetched = False
            self._stop_worker()
            self._out.append("stop_transfers")
        elif not was_willing:
            run = stance.invitation.run
            # Not kept again: if that failed, it would take back a result that may have counted.
            if run not in self.holdings:
                self.holdings[run] = Holding(run, stance.invitation.owner)
                self._out.append(Keep(self.holdings[run]))
                self._ask_from = self._beats + 1  # an answer under way does not cover this run
            if self.task:
                self._begin(self.task)
            elif not self.holdings[run].states and not stance.reason:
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

    def forget(self, runs: list[str]) -> None:
        """The operator has deleted all that the site held of these runs."""
        for run in runs:
            del self.holdings[run]

    def is_willing(self) -> bool:
        return self.stance is not None and self.stance.answer == "willing"

    def _held_result(self) -> TaskResult | None:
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

    def _change_run(self, invitation: Invitation | None) -> None:
        self._stop_worker()
        self._out.append("stop_transfers")
        if self.invitation and self.invitation.run in self.holdings:
            self._out.append(Tidy(self.holdings[self.invitation.run]))
        self.invitation, self.stance, self.task, self._early_failure = invitation, None, None, None
        if invitation:
            self._out.append(Review(invitation))

    def _change_task(self, task: Task | None) -> None:
        if self.task:
            self._out.append("stop_transfers")
        if self.worker == "busy":
            self._stop_worker()
        self.task, self._fetched = task, False
        if task and self.is_willing():
            self._begin(task)

    def _begin(self, task: Task) -> None:
        if result := self._held_result():
            self._out.append(Deliver(result))
            return
        holding = self.holdings[task.id.run]
        base = [each for each in holding.states if each[0] == task.base]
        if task.base and not base:
            text = (
                f"{self._site} lacks its own state from round {task.base.round}, and will not "
                "start afresh in the middle of a run. Restore its folder, or start a new run."
            )
            self._report(Failed("storage", task.step, text))
            return
        if len(holding.states) > len(base) and not holding.releases:
            # Storage format 1 did not note which task a result came from, so none is its equal.
            holding.releases = [Release(task.base, "unknown")]
        holding.states = base
        if self._early_failure:
            self._report(self._early_failure)
            return
        if self.worker is None or self._worker_at != task.base:
            self._start_worker(base[0][1] if base else None, task.base)
        self._out.append(FetchTask(holding, task))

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
        task, self._fetched, self._early_failure = self.task.id, False, None
        failure = Failure(self._site, failed.kind, failed.step, task.round, failed.text)
        self._out.append("stop_transfers")
        self._hold(TaskResult(task, failure=failure, retry=failed.retry), keep)

    def _hold(self, result: TaskResult, keep: bool = True) -> None:
        holding = self.holdings[result.task.run]
        holding.result, holding.made_under = result, self._safeguards
        # Kept first: once the Director counts this result, the state behind it must not be lost.
        self._out += [Keep(holding), Deliver(result)] if keep else [Deliver(result)]

    def _settle(self, settlement: Settlement) -> None:
        if holding := self.holdings.pop(settlement.run, None):
            counted = [each for each in holding.states if each[0] == settlement.base]
            last = counted or holding.states[-1:]
            holding.states = [each for each in last if each[1].changed]
            holding.result, holding.settled = None, True
            self._out += [Keep(holding), Tidy(holding)]
