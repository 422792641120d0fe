"""A run in the user's own process.

It runs the steps one after another, in the caller's thread or, in the background, in a thread of
its own. Its status goes from "running" to the first end that is reached, and never changes again:

    a step names no next one             completed
    a step raises, or is refused         failed
    `stop`, or KeyboardInterrupt         stopped
"""

import ctypes
import itertools
import math
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from msgspec.structs import replace

from convoyfl.codec.refusal import Refused
from convoyfl.errors import AGGREGATOR, ExperimentStopped, Failure, Kind
from convoyfl.flow.aggregator_guard import AggregatorGuard
from convoyfl.flow.handle import Run, new_run_id
from convoyfl.flow.participants import Aggregator
from convoyfl.flow.recording import recording
from convoyfl.flow.sides import AggregatorSide, Inputs, agreed_join
from convoyfl.flow.spec import FLSpec, blank, is_latest_run
from convoyfl.local.sites import Report, Sites, enforce
from convoyfl.local.snapshots import Snapshot, Snapshots
from convoyfl.protocol import events
from convoyfl.protocol.events import Event
from convoyfl.protocol.jobs import Cursor
from convoyfl.protocol.messages import ENDED, Metric, Status, TypeRule
from convoyfl.protocol.reports import RunInfo

_ENDINGS = {
    "completed": events.RunCompleted,
    "failed": events.RunFailed,
    "stopped": events.RunStopped,
}


class _Stop(BaseException):
    """Raised in the run's thread by `stop`. A step's `except Exception` does not catch it."""


class LocalRun(Run):
    """A blocking run works on the user's flow object, and a background run on a copy of it."""

    def __init__(
        self,
        flow: FLSpec,
        aggregator: Aggregator,
        make_sites: Callable[[], Sites],
        type_rule: TypeRule | None,
        blocking: bool,
    ) -> None:
        super().__init__(new_run_id())
        self._flow = flow
        self._attributes = vars(flow) if blocking else {}
        self._runtime = flow.runtime
        self._aggregator = aggregator
        self._make_sites = make_sites
        self._type_rule = type_rule
        self._blocking = blocking
        self._keeps_steps = flow.checkpoint
        self._submitted = time.time()
        self._status: Status = "running"
        self._joined = 0
        self._step: str | None = None
        self._sites: Sites | None = None
        self._error: BaseException | None = None
        self._failure: Failure | None = None
        self._events: list[Event] = []
        self._steps: dict[int, Snapshot] = {}  # by the number of the step's event
        # Blocks take the lock itself, and not the condition. A condition's `__enter__` is Python
        # code, so `_Stop` could be raised in it after the lock is taken, and nothing would free it.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._thread = threading.current_thread()
        self._applied = blocking  # whether the user's flow object has the run's state
        self._snapshots: Snapshots | None = None
        self._last: Snapshot | None = None  # a background run's last known state
        if flow.checkpoint or not blocking:
            self._snapshots = Snapshots(type(flow).__module__)
            if not blocking:
                self._last = self._snapshots.take(vars(flow))

    def start(self) -> None:
        """Begin the run. A blocking run then behaves as `wait` does."""
        if self._last is None:
            self._execute(self._flow)
            # Copied, or the flow's next run would change what `state()` gives for this one.
            self._attributes = dict(self._attributes)
            self.wait()
        else:
            copy = blank(type(self._flow), self._runtime, self._last.load())
            self._thread = threading.Thread(target=self._execute, args=(copy,), daemon=True)
            self._thread.start()

    def info(self) -> RunInfo:
        return RunInfo(
            id=self.id,
            flow=type(self._flow).__name__,
            owner="",
            status=self._status,
            generation=1,
            round=self._joined,
            sites=self._runtime.collaborators,
            submitted=self._submitted,
            failure=self._failure,
        )

    def _history(self, kinds: list[str] | None) -> list[Event]:
        return [event for event in self._events.copy() if kinds is None or event.kind in kinds]

    def events(self) -> Iterator[Event]:
        for number in itertools.count():
            with self._lock:
                while number == len(self._events):
                    if self._status in ENDED:
                        return
                    self._changed.wait()
            yield self._events[number]

    def state(self) -> dict[str, Any]:
        with self._lock:
            return self._last.load() if self._last else dict(self._attributes)

    def skip(self, site: str) -> None:
        raise ValueError("LocalRuntime has no stragglers to skip: every selected site runs.")

    def stop(self) -> None:
        with self._lock:
            running = self._status not in ENDED
            if running:
                self._end("stopped")
                # Takes effect at the thread's next Python instruction. A thread cannot be killed.
                thread = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Stop))
        if running and not self._blocking:
            self._thread.join(1)
        if running or is_latest_run(self._flow, self):
            self._apply()

    def _wait(self, timeout: float | None, given_up: threading.Event) -> None:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        with self._lock:
            while self._status not in ENDED:
                if given_up.is_set():
                    return
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"Run {self.id} has not ended, and goes on.")
                self._changed.wait(min(deadline - time.monotonic(), 0.2))
        self._apply()
        if self._error:
            raise self._error
        if self._status == "stopped":
            raise ExperimentStopped(self.id)

    def _step_state(self, event: Event) -> dict[str, Any]:
        return self._steps[event.number].load()

    def _apply(self) -> None:
        """Put the run's state in the user's flow. Once only, so as not to undo their changes."""
        with self._lock:
            if not self._applied:
                state = self.state()
                self._applied = True
                vars(self._flow).clear()
                vars(self._flow).update(state)

    def _execute(self, flow: FLSpec) -> None:
        # Two blocks, since `_Stop` may also arrive while a failure is being recorded.
        try:
            try:
                self._record(events.Started(round=0))
                self._sites = self._make_sites()
                # Around the participants' callables too, whose prints must not fail either.
                with closing(self._sites) as sites, recording(wanted=False):
                    sites.start()
                    private = self._aggregator.load_private_attributes()
                    self._run_steps(AggregatorSide(flow, private), sites)
                self._end("completed")
            except _Stop:
                raise
            except BaseException as error:
                self._fail(error)
        except _Stop:
            pass

    def _run_steps(self, side: AggregatorSide, sites: Sites) -> None:
        guard = AggregatorGuard(side, [self._type_rule], type(side.flow).__module__)
        step: str | None = "start"
        reports: list[Report] = []
        while step and self._status not in ENDED:
            self._step = step
            items = (
                blank(type(side.flow), self._runtime, each.attributes | {"input": each.site})
                for each in reports
            )
            with recording(self._keeps_steps) as output:
                cursor, names = side.step(step, Inputs(items) if reports else None)
            if reports:
                self._joined += 1
                attendance = events.Attendance({each.site: None for each in reports}, absent={})
                self._record(events.RoundJoined(attendance, round=self._joined))
            self._record_step(AGGREGATOR, step, vars(side.flow), side.take_metrics(), output())
            step = cursor.step
            reports = []
            if names:
                # Only this is guarded. The rest of the state goes to the user, whose data it is.
                sent = side.broadcast(cursor)
                enforce(guard, side.private, sent)
                reports = self._fan_out(sites, cursor, names, sent)
                step = agreed_join({each.site: each.join for each in reports})

    def _fan_out(
        self, sites: Sites, cursor: Cursor, names: list[str], sent: dict[str, Any]
    ) -> list[Report]:
        reports = sites.run_round(cursor, names, sent)
        for each in reports:
            self._record_step(
                each.site, cursor.step or "", each.attributes, each.metrics, each.output
            )
        return reports

    def _record_step(
        self, origin: str, step: str, attributes: dict[str, Any], metrics: list[Metric], output: str
    ) -> None:
        round_ = self._round_of(origin)
        if metrics:
            self._record(events.MetricsLogged(events.Logged.of(metrics), round=round_, site=origin))
        is_last_known = origin == AGGREGATOR and not self._blocking
        if self._snapshots is None or not (is_last_known or self._keeps_steps):
            return
        snapshot = self._snapshots.take(attributes)
        with self._lock:
            if self._status in ENDED:
                return
            if is_last_known:
                self._last = snapshot
            if not self._keeps_steps:
                self._snapshots.keep_only(snapshot)
                return
            if output:
                text = output.removesuffix("\n")
                self._record(events.Printed(round=round_, text=text, site=origin))
            number = self._record(events.StepKept(round=round_, text=step, site=origin))
            self._steps[number] = snapshot

    def _round_of(self, origin: str) -> int:
        """Sites work in the round that has yet to be joined."""
        return self._joined if origin == AGGREGATOR else self._joined + 1

    def _fail(self, error: BaseException) -> None:
        origin, step = (self._sites and self._sites.running) or (AGGREGATOR, self._step)
        kind: Kind = "policy" if isinstance(error, Refused) else "exception"
        text = "".join(traceback.format_exception(error))
        with self._lock:
            if self._status in ENDED:
                return
            self._error = error
            if isinstance(error, KeyboardInterrupt):
                self._end("stopped")
                return
            round_ = self._round_of(origin)
            self._failure = Failure(origin, kind, step, round_, text)
            self._record(events.FailureNoted(round=round_, site=origin, failure=self._failure))
            self._end("failed")

    def _end(self, status: Status) -> None:
        with self._lock:
            if self._status not in ENDED:
                self._record(_ENDINGS[status](round=self._joined))
                self._status = status

    def _record(self, event: Event) -> int:
        """Add an event to the history, and return the number that it got."""
        with self._lock:
            number = len(self._events) + 1
            self._events.append(replace(event, number=number, time=time.time()))
            self._changed.notify_all()
            return number
