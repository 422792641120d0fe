"""The Envoy's journal: what it holds of each run, its errors, and its operator's decisions."""

import time
from pathlib import Path

import msgspec

from convoyfl.core.envoy import Holding
from convoyfl.messages import Bundle, encode
from convoyfl.store.database import Database

_SCHEMA = """
CREATE TABLE holdings (run TEXT PRIMARY KEY, settled INTEGER NOT NULL, holding BLOB NOT NULL);
CREATE TABLE sources (
    hash TEXT PRIMARY KEY, bundle BLOB NOT NULL, verdict TEXT, decided REAL);
CREATE TABLE requests (
    run TEXT PRIMARY KEY, owner TEXT NOT NULL, source TEXT NOT NULL, time REAL NOT NULL,
    withdrawn INTEGER NOT NULL);
CREATE TABLE errors (
    time REAL NOT NULL, run TEXT NOT NULL, round INTEGER NOT NULL, step TEXT, text TEXT NOT NULL);
CREATE TABLE activity (only INTEGER PRIMARY KEY CHECK (only = 1), run TEXT, doing TEXT NOT NULL);
"""

_ERRORS_KEPT = 1000


class Journal(Database):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, _SCHEMA)

    def keep(self, holding: Holding) -> None:
        with self.transaction():
            self.execute(
                "INSERT INTO holdings VALUES (?, ?, ?) ON CONFLICT (run) "
                "DO UPDATE SET settled = excluded.settled, holding = excluded.holding",
                (holding.run, holding.settled, encode(holding)),
            )

    def holdings(self, *, settled_too: bool = False) -> list[Holding]:
        query = "SELECT holding FROM holdings WHERE ? OR NOT settled ORDER BY rowid"
        rows = self.execute(query, (settled_too,))
        return [msgspec.msgpack.decode(row, type=Holding) for (row,) in rows]

    def holding(self, run: str) -> Holding | None:
        row = self.execute("SELECT holding FROM holdings WHERE run = ?", (run,)).fetchone()
        return msgspec.msgpack.decode(row[0], type=Holding) if row else None

    def add_request(self, run: str, owner: str, bundle: Bundle) -> None:
        source = bundle.source_hash
        with self.transaction():
            self.execute(
                "INSERT OR IGNORE INTO sources VALUES (?, ?, NULL, NULL)", (source, encode(bundle))
            )
            self.execute(
                "INSERT INTO requests VALUES (?, ?, ?, ?, 0) ON CONFLICT (run) "
                "DO UPDATE SET source = excluded.source",
                (run, owner, source, time.time()),
            )
            self.audit(owner, "submitted", f"run {run}, source {source}")

    def source_of(self, run: str) -> str | None:
        row = self.execute("SELECT source FROM requests WHERE run = ?", (run,)).fetchone()
        return row[0] if row else None

    def times_offered(self, run: str) -> int:
        """How often the run has come with a source that it did not have just before."""
        query = "SELECT count(*) FROM audit WHERE action = 'submitted' AND instr(detail, ?) = 1"
        return int(self.execute(query, (f"run {run}, ",)).fetchone()[0])

    def bundle(self, source: str) -> Bundle:
        (row,) = self.execute("SELECT bundle FROM sources WHERE hash = ?", (source,)).fetchone()
        return msgspec.msgpack.decode(row, type=Bundle)

    def verdict(self, source: str) -> str | None:
        """`pending`, `approved`, `rejected`, or None if nobody was ever asked."""
        row = self.execute("SELECT verdict FROM sources WHERE hash = ?", (source,)).fetchone()
        return row[0] if row else None

    def set_verdict(self, source: str, verdict: str) -> None:
        with self.transaction():
            query = "UPDATE sources SET verdict = ?, decided = ? WHERE hash = ?"
            self.execute(query, (verdict, time.time(), source))

    def has_left(self, run: str) -> bool:
        query = "SELECT 1 FROM requests WHERE run = ? AND withdrawn"
        return self.execute(query, (run,)).fetchone() is not None

    def add_error(self, run: str, round_: int, step: str | None, text: str) -> None:
        with self.transaction():
            row = self.execute(
                "INSERT INTO errors VALUES (?, ?, ?, ?, ?)", (time.time(), run, round_, step, text)
            )
            self.execute(
                "DELETE FROM errors WHERE rowid <= ?", ((row.lastrowid or 0) - _ERRORS_KEPT,)
            )

    def set_activity(self, run: str | None, doing: str) -> None:
        with self.transaction():
            self.execute("REPLACE INTO activity VALUES (1, ?, ?)", (run, doing))
