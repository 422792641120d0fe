"""Connects to a journal, and puts SQLite's errors in an operator's words."""

import shutil
import sqlite3
from pathlib import Path

from convoyfl import limits
from convoyfl.disk.faults import MAKE_ROOM
from convoyfl.errors import StorageError

FILE = "journal.sqlite"
PATIENCE = 30  # seconds, for another writer. In WAL mode no reader holds a commit up.

# SQLite's message may quote the damaged bytes, and a damaged length may ask for any memory.
ERRORS = (sqlite3.DatabaseError, UnicodeDecodeError, MemoryError)


def connect(path: Path, *, read_only: bool = False) -> sqlite3.Connection:
    """Open a journal that exists. Transactions are left to the caller's own BEGIN and COMMIT."""
    address = f"{path.absolute().as_uri()}?mode={'ro' if read_only else 'rw'}"
    connection = sqlite3.connect(address, uri=True, isolation_level=None, timeout=PATIENCE)
    # A damaged key must fail only its own row's seal, and not the whole query.
    connection.text_factory = lambda text: text.decode(errors="replace")
    return connection


def damaged(path: Path, problem: str) -> StorageError:
    return StorageError(
        f"The journal {path} is damaged: {problem}. Nothing was deleted. Check the disk, and "
        f"restore {path.parent} from a copy."
    )


def explained(error: BaseException, path: Path, verb: str) -> StorageError:
    """One of `ERRORS`, with its cause and cure. `verb` is "read" or "written"."""
    match getattr(error, "sqlite_errorcode", 0) & 0xFF:  # the higher bits only refine the code
        case sqlite3.SQLITE_FULL:
            cure = MAKE_ROOM
        case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED | sqlite3.SQLITE_PROTOCOL:
            cure = "Another program has locked it. End that one."
        case sqlite3.SQLITE_IOERR | sqlite3.SQLITE_CANTOPEN if _is_full(path.parent):
            cure = MAKE_ROOM
        case sqlite3.SQLITE_IOERR:
            cure = "Check its disk, any quota or limit on a file's size, and the system's log."
        case sqlite3.SQLITE_CANTOPEN | sqlite3.SQLITE_READONLY | sqlite3.SQLITE_PERM:
            cure = (
                "Check that this user may write to it and its folder. If so, it is damaged: "
                "restore the folder from a copy."
            )
        case _:
            return damaged(path, str(error) or type(error).__name__)
    return StorageError(f"The journal {path} could not be {verb}: {error}. {cure}")


def _is_full(folder: Path) -> bool:
    try:
        return shutil.disk_usage(folder).free < limits.MIB
    except OSError:
        return False
