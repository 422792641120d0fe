"""Decides whether a folder's journal may be used, without changing it.

The connection is read-only for a reason. On closing, any other would fold the write-ahead log into
the journal and delete it, which with a wrong or damaged journal destroys the newest commits.
"""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from convoyfl.errors import ConvoyError, StorageError
from convoyfl.node.folder import is_running
from convoyfl.node.journal import sqlite, witness
from convoyfl.node.journal.tables import HEAD, Head, Table, tally
from convoyfl.text import listing
from convoyfl.version import STORAGE_FORMAT, __version__

_LOG = f"{sqlite.FILE}-wal"
# Each of these comes into a node's folder only after its journal has.
_SIGNS_OF_USE = (witness.NAME, "address", "reserve", "runs", "work-*")


def examine(folder: Path, role: str, tables: Sequence[Table[Any]], is_node: bool) -> int:
    """The journal's storage format, or 0 in a folder that never had one.

    Raises `StorageError` if it is lost, damaged, another folder's or not the latest.
    """
    path = folder / sqlite.FILE
    # Looked at first: a node that is running meanwhile can only put the journal further ahead.
    signs = [each.name for pattern in _SIGNS_OF_USE for each in sorted(folder.glob(pattern))]
    seen = witness.read(folder)
    if not _has_content(path):
        if _has_content(folder / _LOG):
            signs.append(_LOG)
        _require_unused(path, signs)
        return 0
    try:
        with closing(sqlite.connect(path, read_only=True)) as connection:
            connection.execute("BEGIN")  # so that all the checks see one commit
            found, head = _read_format(connection, path)
            if not found:
                _require_unused(path, signs)
                return 0
            _require_latest(path, role, head, seen)
            if is_node or not is_running(folder):  # else its node has done this
                _check_structure(connection, path)
                if head:
                    for table in tables:
                        _check_table(connection, path, table, head)
            return found
    except sqlite.ERRORS as error:
        raise sqlite.explained(error, path, "read") from None


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _require_unused(path: Path, signs: list[str]) -> None:
    """A folder with no journal must be new. Else a fresh journal would hide the loss of one."""
    if signs:
        raise StorageError(
            f"The journal {path} is {'empty' if path.exists() else 'missing'}, though the folder "
            f"has been used (it holds {listing(signs)}), so the folder is damaged. Nothing was "
            f"deleted. Put the journal back, with its {_LOG} if it had one, or restore the folder "
            "from a copy. To start afresh, set up a new folder."
        )


def _read_format(connection: sqlite3.Connection, path: Path) -> tuple[int, Head | None]:
    """The storage format, and the head. An empty journal and one of format 1 have none."""
    (found,) = connection.execute("PRAGMA user_version").fetchone()
    if found > STORAGE_FORMAT:
        raise ConvoyError(
            f"{path.parent} has storage format {found}, which is newer than the format "
            f"{STORAGE_FORMAT} of convoyfl {__version__}. Upgrade convoyfl to open it. If no newer "
            "release has used it, its journal is damaged: restore the folder from a copy."
        )
    if found < 1 and connection.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
        raise sqlite.damaged(path, "it names no storage format")
    if found <= 1:
        return max(found, 0), None
    row = connection.execute(f"SELECT {HEAD.columns} FROM {HEAD.name}").fetchone()
    head = HEAD.read(row) if row else None
    if head is None:
        raise sqlite.damaged(path, "its head fails its checksum")
    return found, head


def _require_latest(path: Path, role: str, head: Head | None, seen: witness.Seen | None) -> None:
    """The journal must be this role's, and must have come as far as its witness has `seen`."""
    if head and head.role != role:
        raise StorageError(
            f"The journal {path} belongs to the role {head.role}, not {role}. Give the {role}'s "
            "folder. If this is it, it is damaged: put its own journal back."
        )
    if seen is None or (head and head.id == seen.journal and head.commits >= seen.commits):
        return
    if head and head.id != seen.journal:
        problem = "is not this folder's own"
    else:
        problem = f"is older than the files beside it: it is a copy, or has lost its {_LOG}"
    raise StorageError(
        f"The journal {path} {problem}. Nothing was deleted. Put the latest journal back, or "
        f"restore the whole damaged folder from a copy. To go on with this one, remove "
        f"{path.with_name(witness.NAME)}: runs that have moved on since will fail, and later "
        "enrolments, revocations, rejections and withdrawals must be made again."
    )


def _check_structure(connection: sqlite3.Connection, path: Path) -> None:
    """Seals cannot show a row that a damaged page or index hides. This does."""
    (finding,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
    if finding != "ok":
        raise sqlite.damaged(path, finding.splitlines()[-1])


def _check_table(connection: sqlite3.Connection, path: Path, table: Table[Any], head: Head) -> None:
    """Its definition, its tally and, if it is vital, each row's seal."""
    query = "SELECT sql FROM sqlite_master WHERE name = ?"
    stored = connection.execute(query, (table.name,)).fetchone()
    if stored is None and table.name not in head.tallies:
        return  # this release has added it
    if stored != (table.definition,):
        raise sqlite.damaged(path, f"the definition of its table {table.name} has changed")
    if table.is_tallied:
        seals = connection.execute(f"SELECT seal FROM {table.name}").fetchall()
        if tally(seals) != head.tallies.get(table.name):
            raise sqlite.damaged(path, f"a row of its table {table.name} is lost or changed")
    if table.is_vital:
        rows = connection.execute(f"SELECT {table.columns} FROM {table.name}")
        if any(table.read(row) is None for row in rows):
            raise sqlite.damaged(path, f"a row of its table {table.name} fails its checksum")
