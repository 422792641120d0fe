"""The Director's journal: members, runs and their histories."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from convoyfl.core.state import RunState
from convoyfl.errors import StorageError
from convoyfl.messages import Experiment, encode
from convoyfl.reports import Event, RunInfo
from convoyfl.store.database import Database

_SCHEMA = """
CREATE TABLE members (
    name TEXT PRIMARY KEY, role TEXT NOT NULL, key TEXT, revoked INTEGER NOT NULL);
CREATE TABLE invitations (
    key TEXT PRIMARY KEY, name TEXT NOT NULL, role TEXT NOT NULL, used_by TEXT);
CREATE TABLE runs (
    id TEXT PRIMARY KEY, owner TEXT NOT NULL, status TEXT NOT NULL, queued INTEGER NOT NULL,
    summary BLOB, state BLOB NOT NULL);
CREATE TABLE experiments (run TEXT PRIMARY KEY, experiment BLOB NOT NULL);
CREATE TABLE events (
    run TEXT NOT NULL, number INTEGER NOT NULL, kind TEXT NOT NULL, event BLOB NOT NULL,
    PRIMARY KEY (run, number));
CREATE INDEX events_by_kind ON events (run, kind, number) WHERE kind IN ('failure', 'step');
"""

_read_state = msgspec.msgpack.Decoder(RunState).decode
_read_event = msgspec.msgpack.Decoder(Event).decode
_read_summary = msgspec.msgpack.Decoder(RunInfo).decode


class Journal(Database):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, _SCHEMA)

    def add_run(self, state: RunState, experiment: Experiment | None) -> None:
        """Put a new or resumed run at the end of the queue."""
        self.execute(
            "INSERT INTO runs VALUES (?, ?, ?, (SELECT coalesce(max(queued), 0) + 1 FROM runs "
            "WHERE status IN ('queued', 'running')), NULL, ?) "
            "ON CONFLICT (id) DO UPDATE SET queued = excluded.queued",
            (state.id, state.owner, state.status, encode(state)),
        )
        if experiment:
            self.execute("REPLACE INTO experiments VALUES (?, ?)", (state.id, encode(experiment)))

    def save_run(self, state: RunState, summary: RunInfo | None) -> None:
        self.execute(
            "UPDATE runs SET status = ?, summary = ?, state = ? WHERE id = ?",
            (state.status, summary and encode(summary), encode(state), state.id),
        )

    def add_events(self, events: Iterable[tuple[str, Event]]) -> None:
        rows = ((run, event.number, event.kind, encode(event)) for run, event in events)
        self.executemany("INSERT INTO events VALUES (?, ?, ?, ?)", rows)

    def delete_run(self, run: str) -> None:
        with self.transaction():
            self.execute("DELETE FROM runs WHERE id = ?", (run,))
            self.execute("DELETE FROM experiments WHERE run = ?", (run,))
            self.execute("DELETE FROM events WHERE run = ?", (run,))
        self.scrub()

    def run(self, run: str) -> RunState | None:
        row = self.execute("SELECT state FROM runs WHERE id = ?", (run,)).fetchone()
        return _read_state(row[0]) if row else None

    def unfinished_runs(self) -> list[RunState]:
        query = "SELECT state FROM runs WHERE status IN ('queued', 'running') ORDER BY queued"
        return [_read_state(state) for (state,) in self.execute(query)]

    def run_ids(self, owner: str | None) -> list[str]:
        query = "SELECT id FROM runs WHERE owner = coalesce(?, owner) ORDER BY rowid DESC LIMIT 500"
        return [run for (run,) in self.execute(query, (owner,))]

    def summaries(self, owner: str | None) -> dict[str, RunInfo | None]:
        """Every run, oldest first. Only one that has ended has a summary."""
        query = "SELECT id, summary FROM runs WHERE owner = coalesce(?, owner) ORDER BY rowid"
        return {run: row and _read_summary(row) for run, row in self.execute(query, (owner,))}

    def experiment(self, run: str) -> Experiment:
        row = self.execute("SELECT experiment FROM experiments WHERE run = ?", (run,)).fetchone()
        try:
            return msgspec.msgpack.decode(row[0] if row else b"", type=Experiment)
        except msgspec.DecodeError:
            raise StorageError(
                f"The stored source of run {run} is missing or damaged. Resume the run from its "
                "script, which sends the source again."
            ) from None

    def last_event(self, run: str) -> int:
        return (
            self.execute("SELECT max(number) FROM events WHERE run = ?", (run,)).fetchone()[0] or 0
        )

    def events(
        self, run: str, after: int, kinds: list[str] | None, most_bytes: int
    ) -> tuple[list[Event], bool]:
        """Events after a number, and whether there are more than fitted."""
        choice = ""
        if kinds is not None:
            indexed = "AND kind IN ('failure', 'step') " if {*kinds} <= {"failure", "step"} else ""
            choice = f"{indexed}AND kind IN ({', '.join('?' * len(kinds))})"
        query = f"SELECT event FROM events WHERE run = ? AND number > ? {choice} ORDER BY number"
        events, rows = list[Event](), self.execute(query, (run, after, *(kinds or ())))
        for (event,) in rows:
            if most_bytes <= 0:
                rows.close()
                return events, True
            events.append(_read_event(event))
            most_bytes -= len(event)
        return events, False
