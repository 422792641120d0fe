"""What the Director's core asks its shell to do.

`Save` and `Record` go into the journal. `Send`, `Drive` and `Dismiss` are *actions*, which reach
other processes. The shell commits the former before it carries out any of the latter, in whichever
order they were given.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from convoyfl.core.director.presence import Presence
from convoyfl.core.director.state import RunState
from convoyfl.errors import Failure, Kind
from convoyfl.protocol import events
from convoyfl.protocol.jobs import Advance, SiteInput
from convoyfl.protocol.messages import Metric, Orders, Packed, Status, TaskId
from convoyfl.text import bounded


@dataclass(slots=True)
class Save:
    """Write the run to the journal, as it stands at the time of the commit."""

    run: RunState


@dataclass(slots=True)
class Record:
    """Log an event and, unless it is `SiteReported`, add it to the run's history."""

    run: str
    event: events.HistoryEvent | events.SiteReported


@dataclass(slots=True)
class Send:
    """Send a site its orders. If they are lost, the answer to its next heartbeat makes up."""

    site: str
    orders: Orders


@dataclass(slots=True)
class Drive:
    """Give the run's Aggregator a job, starting the worker from `run.own` if there is none."""

    run: RunState
    job: Advance


@dataclass(slots=True)
class Dismiss:
    """End the run's Aggregator. Nothing more is heard from it."""

    run: RunState


Action = Send | Drive | Dismiss
Command = Save | Record | Action


class RunCommands:
    """Puts the decisions about one run as commands, and appends them to the core's list."""

    def __init__(
        self, state: RunState, presence: Mapping[str, Presence], out: list[Command]
    ) -> None:
        self._state = state
        self._presence = presence
        self._out = out

    # To the journal

    def save(self) -> None:
        self._out.append(Save(self._state))

    def record(self, event: events.HistoryEvent | events.SiteReported) -> None:
        self._out.append(Record(self._state.id, event))

    def record_notice(self, text: str, site: str | None = None) -> None:
        self.record(events.Notice(round=self._state.current_round, text=text, site=site))

    def record_failure(self, failure: Failure, site: str, consequence: str = "") -> None:
        round_ = self._state.current_round
        self.record(events.FailureNoted(round=round_, text=consequence, site=site, failure=failure))

    def record_retry(self, failure: Failure, site: str | None = None) -> None:
        round_ = self._state.current_round
        self.record(
            events.FailureNoted(
                round=round_, text="trying again", site=site, failure=failure, is_retried=True
            )
        )

    def record_step(
        self, origin: str, step: str | None, state: Packed | None, metrics: list[Metric]
    ) -> None:
        """Record what an aggregator step or a site's task has left, once that counts."""
        round_ = self._state.current_round
        if metrics:
            self.record(events.MetricsLogged(events.Logged.of(metrics), round=round_, site=origin))
        if self._state.keep_steps and step:
            kept = events.KeptState.of(state)
            self.record(events.StepKept(kept, round=round_, text=step, site=origin))

    def failure(self, origin: str, kind: Kind, text: str, step: str | None = None) -> Failure:
        """Describe a failure in the present round. This records nothing."""
        return Failure(origin, kind, step, self._state.current_round, bounded(text))

    # Ending the run

    def complete(self) -> None:
        self._end("completed", events.RunCompleted(round=self._state.current_round))

    def stop(self, who: str) -> None:
        self._end("stopped", events.RunStopped(round=self._state.current_round, text=f"by {who}"))

    def fail(self, failure: Failure) -> None:
        """Record a failure, and end the run with it."""
        self.record_failure(failure, failure.origin)
        self.fail_for_recorded(failure)

    def fail_for_recorded(self, failure: Failure) -> None:
        """End the run for a cause that its history already tells of."""
        self._end("failed", events.RunFailed(round=self._state.current_round), failure)

    def _end(
        self, status: Status, event: events.HistoryEvent, failure: Failure | None = None
    ) -> None:
        self._state.status = status
        self._state.failure = failure
        self.record(event)
        self.save()
        self.dismiss()

    # To the sites

    def orders(self, site: str, known: TaskId | None = None, finished: bool = False) -> Orders:
        """The orders for a site that has shown that it knows, or has finished, the task `known`."""
        state = self._state
        task = state.task_of(site)
        return Orders(
            lost_after=state.rules.lost_after,
            serial=self._presence[site].next_serial(),
            assignment=state.assignment,
            task=task,
            details=None if task == known else state.task_details(site),
            resend=finished and task is not None and task == known,
        )

    def send_orders(self, site: str) -> None:
        if self._presence[site].connected:
            self._out.append(Send(site, self.orders(site)))

    # To the Aggregator

    def drive(self) -> None:
        """Have the Aggregator run the next step, which is the join if there is a round."""
        state = self._state
        inputs = None
        absent = {}
        if state.round:
            results = state.round.results().items()
            inputs = [
                SiteInput(site, each.join, each.state) for site, each in results if each.state
            ]
            absent = state.round.absences()
        initial = None if state.own else state.checkpoint
        job = Advance(state.cursor, initial, inputs, absent, state.revise, state.updates)
        self.save()
        self._out.append(Drive(state, job))

    def dismiss(self) -> None:
        self._out.append(Dismiss(self._state))
