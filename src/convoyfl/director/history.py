"""The runs' events in the journal, with a cap on the kinds that a flow can make without end."""

from collections import deque
from dataclasses import dataclass, field

from msgspec import Raw

from convoyfl import limits
from convoyfl.director.records import EVENTS
from convoyfl.errors import AGGREGATOR, Failure, StorageError
from convoyfl.node.journal.database import Database
from convoyfl.protocol.events import FailureNoted, HistoryEvent, Notice, Printed, kinds_of
from convoyfl.protocol.messages import encode

_CAPPED: dict[str, type[Printed | Notice]] = dict(
    zip(kinds_of(Printed, Notice), (Printed, Notice), strict=True)
)
_ROW_BYTES = 100  # what a row takes besides its record, its entry in the index included
_LEFT_OUT = (
    f"[left out here: a run keeps the first {limits.OUTPUT_FIRST_BYTES // limits.MIB} MiB and the "
    f"latest {limits.OUTPUT_LATEST_BYTES // limits.MIB} MiB of its output, and of its notices]"
)


@dataclass
class _Kept:
    """A run's events of one kind: the first ones, one that will mark the gap, and the latest.

    Going through the stored rows gives the same parts again, so a restart needs no record of them.
    """

    first_bytes: int = 0
    gap: int | None = None  # the number of the first event that did not fit among the first
    is_gap_marked: bool = False
    latest: deque[tuple[int, int]] = field(default_factory=deque)  # each number and size
    latest_bytes: int = 0

    def count(self, number: int, record_bytes: int) -> None:
        size = record_bytes + _ROW_BYTES
        if self.first_bytes < limits.OUTPUT_FIRST_BYTES:
            self.first_bytes += size
        elif self.gap is None:
            self.gap = number
        else:
            self.latest.append((number, size))
            self.latest_bytes += size

    def take_excess(self) -> list[int]:
        """The numbers of the events that must now be removed."""
        excess = []
        while self.latest_bytes > limits.OUTPUT_LATEST_BYTES and len(self.latest) > 1:
            number, size = self.latest.popleft()
            self.latest_bytes -= size
            excess.append(number)
        return excess


class History:
    """Adds and reads events. Of a flood of output, a run keeps the beginning and the end."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._kept: dict[str, dict[str, _Kept]] = {}

    def add(self, run: str, number: int, kind: str, event: HistoryEvent | Raw) -> None:
        """Call within a transaction, and `forget` the run if that is not committed."""
        record = Raw(encode(event))
        kept = self._kept_of(run, kind) if kind in _CAPPED else None
        self._database.put(EVENTS, record, run, number, kind)
        if kept:
            kept.count(number, len(record))
            for excess in kept.take_excess():
                self._database.remove(EVENTS, run, excess)
                self._mark_gap(run, kind, kept)

    def forget(self, run: str) -> None:
        """Drop the tally that is held in memory. It is counted again when it is next needed."""
        self._kept.pop(run, None)

    def last_number(self, run: str) -> int:
        ((last,),) = self._database.query("SELECT max(number) FROM events WHERE run = ?", run)
        return int(last or 0)

    def read(
        self, run: str, after: int, kinds: list[str] | None, most_bytes: int
    ) -> tuple[list[HistoryEvent], bool]:
        """Events after a number, and whether there are more than fitted.

        A damaged one comes as a failure. A reader that would not see a failure gets an error.
        """
        choice = "" if kinds is None else f"AND kind IN ({', '.join('?' * len(kinds))})"
        sql = f"SELECT {EVENTS.columns} FROM events WHERE run = ? AND number > ? {choice}"
        events: list[HistoryEvent] = []
        for row in self._database.query(f"{sql} ORDER BY number", run, after, *(kinds or ())):
            if most_bytes <= 0:
                return events, True
            event = EVENTS.read(row)
            events.append(event or _damaged(run, row[1], kinds))
            most_bytes -= len(row[-1]) if event else _ROW_BYTES
        return events, False

    def _kept_of(self, run: str, kind: str) -> _Kept:
        by_kind = self._kept.setdefault(run, {})
        if kind not in by_kind:
            kept = _Kept()
            sql = "SELECT number, length(record) FROM events WHERE run = ? AND kind = ?"
            for number, size in self._database.query(f"{sql} ORDER BY number", run, kind):
                kept.count(number, size or 0)
            by_kind[kind] = kept
        return by_kind[kind]

    def _mark_gap(self, run: str, kind: str, kept: _Kept) -> None:
        """Write a line that says what is left out over the event that was set aside for it."""
        if kept.gap is not None and not kept.is_gap_marked:
            ((_, old),) = self._database.scan(EVENTS, run, kept.gap)
            mark: HistoryEvent = _CAPPED[kind](
                round=old.round if old else 0,
                text=_LEFT_OUT,
                site=AGGREGATOR,
                number=kept.gap,
                time=old.time if old else 0.0,
            )
            self._database.put(EVENTS, mark, run, kept.gap, kind)
            kept.is_gap_marked = True


def _damaged(run: str, number: int, kinds: list[str] | None) -> FailureNoted:
    text = (
        f"Entry {number} of the history of run {run} is damaged, and is left out. The run's state "
        f"does not depend on it. `convoy logs {run}` shows the rest."
    )
    failure = Failure(AGGREGATOR, "storage", None, 0, text)
    stand_in = FailureNoted(round=0, site=AGGREGATOR, failure=failure, number=number)
    if kinds is not None and stand_in.kind not in kinds:
        raise StorageError(text)
    return stand_in
