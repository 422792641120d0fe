"""The core's decisions on their way into the journal. Those that coincide share one commit."""

import asyncio
import secrets
import time
from collections.abc import Callable

from msgspec.structs import replace

from convoyfl import limits
from convoyfl.core.director.recollection import Recollection
from convoyfl.core.director.state import RunState
from convoyfl.director.journal import Journal
from convoyfl.errors import StorageError
from convoyfl.node import crashpoints
from convoyfl.protocol.events import HistoryEvent, SiteReported
from convoyfl.protocol.messages import ENDED, Experiment
from convoyfl.protocol.reports import RunInfo

_PAGE_BYTES = 2 * limits.MIB
_RECOLLECTIONS_CACHED = 256  # besides those of the runs that are going on


class Recorder:
    """Gathers what is to be written, until `commit`.

    Reads see what is not yet committed too, so a full disk cannot hide a failure from users.
    """

    def __init__(self, journal: Journal, describe: Callable[[RunState], RunInfo]) -> None:
        self.unsaved: dict[str, RunState] = {}
        self.commits = 0  # those that failed included
        # Each is called with a run's id and its event, at once, and so before the commit.
        self.observers: list[Callable[[str, HistoryEvent | SiteReported], None]] = []
        self._journal = journal
        self._describe = describe
        self._events: list[tuple[str, HistoryEvent]] = []
        self._admitted: dict[str, Experiment | None] = {}
        self._last_numbers: dict[str, int] = {}  # of the events of each run that is going on
        self._waiters: dict[str, dict[asyncio.Event, bool]] = {}  # True: for the run's end only
        self._life = secrets.randbits(63)  # as in `Moment`
        self._recollections: dict[str, Recollection] = {}  # as committed

    @property
    def is_behind(self) -> bool:
        """Whether anything is waiting for a commit."""
        return bool(self.unsaved or self._events)

    # Writing

    def admit(self, run: str, experiment: Experiment | None) -> None:
        """A run is submitted or resumed, and goes to the end of the queue with its next save.

        With no `experiment` it keeps the one that it has.
        """
        self._admitted[run] = experiment or self._admitted.get(run)

    def save(self, state: RunState) -> None:
        self.unsaved[state.id] = state

    def record(self, run: str, event: HistoryEvent | SiteReported) -> None:
        """Add an event to a run's history, with the next number and the time."""
        for observe in self.observers:
            observe(run, event)
        if not isinstance(event, SiteReported):
            last = self._last_numbers.get(run) or self._journal.history.last_number(run)
            number = self._last_numbers[run] = last + 1
            self._events.append((run, replace(event, number=number, time=time.time())))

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
                self._last_numbers.pop(run, None)
                self._journal.history.forget(run)
            self.unsaved = {}
            self._events = []
            self._admitted = {}
        except StorageError:
            for run in touched:
                self._journal.history.forget(run)
            raise
        finally:
            self.commits += 1
            self._wake_waiters(touched, ended)

    def _write(self) -> None:
        journal = self._journal
        recollections = {
            run: self.recollection(run).after_saving(state, self._life)
            for run, state in self.unsaved.items()
        }
        with journal.transaction():
            for run, state in self.unsaved.items():
                if run in self._admitted:
                    journal.add_run(state, self._admitted[run])
                summary = self._describe(state) if state.status in ENDED else None
                journal.save_run(state, summary, recollections[run])
            for run, event in self._events:
                journal.history.add(run, event.number, event.kind, event)
        self._recollections |= recollections

    def delete(self, state: RunState) -> None:
        """Delete a run from the journal at once, with all of it that was waiting."""
        run = state.id
        self._journal.delete_run(state)
        self._admitted.pop(run, None)
        self.unsaved.pop(run, None)
        self._last_numbers.pop(run, None)
        self._events = [(each, event) for each, event in self._events if each != run]

    # Reading

    def recollection(self, run: str) -> Recollection:
        """As committed, unlike the other reads, since sites are told of it."""
        if run not in self._recollections:
            if len(self._recollections) > _RECOLLECTIONS_CACHED + len(self._last_numbers):
                self._recollections.clear()
            self._recollections[run] = self._journal.recollection(run)
        return self._recollections[run]

    def run(self, run: str) -> RunState | None:
        return self.unsaved.get(run) or self._journal.run(run)

    def experiment(self, run: str) -> Experiment:
        return self._admitted.get(run) or self._journal.experiment(run)

    def bundle_names(self, run: str) -> tuple[str, list[str]]:
        """The flow's module and all those shipped, or nothing if the source is lost."""
        try:
            bundle = self.experiment(run).bundle
        except StorageError:
            return "", []
        return bundle.main, [module.name for module in bundle.modules]

    def events(
        self, run: str, after: int, kinds: list[str] | None
    ) -> tuple[list[HistoryEvent], bool]:
        """One page of the events after a number, and whether there are more."""
        events, more = self._journal.history.read(run, after, kinds, _PAGE_BYTES)
        if not more:
            for each, event in self._events:
                if each == run and event.number > after and (kinds is None or event.kind in kinds):
                    events.append(event)
        return events, more

    # Waiting

    async def changed(self, run: str, timeout: float, only_end: bool = False) -> None:
        """Wait for a commit that touches the run, or ends it, but no longer than `timeout`."""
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

    def _wake_waiters(self, touched: set[str], ended: set[str]) -> None:
        for run in touched:
            for waiter, only_end in self._waiters.get(run, {}).items():
                if run in ended or not only_end:
                    waiter.set()
