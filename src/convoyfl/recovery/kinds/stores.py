"""Handles on stored data: databases, maps and temporary folders."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from convoyfl import limits
from convoyfl.protocol.messages import new_hash
from convoyfl.recovery.kinds.base import (
    Kind,
    Unsavable,
    cannot_be_saved,
)
from convoyfl.recovery.kinds.files import HASHED_UP_TO
from convoyfl.recovery.kinds.handles import Service, Watched

_ROWS_HASHED_UP_TO = 64 * limits.MIB
_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite_%'"


class Source(Service):
    """Data that steps only read. `digest` tells it from other data."""

    def __init__(self, digest: Callable[[Any], object]) -> None:
        super().__init__()
        self._digest = digest

    def fingerprint(self, value: Any) -> object:
        return self._digest(value)


class Cursor(Watched):
    """A database's. Nothing shows how many of its query's rows are still to be fetched."""

    def doubt(self, value: Any) -> Unsavable | None:
        return cannot_be_saved(value) if value.description else None


class MemoryMap(Watched):
    def fingerprint(self, value: Any) -> object:
        return value.closed or len(value) > HASHED_UP_TO or new_hash(value).digest()


def _state_of_map(memory: Any) -> object:
    with memoryview(memory) as view:
        is_hashed = not view.readonly and len(view) <= HASHED_UP_TO
    return memory.tell(), is_hashed and new_hash(memory).digest()


class TemporaryFolder(Service):
    """It goes with its worker, so the files that steps put there are state."""

    name = "TemporaryDirectory"
    is_patchable = True
    has_signature = True

    def signature(self, value: Any) -> object:
        return [(path, path.stat().st_mtime_ns) for path in self._files(value)]

    def fingerprint(self, value: Any) -> object:
        return None

    def filling(self, value: Any) -> Sequence[Any]:
        files = self._files(value)
        return [{str(path.relative_to(value.name)): path.read_bytes() for path in files}]

    def fill(self, value: Any, filling: list[Any]) -> None:
        for path in self._files(value):
            path.unlink()
        for name, content in filling[0].items():
            Path(value.name, name).parent.mkdir(parents=True, exist_ok=True)
            Path(value.name, name).write_bytes(content)

    @staticmethod
    def _files(value: Any) -> list[Path]:
        return sorted(path for path in Path(value.name).rglob("*") if path.is_file())


class Database(Kind):
    """An SQLite connection. A database in memory is state; one in a file lies outside."""

    name = "sqlite3.Connection"
    is_patchable = True
    has_signature = True
    is_handle = True

    def signature(self, value: Any) -> object:
        if (files := self._files(value)) is None:
            return "closed"
        if files == [""]:
            versions = (self._ask(value, f"PRAGMA {each}_version") for each in ("schema", "user"))
            return value.in_transaction, value.total_changes, *versions
        return value.in_transaction, len(files), "" in files and value.total_changes

    def fingerprint(self, value: Any) -> object:
        return new_hash(self._content(value) or b"").digest()

    def arguments(self, value: Any) -> Sequence[Any]:
        """Data sets often connect at their first read."""
        if (files := self._files(value)) is None:
            return [":memory:", "", None]
        return [files[0] or ":memory:", value.isolation_level, value.row_factory]

    def make(self, *arguments: Any) -> Any:
        import sqlite3

        path, isolation_level, row_factory = arguments
        connection = sqlite3.connect(path, isolation_level=isolation_level, check_same_thread=False)
        connection.row_factory = row_factory
        return connection

    def filling(self, value: Any) -> Sequence[Any]:
        if (files := self._files(value)) is None:
            return [False, None]
        if value.in_transaction:
            raise Unsavable(
                "is a database with a transaction under way, which cannot be saved.",
                "Call its commit() before the step ends.",
            )
        if len(files) > 1:
            raise Unsavable(
                "is a database with temporary or attached tables, which cannot be saved.",
                "Drop or detach them before the step ends.",
            )
        return [True, self._content(value)]

    def fill(self, value: Any, filling: list[Any]) -> None:
        is_open, content = filling
        if not is_open:
            value.close()
        elif content:
            value.deserialize(content)

    def writes(self, value: Any) -> object:
        """For one in a file: something that changes with each write, through any connection."""
        files = self._files(value)
        if not files or not files[0]:
            return None
        return value.total_changes, self._ask(value, "PRAGMA data_version")

    def tables(self, value: Any) -> dict[str, str]:
        """A digest of each table that has rows. In a large database, only their number."""
        is_large = os.path.getsize((self._files(value) or [""])[0]) > _ROWS_HASHED_UP_TO
        found = {}
        for (name,) in self._ask(value, _TABLES):
            quoted = '"' + str(name).replace('"', '""') + '"'
            if self._ask(value, f"SELECT 1 FROM {quoted} LIMIT 1"):
                rows = self._ask(value, f"SELECT {'count(*)' if is_large else '*'} FROM {quoted}")
                found[str(name)] = new_hash(repr(rows).encode()).hexdigest()
        return found

    def _content(self, value: Any) -> bytes | None:
        has_pages = self._files(value) == [""] and self._ask(value, "PRAGMA page_count") != [(0,)]
        return bytes(value.serialize()) if has_pages else None

    def _files(self, value: Any) -> list[str] | None:
        """The file of each of its databases, which is empty for one in memory."""
        import sqlite3

        try:
            rows = self._ask(value, "PRAGMA database_list")
        except sqlite3.ProgrammingError:
            return None
        has_temporary = self._ask(value, "SELECT 1 FROM sqlite_temp_master LIMIT 1")
        files = (file for _, name, file in rows if name != "temp" or has_temporary)
        return [file if os.path.isabs(file) else "" for file in files]  # `deserialize` names it x

    @staticmethod
    def _ask(value: Any, query: str) -> list[Any]:
        cursor = value.cursor()
        cursor.row_factory = None
        return cursor.execute(query).fetchall()  # type: ignore[no-any-return]


BY_BASE: dict[str, Kind] = {
    "sqlite3.Connection": Database(),
    "sqlite3.Cursor": Cursor(lambda cursor: cursor.description),
    "mmap.mmap": MemoryMap(_state_of_map),
    "tempfile.TemporaryDirectory": TemporaryFolder(),
}
