"""The core's decisions on their way into the journal. Those that coincide share one commit."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable

from msgspec.structs import replace

from convoyfl import limits
from convoyfl.core.director.state import Record, RunState
from convoyfl.core.past import Recollection
from convoyfl.director.journal import Journal
from convoyfl.errors import StorageError
from convoyfl.node import crashpoints
from convoyfl.protocol.messages import ENDED, Experiment
from convoyfl.protocol.reports import Event, RunInfo

log = logging.getLogger("convoyfl")

_PAGE_BYTES = 2 * limits.MIB
_LOG_DELAY = 0.02
_RECOLLECTIONS_CACHED = 256
_ROUTINE = ("round_opened", "reported", "round_joined")
_QUIET = ("output", "metrics", "step")


class Ledger:
    """Reads see what is not yet committed too, so a full disk cannot hide a failure from users."""

    def __init__(self, journal: Journal, describe: Callable[[RunState], RunInfo]) -> None:
        self.unsaved: dict[str, RunState] = {}
        self.commits = 0
        self.observer: Callable[[Event], None] | None = None  # set while the monitoring port is on
        self._journal = journal
        self._describe = describe
        self._events: list[tuple[str, Event]] = []
        self._unlogged: list[tuple[str, Event]] = []
        self._added: dict[str, Experiment | None] = {}
        self._numbers: dict[str, int] = {}
        self._waiters: dict[str, dict[asyncio.Event, bool]] = {}
        self._life = secrets.randbits(63)
        self._recollections: dict[str, Recollection] = {}  # as committed

    @property
    def is_behind(self) -> bool:
        return bool(self.unsaved or self._events)

    def add(self, run: str, experiment: Experiment | None) -> None:
        self._added[run] = experiment or self._added.get(run)

    def record(self, record: Record) -> None:
        run, event = record.run, record.event
        if self.observer:
            self.observer(event)
        if event.kind not in _QUIET:
            self._log_soon(run, event)
        if record.keep:
            last = self._numbers.get(run) or self._journal.history.last_number(run)
            number = self._numbers[run] = last + 1
            self._events.append((run, replace(event, number=number, time=time.time())))

    def _log_soon(self, run: str, event: Event) -> None:
        """A round's routine lines come a moment later, so that no task or step waits for them."""
        self._unlogged.append((run, event))
        if event.kind not in _ROUTINE:
            self.write_log()
        elif len(self._unlogged) == 1:
            asyncio.get_running_loop().call_later(_LOG_DELAY, self.write_log)

    def write_log(self) -> None:
        lines, self._unlogged = self._unlogged, []
        for run, event in lines:
            context = {"run": run, "round": event.round, "site": event.site}
            log.log(
                logging.WARNING if event.failure else logging.INFO, event.sentence, extra=context
            )

    def commit(self) -> None:
        """Raises `StorageError` with nothing lost, so it can be tried again."""
        if not self.is_behind:
            return
        touched = {*self.unsaved, *(run for run, _ in self._events)}
        ended = {run for run, state in self.unsaved.items() if state.status in ENDED}
        try:
            crashpoints.reach("director.before_commit")
            self._write()
            crashpoints.reach("director.after_commit")
            for run in ended:
                self._numbers.pop(run, None)
                self._journal.history.forget(run)
            self.unsaved, self._events, self._added = {}, [], {}
        except StorageError:
            for run in touched:
                self._journal.history.forget(run)
            raise
        finally:
            self.commits += 1
            for run in touched:
                for waiter, only_end in self._waiters.get(run, {}).items():
                    if run in ended or not only_end:
                        waiter.set()

    def _write(self) -> None:
        journal = self._journal
        recollections = {
            run: self.recollection(run).after_saving(state, self._life)
            for run, state in self.unsaved.items()
        }
        with journal.transaction():
            for run, state in self.unsaved.items():
                if run in self._added:
                    journal.add_run(state, self._added[run])
                summary = self._describe(state) if state.status in ENDED else None
                journal.save_run(state, summary, recollections[run])
            for run, event in self._events:
                journal.history.add(run, event.number, event.kind, event)
        self._recollections |= recollections

    def recollection(self, run: str) -> Recollection:
        if run not in self._recollections:
            if len(self._recollections) > _RECOLLECTIONS_CACHED + len(self._numbers):
                self._recollections.clear()
            self._recollections[run] = self._journal.recollection(run)
        return self._recollections[run]

    def run(self, run: str) -> RunState | None:
        return self.unsaved.get(run) or self._journal.run(run)

    def experiment(self, run: str) -> Experiment:
        return self._added.get(run) or self._journal.experiment(run)

    def bundle_names(self, run: str) -> tuple[str, list[str]]:
        """The flow's module and all those shipped, or nothing if the source is lost."""
        try:
            bundle = self.experiment(run).bundle
        except StorageError:
            return "", []
        return bundle.main, [module.name for module in bundle.modules]

    def events(self, run: str, after: int, kinds: list[str] | None) -> tuple[list[Event], bool]:
        events, more = self._journal.history.read(run, after, kinds, _PAGE_BYTES)
        if not more:
            waiting = (
                event for each, event in self._events if each == run and event.number > after
            )
            events += (event for event in waiting if kinds is None or event.kind in kinds)
        return events, more

    def delete(self, state: RunState) -> None:
        run = state.id
        self._journal.delete_run(state)
        self._added.pop(run, None)
        self.unsaved.pop(run, None)
        self._numbers.pop(run, None)
        self._events = [each for each in self._events if each[0] != run]

    async def changed(self, run: str, timeout: float, only_end: bool = False) -> None:
        waiter = asyncio.Event()
        self._waiters.setdefault(run, {})[waiter] = only_end
        try:
            await asyncio.wait_for(waiter.wait(), timeout)
        except TimeoutError:
            pass
        finally:
            del self._waiters[run][waiter]
            if not self._waiters[run]:
                del self._waiters[run]
