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
from typing import Any

from convoyfl.errors import AGGREGATOR, Failure
from convoyfl.protocol.messages import Status
from convoyfl.protocol.reports import EVENT_KINDS, Event, RunInfo


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d', time.gmtime())}-{secrets.token_hex(4)}"


@dataclass(frozen=True)
class StepRecord:
    """An aggregator step, or one site's part of a round, in a run with `checkpoint=True`."""

    step: str
    origin: str
    round: int
    output: str
    state: Callable[[], dict[str, Any]] = field(repr=False)


class Run(ABC):
    def __init__(self, run_id: str) -> None:
        self.id = run_id

    @abstractmethod
    def info(self) -> RunInfo:
        """Where the run stands: who has reported, who is absent, and what it is waiting for."""

    @property
    def status(self) -> Status:
        return self.info().status

    @property
    def round(self) -> int:
        """The number of rounds joined so far."""
        return self.info().round

    @property
    def failures(self) -> list[Failure]:
        """Every failure so far, including those that the run survived."""
        return [event.failure for event in self.history(["failure"]) if event.failure]

    def wait(self, timeout: float | None = None) -> "Run":
        """Wait for the end, and put the final or last known state in the submitting flow.

        Raises `ExperimentFailed` or `ExperimentStopped` unless the run completed. The wait
        outlasts a restart of the Director. After `timeout` seconds it raises TimeoutError, and
        the run goes on.
        """
        self._wait(timeout, threading.Event())
        return self

    def __await__(self) -> Generator[Any, None, "Run"]:
        async def in_thread() -> "Run":
            given_up = threading.Event()
            own = ThreadPoolExecutor(1)  # a few long waits would fill the loop's shared one
            try:
                await asyncio.wrap_future(own.submit(self._wait, None, given_up))
            finally:
                given_up.set()
                own.shutdown(wait=False)
            return self

        return in_thread().__await__()

    @abstractmethod
    def stop(self) -> None:
        """End the run, and put the last known state in the flow. Harmless once it has ended."""

    @abstractmethod
    def skip(self, site: str) -> None:
        """Stop waiting for a site in this round. It counts as a straggler."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """The flow's attributes as the last aggregator step that finished left them."""

    @abstractmethod
    def events(self) -> Iterator[Event]:
        """The run's history from its start, followed live until it ends."""

    def history(self, kinds: Iterable[str] | None = None) -> list[Event]:
        """The events so far, or only those of some kinds."""
        if kinds is None:
            return self._history(None)
        wanted = [kinds] if isinstance(kinds, str) else list(kinds)
        for kind in wanted:
            if kind not in EVENT_KINDS:
                raise ValueError(f"No event is a {kind!r}. The kinds: {', '.join(EVENT_KINDS)}.")
        return self._history(wanted)

    def metrics(self) -> list[dict[str, Any]]:
        """A row for each `log_metrics` call, with `round`, `origin`, `step` and its numbers."""
        rows: list[dict[str, Any]] = []
        for event in self.history(["metrics"]):
            row: dict[str, Any] = {}
            calls = set(event.data.get("calls", ()))  # a stored event may lack them
            for index, (step, name, value) in enumerate(event.data["values"]):
                if name in ("round", "origin", "step"):
                    name += "_"
                if index in calls or row.get("step") != step or name in row:
                    row = {"round": event.round, "origin": event.site, "step": step}
                    rows.append(row)
                row[name] = value
        return rows

    def steps(self) -> list[StepRecord]:
        """With `checkpoint=True`, each step's output and the state that it handed on."""
        records, printed = [], defaultdict(list)
        for event in self.history(["step", "output"]):
            if event.kind == "output":
                printed[event.site].append(event)
            else:
                # A site may have printed in earlier rounds, from which it was then absent.
                since = 0 if event.site == AGGREGATOR else event.round
                lines = (each.text for each in printed.pop(event.site, ()) if each.round >= since)
                output = "".join(f"{line}\n" for line in lines)
                state = partial(self._step_state, event)
                records.append(StepRecord(event.text, event.site or "", event.round, output, state))
        return records

    @abstractmethod
    def _wait(self, timeout: float | None, given_up: threading.Event) -> None: ...

    @abstractmethod
    def _history(self, kinds: list[str] | None) -> list[Event]: ...

    @abstractmethod
    def _step_state(self, event: Event) -> dict[str, Any]: ...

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
        info = self.info()
        rows = [("run", self.id), ("flow", info.flow), ("status", info.status)]
        rows += [("rounds joined", str(info.round)), *(("now", w.sentence) for w in info.waits)]
        rows += [(f"{f.origin}, round {f.round}", f.summary) for f in self.failures[-10:]]
        cells = (
            f'<tr><th style="text-align:right">{html.escape(name)}</th>'
            f'<td style="text-align:left">{html.escape(value)}</td></tr>'
            for name, value in rows
        )
        return f"<table>{''.join(cells)}</table>"
