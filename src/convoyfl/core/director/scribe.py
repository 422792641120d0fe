"""What a run records and sends: its decisions, put as commands for the shell."""

from collections.abc import Mapping
from typing import Any

from convoyfl.core.director.presence import Presence
from convoyfl.core.director.state import Command, Dismiss, Drive, Record, RunState, Save, Send
from convoyfl.errors import Failure, Kind
from convoyfl.protocol.jobs import Advance, SiteInput
from convoyfl.protocol.messages import Metric, Orders, Packed, Status, Task, TaskId, encode
from convoyfl.protocol.reports import Event, metrics_data
from convoyfl.text import bounded


class Scribe:
    def __init__(self, state: RunState, links: Mapping[str, Presence], out: list[Command]) -> None:
        self.state = state
        self.links = links
        self._out = out

    # To the journal

    def save(self) -> None:
        self._out.append(Save(self.state))

    def record(
        self,
        kind: str,
        text: str = "",
        site: str | None = None,
        failure: Failure | None = None,
        *,
        keep: bool = True,
        **data: Any,
    ) -> None:
        event = Event(kind, self.state.current_round, text, site, failure, data)
        self._out.append(Record(self.state.id, event, keep))

    def record_step(
        self, origin: str, step: str | None, state: Packed | None, metrics: list[Metric]
    ) -> None:
        if metrics:
            self.record("metrics", site=origin, **metrics_data(metrics))
        if self.state.keep_steps and step:
            self.record("step", step, origin, state=encode(state))

    def failure(self, origin: str, kind: Kind, text: str, step: str | None = None) -> Failure:
        return Failure(origin, kind, step, self.state.current_round, bounded(text))

    def fail(self, failure: Failure) -> None:
        self.record("failure", "", failure.origin, failure)
        self.end("failed", failure)

    def end(self, status: Status, failure: Failure | None = None, text: str = "") -> None:
        self.state.status, self.state.failure = status, failure
        self.record(status, text)
        self.save()
        self.dismiss()

    # To the sites

    def task_of(self, site: str) -> TaskId | None:
        round_ = self.state.round
        part = round_.parts.get(site) if round_ and self.state.status == "running" else None
        return part.task if part and part.result is None and part.absent is None else None

    def task(self, site: str) -> Task | None:
        state, task = self.state, self.task_of(site)
        if task is None or state.round is None or state.cursor.step is None:
            return None
        base = state.members[site].base
        seed = None if base else state.seed
        return Task(task, state.cursor.step, state.cursor.filter, state.round.state, base, seed)

    def orders(self, site: str, known: TaskId | None = None, finished: bool = False) -> Orders:
        state, task = self.state, self.task_of(site)
        details = None if task == known else self.task(site)
        resend = finished and task is not None and task == known
        lost_after, serial = state.rules.lost_after, self.links[site].next_serial()
        return Orders(lost_after, state.assignment, task, details, resend, serial=serial)

    def send_orders(self, site: str) -> None:
        if self.links[site].connected:
            self._out.append(Send(site, self.orders(site)))

    # To the Aggregator

    def drive(self) -> None:
        state, inputs, absent = self.state, None, {}
        if state.round:
            parts = state.round.parts.items()
            inputs = [
                SiteInput(site, part.result.join, part.result.state)
                for site, part in parts
                if part.result and part.result.state
            ]
            absent = {site: part.absent for site, part in parts if part.absent}
        initial = None if state.own else state.checkpoint
        job = Advance(state.cursor, initial, inputs, absent, state.revise, state.updates)
        self.save()
        self._out.append(Drive(state, job))

    def dismiss(self) -> None:
        self._out.append(Dismiss(self.state))
