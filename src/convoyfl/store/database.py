"""The SQLite journal that both kinds of node keep."""

import errno
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from convoyfl import limits
from convoyfl.errors import ConvoyError, StorageError
from convoyfl.version import STORAGE_FORMAT, __version__

_RESERVE_BYTES = 4 * limits.MIB

_AUDIT = """
CREATE TABLE audit (
    time REAL NOT NULL, who TEXT NOT NULL, action TEXT NOT NULL, detail TEXT NOT NULL);
"""


class Database:
    """A commit has reached the disk when `transaction` returns."""

    def __init__(self, folder: Path, schema: str) -> None:
        self._path = folder / "journal.sqlite"
        self._reserve = folder / "reserve"
        self._path.touch(0o600)
        self._connection = sqlite3.connect(self._path, isolation_level=None, timeout=30)
        self.execute = self._connection.execute
        self.executemany = self._connection.executemany
        try:
            self._open(schema)
        except sqlite3.DatabaseError as error:
            self.close()
            raise StorageError(f"The journal {self._path} cannot be opened: {error}.") from None

    def _open(self, schema: str) -> None:
        (found,) = self.execute("PRAGMA user_version").fetchone()
        if found > STORAGE_FORMAT:
            self.close()
            raise ConvoyError(
                f"{self._path.parent} has storage format {found}, which is newer than the format "
                f"{STORAGE_FORMAT} of convoyfl {__version__}. Upgrade convoyfl to open it."
            )
        if not found:
            self.execute("PRAGMA auto_vacuum = INCREMENTAL")
            self.execute("PRAGMA journal_mode = WAL")
            self._connection.executescript(
                f"BEGIN; {_AUDIT} {schema} PRAGMA user_version = {STORAGE_FORMAT}; COMMIT;"
            )
        self.execute("PRAGMA synchronous = FULL")
        self.execute("PRAGMA secure_delete = FAST")
        # A short log is soon written over, and that syncs sooner than one that grows.
        self.execute("PRAGMA wal_autocheckpoint = 200")
        self.execute(f"PRAGMA journal_size_limit = {8 * limits.MIB}")

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self._connection.in_transaction:
            yield
            return
        try:
            self.execute("BEGIN IMMEDIATE")
            yield
            self.execute("COMMIT")
        except sqlite3.OperationalError as error:
            raise StorageError(
                f"The journal {self._path} could not be written: {error}. Make room there."
            ) from None
        finally:
            if self._connection.in_transaction:
                self.execute("ROLLBACK")

    def scrub(self) -> None:
        """Give the space of deleted rows back, so that their content is gone from the files too."""
        with suppress(sqlite3.OperationalError):
            self._connection.executescript(
                "PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE);"
            )

    def hold_reserve(self) -> None:
        """Set a little space aside, so that a full disk can still record that it is full."""
        if not self._reserve.exists():
            try:
                self._reserve.write_bytes(bytes(_RESERVE_BYTES))
            except OSError as error:
                self.spend_reserve()
                if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise

    def spend_reserve(self) -> None:
        with suppress(OSError):
            self._reserve.unlink()

    def audit(self, who: str, action: str, detail: str) -> None:
        with self.transaction():
            self.execute(
                "INSERT INTO audit VALUES (?, ?, ?, ?)", (time.time(), who, action, detail)
            )

    def audit_trail(self) -> list[tuple[float, str, str, str]]:
        return self.execute("SELECT time, who, action, detail FROM audit ORDER BY rowid").fetchall()
