"""The handle of a run, the same on every runtime."""

import asyncio
import html
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self, TypeVar

from convoyfl.errors import AGGREGATOR, Failure
from convoyfl.protocol.events import (
    EVENT_KINDS,
    Event,
    FailureNoted,
    MetricsLogged,
    Printed,
    StepKept,
    kinds_of,
)
from convoyfl.protocol.messages import Status
from convoyfl.protocol.reports import RunInfo

E = TypeVar("E", bound=Event)


def new_run_id() -> str:
    """The day in UTC and a random part, such as "20270102-5db8006e"."""
    return f"{time.strftime('%Y%m%d', time.gmtime())}-{secrets.token_hex(4)}"


@dataclass(frozen=True)
class StepRecord:
    """An aggregator step, or one site's part of a round, in a run with `checkpoint=True`.

    `origin` is the site's name or "aggregator", and `output` is what was printed there. `state()`
    loads the attributes that were handed on; none is loaded until it is called.
    """

    step: str
    origin: str
    round: int
    output: str
    state: Callable[[], dict[str, Any]] = field(repr=False)


class Run(ABC):
    """A run of a flow, to watch, wait for, stop and look into. `flow.run()` returns one.

        run = flow.run(mode="async")
        print(run.id, run.status)
        run.wait()
        print(run.metrics())

    In a federation the run belongs to the Director, and goes on if this process ends. Its `id` is
    all that is needed to come back to it, from any process: `runtime.attach(run_id)`. Each question
    then goes to the Director, and raises `ConnectionError` if that cannot be reached for 5 seconds.
    `wait` and `stop` instead keep trying for as long as it is away.

    Under `LocalRuntime` the run lives in this process, and ends with it.

    Two handles are equal if they are of the same run.
    """

    id: str

    def __init__(self, run_id: str) -> None:
        self.id = run_id

    # Where it stands

    @abstractmethod
    def info(self) -> RunInfo:
        """Where the run stands: who has reported, who is absent, and what it is waiting for.

        The answer is of one moment, and does not change afterwards.

            for wait in run.info().waits:
                print(wait.names, wait.reason, wait.left)
        """

    @property
    def status(self) -> Status:
        """One of "queued", "running", "completed", "failed" and "stopped".

        A run is queued until its sites are free, online and willing. Only "completed" is final:
        in a federation, a failed or stopped run goes on with `flow.run(resume=run.id)`.
        """
        return self.info().status

    @property
    def round(self) -> int:
        """The number of rounds joined so far. One that is still open does not count."""
        return self.info().round

    @property
    def failures(self) -> list[Failure]:
        """Every failure so far, oldest first, including those that the run survived.

        A completed run can have failures, so look here before trusting that every site took part:

            for failure in run.failures:
                print(failure.round, failure.origin, failure.summary)
        """
        return [event.failure for event in self._events_of(FailureNoted)]

    # Waiting and steering

    def wait(self, timeout: float | None = None) -> Self:
        """Wait for the end, and put the final or last known state in the submitting flow.

        Returns this handle if the run has completed, and otherwise raises `ExperimentFailed` or
        `ExperimentStopped`. Under `LocalRuntime` a step's own exception is raised as it is.

        The wait outlasts a restart of the Director. After `timeout` seconds it raises TimeoutError;
        the run goes on, and can be waited for again.
        """
        self._wait(timeout, threading.Event())
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        """`await run` is `wait()` for asyncio. Cancelling it ends the wait, and not the run."""

        async def in_thread() -> Self:
            given_up = threading.Event()
            executor = ThreadPoolExecutor(1)  # a few long waits would fill the loop's shared one
            try:
                await asyncio.wrap_future(executor.submit(self._wait, None, given_up))
            finally:
                given_up.set()
                executor.shutdown(wait=False)
            return self

        return in_thread().__await__()

    @abstractmethod
    def stop(self) -> None:
        """End the run, and put the last known state in the submitting flow.

        Steps that are running are cut short. It returns once the run is stopped, and is harmless
        if the run has already ended. In a federation, results that have come in are kept for a
        resume.
        """

    @abstractmethod
    def skip(self, site: str) -> None:
        """Stop waiting for a site in this round. It counts as a straggler, and is in the next.

        Raises ValueError if the run is not waiting for that site, or the round cannot be joined
        without it. Under `LocalRuntime`, where every selected site runs, it always does.
        """

    # What it has produced

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """The flow's attributes as the last aggregator step that finished left them.

        It can be called while the run goes on, and after a failure: `run.state()["model"]`.
        Objects of classes that this process has not imported come as stand-ins with their
        attributes.
        """

    @abstractmethod
    def events(self) -> Iterator[Event]:
        """The run's history from its start, followed live until the run ends.

        Leaving the loop early does nothing to the run:

            for event in run.events():
                if event.kind == "round_joined" and is_good_enough(run.state()):
                    run.stop()
                    break
        """

    def history(self, kinds: Iterable[str] | None = None) -> list[Event]:
        """The events so far, oldest first, without waiting for more.

        `kinds` chooses among them, as in `run.history(["notice", "failure"])`. A kind that does
        not exist raises ValueError, with a list of those that do.
        """
        if kinds is None:
            return self._history(None)
        wanted = [kinds] if isinstance(kinds, str) else list(kinds)
        for kind in wanted:
            if kind not in EVENT_KINDS:
                raise ValueError(f"No event is a {kind!r}. The kinds: {', '.join(EVENT_KINDS)}.")
        return self._history(wanted)

    def metrics(self) -> list[dict[str, Any]]:
        """A row for each `log_metrics` call, with `round`, `origin`, `step` and its numbers.

        A metric that has one of those three names gets an underscore after it. In a federation, a
        site's rows appear once its round is joined. The rows are ready for pandas:

            pandas.DataFrame(run.metrics()).groupby("round")["loss"].mean()
        """
        return [row for event in self._events_of(MetricsLogged) for row in _rows(event)]

    def steps(self) -> list[StepRecord]:
        """Each aggregator step and each site's task, with its output and the state it handed on.

        The list is empty unless the flow was made with `checkpoint=True`.

            for record in run.steps():
                print(record.round, record.origin, record.step, sorted(record.state()))
        """
        records = []
        printed: dict[str | None, list[Event]] = defaultdict(list)  # since each origin's last step
        for event in self._history(kinds_of(StepKept, Printed)):
            if isinstance(event, Printed):
                printed[event.site].append(event)
                continue
            # A site may have printed in earlier rounds, from which it was then absent.
            since = 0 if event.site == AGGREGATOR else event.round
            lines = (each.text for each in printed.pop(event.site, ()) if each.round >= since)
            output = "".join(f"{line}\n" for line in lines)
            state = partial(self._step_state, event)
            records.append(StepRecord(event.text, event.site or "", event.round, output, state))
        return records

    def _events_of(self, kind: type[E]) -> list[E]:
        return [event for event in self._history(kinds_of(kind)) if isinstance(event, kind)]

    # What each runtime supplies, besides the abstract methods above

    @abstractmethod
    def _wait(self, timeout: float | None, given_up: threading.Event) -> None:
        """As `wait`, but return soon after another thread has set `given_up`."""

    @abstractmethod
    def _history(self, kinds: list[str] | None) -> list[Event]:
        """As `history`, with kinds that are known to exist."""

    @abstractmethod
    def _step_state(self, event: Event) -> dict[str, Any]:
        """The state that a `StepKept` event stands for."""

    # As a value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        try:
            info = self.info()
        except ConnectionError:
            return f"<Run {self.id}>"
        return f"<Run {self.id}: {info.flow}, {info.status}, {info.round} rounds joined>"

    def _repr_html_(self) -> str:
        """How a notebook shows the run."""
        info = self.info()
        rows = [
            ("run", self.id),
            ("flow", info.flow),
            ("status", info.status),
            ("rounds joined", str(info.round)),
        ]
        rows += [("now", wait.sentence) for wait in info.waits]
        for failure in self.failures[-10:]:
            rows.append((f"{failure.origin}, round {failure.round}", failure.summary))
        cells = (
            f'<tr><th style="text-align:right">{html.escape(name)}</th>'
            f'<td style="text-align:left">{html.escape(value)}</td></tr>'
            for name, value in rows
        )
        return f"<table>{''.join(cells)}</table>"


def _rows(event: MetricsLogged) -> list[dict[str, Any]]:
    """Part an event's numbers into the calls that logged them."""
    rows: list[dict[str, Any]] = []
    row: dict[str, Any] = {}
    calls = set(event.logged.calls or ())
    for index, (step, name, value) in enumerate(event.logged.values):
        if name in ("round", "origin", "step"):
            name += "_"
        # Where a stored event lacks its calls, a new step or a repeated name shows the next one.
        if index in calls or row.get("step") != step or name in row:
            row = {"round": event.round, "origin": event.site, "step": step}
            rows.append(row)
        row[name] = value
    return rows
