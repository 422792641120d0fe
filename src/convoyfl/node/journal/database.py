"""The SQLite journal that both kinds of node keep.

`tables` says how rows are checked, and `examination` when a journal is refused.
"""

import asyncio
import errno
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from msgspec import DecodeError, Raw

from convoyfl import limits
from convoyfl.errors import ConvoyError
from convoyfl.node import crashpoints
from convoyfl.node.folder import locked, operator_name
from convoyfl.node.journal import sqlite, witness
from convoyfl.node.journal.examination import examine
from convoyfl.node.journal.tables import AUDIT, HEAD, Audited, Head, Key, Table, tally
from convoyfl.protocol.jobs import Setup
from convoyfl.protocol.messages import OwnState, encode
from convoyfl.version import STORAGE_FORMAT

R = TypeVar("R")

_RESERVE_BYTES = 4 * limits.MIB
_SCRUB_PERIOD = 1.0
_SEALS_REMEMBERED = 256

# For each run, the builds of saved state that may go on with other data than they had, each with
# the name of the build that has that data. The name is empty until a worker has made that build.
_ACCEPTED = Table("accepted", ("run",), dict[str, str])


class Database:
    """Tables of checked records. A commit has reached the disk when `transaction` returns.

    Every failure is a `StorageError` that names its cause and cure. A node's commands open its
    journal too, also while it runs; `is_node` says that the caller holds the folder's lock.
    """

    ROLE: ClassVar[str]
    TABLES: ClassVar[Sequence[Table[Any]]]

    def __init__(self, folder: Path, *, is_node: bool = False) -> None:
        self.path = folder / sqlite.FILE
        self._folder = folder
        self._tables: list[Table[Any]] = [HEAD, AUDIT, _ACCEPTED, *self.TABLES]
        self._head: Head | None = None  # during a transaction
        # What our own commits left in the journal, which spares the next one from reading it. It
        # holds until a transaction fails, or SQLite's `data_version` shows another process's.
        self._committed_head: Head | None = None
        self._known_seals: dict[tuple[str, Key], int] = {}
        self._data_version = 0
        self._witness = witness.Witness(folder)
        self._needs_scrub = False
        found = examine(folder, self.ROLE, self._tables, is_node)
        with ExitStack() as while_opening, ExitStack() as on_failure:
            if 0 < found < STORAGE_FORMAT and not is_node:
                self._keep_nodes_out(while_opening)
            on_failure.callback(self._witness.close)
            if not found:
                self.path.touch(0o600)
            with self._explaining("written"):
                self._connection = on_failure.enter_context(closing(sqlite.connect(self.path)))
                self._writer = self._connection.cursor()  # each commit would else make several
                self._configure(is_new=not found)
                self._bring_up_to_date()
            on_failure.pop_all()

    def close(self) -> None:
        self._connection.close()
        self._witness.close()

    # Opening

    def copy_format_1(self) -> None:
        """Fill the tables from those of format 1, whose names now begin with `old_`."""
        raise NotImplementedError

    def _keep_nodes_out(self, stack: ExitStack) -> None:
        """A node of an older release would go on writing the format that it knows."""
        try:
            stack.enter_context(locked(self._folder, self.ROLE))
        except ConvoyError:
            raise ConvoyError(
                f"The {self.ROLE} that runs on {self._folder} uses an older storage format than "
                "this command. Restart it with this release of convoyfl, and then try again."
            ) from None

    def _configure(self, is_new: bool) -> None:
        """SQLite forgets most of these settings with each connection."""
        execute = self._connection.execute
        if is_new:
            execute("PRAGMA auto_vacuum = INCREMENTAL")
        # Each time: a copy made by VACUUM INTO is in a mode in which any reader holds commits up.
        execute("PRAGMA journal_mode = WAL")
        execute("PRAGMA synchronous = FULL")
        execute("PRAGMA secure_delete = FAST")
        # A short log is soon written over, and that syncs sooner than one that grows.
        execute("PRAGMA wal_autocheckpoint = 200")
        execute(f"PRAGMA journal_size_limit = {8 * limits.MIB}")

    def _bring_up_to_date(self) -> None:
        """Make the journal, migrate it or add tables, in one commit. Mostly there is no need."""
        if self._format() < STORAGE_FORMAT or self._missing_tables():
            with _Transaction(self, get_head=self._upgrade):
                self._connection.execute(f"PRAGMA user_version = {STORAGE_FORMAT}")
            self.scrub()
        if witness.read(self._folder) is None:
            head = self._read_head()
            self._witness.write(head.id, head.commits)

    def _upgrade(self) -> Head:
        """Make the tables as this release has them, in a transaction, and return the head."""
        found = self._format()  # again, as another process may just have done all this
        if found == 1:
            return self._migrate()
        head = self._read_head() if found else self._new_head()
        self._add_tables(head)
        return head

    def _migrate(self) -> Head:
        old = self._table_names()
        for name in old:
            self._connection.execute(f"ALTER TABLE {name} RENAME TO old_{name}")
        self._head = self._new_head()
        self._add_tables(self._head)
        try:
            for row in self.query("SELECT * FROM old_audit ORDER BY rowid"):
                self.append(AUDIT, Audited(*row))
            self.copy_format_1()
        except (DecodeError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise sqlite.damaged(self.path, f"a row cannot be read ({error})") from None
        for name in old:
            self._connection.execute(f"DROP TABLE old_{name}")
        crashpoints.reach("journal.before_migration_commit")
        return self._head

    def _format(self) -> int:
        return int(self._connection.execute("PRAGMA user_version").fetchone()[0])

    def _table_names(self) -> list[str]:
        query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite_%'"
        return [name for (name,) in self.query(query)]

    def _missing_tables(self) -> list[Table[Any]]:
        present = self._table_names()
        return [table for table in self._tables if table.name not in present]

    def _add_tables(self, head: Head) -> None:
        for table in self._missing_tables():
            self._connection.execute(table.definition)
            head.tallies[table.name] = 0

    def _new_head(self) -> Head:
        return Head(secrets.token_bytes(8), self.ROLE)

    def _read_head(self) -> Head:
        if head := self.get(HEAD, 1):
            return head
        raise sqlite.damaged(self.path, "its head is missing")

    # Reading

    def query(self, sql: str, *values: object) -> Iterator[Any]:
        """Rows as SQLite gives them, unchecked."""
        with self._explaining("read"), closing(self._connection.execute(sql, values)) as rows:
            yield from rows

    def scan(self, table: Table[R], *key: str | int) -> Iterator[tuple[Any, R | None]]:
        """The first column and the record, or None if that is damaged, of the oldest row first."""
        sql = f"SELECT {table.columns} FROM {table.name} WHERE {table.matching(key)} ORDER BY rowid"
        return ((row[0], table.read(row)) for row in self.query(sql, *key))

    def all(self, table: Table[R], *key: str | int) -> dict[Any, R]:
        """As `scan`, but a damaged row raises."""
        found = {}
        for first, record in self.scan(table, *key):
            if record is None:
                problem = f"the row {first!r} of its table {table.name} fails its checksum"
                raise sqlite.damaged(self.path, problem)
            found[first] = record
        return found

    def get(self, table: Table[R], *key: str | int) -> R | None:
        """None if there is no such row. A damaged one raises."""
        return next(iter(self.all(table, *key).values()), None)

    def tally_of(self, table: Table[Any], *key: str | int) -> int:
        """The XOR of the seals of the rows whose key begins so."""
        with self._explaining("read"):
            return self._tally(table, key)

    def _tally(self, table: Table[Any], key: Key) -> int:
        sql = f"SELECT seal FROM {table.name} WHERE {table.matching(key)}"
        return tally(self._connection.execute(sql, key).fetchall())

    # Writing. Each round makes several commits, so this path is kept short.

    def transaction(self) -> AbstractContextManager[None]:
        """All the block's changes are committed, or none. An inner block joins the outer one."""
        return nullcontext() if self._head else _Transaction(self, self._read_head)

    def _begin(self, get_head: Callable[[], Head]) -> None:
        head = self._committed_head
        self._committed_head = None  # the transaction changes it, and may then fail
        self._writer.execute("BEGIN IMMEDIATE")
        ((version,),) = self._writer.execute("PRAGMA data_version")
        if head is None or version != self._data_version:
            self._data_version = version
            self._known_seals.clear()
            head = get_head()
        self._head = head

    def _commit(self) -> None:
        head = self._head
        assert head
        head.commits += 1
        self.put(HEAD, head, 1)
        self._writer.execute("COMMIT")
        self._head = None
        self._committed_head = head
        self._witness.write(head.id, head.commits)

    def _roll_back(self, error: BaseException) -> None:
        """If the error is SQLite's, raises a `StorageError` in its place."""
        self._head = None
        if self._connection.in_transaction:
            self._writer.execute("ROLLBACK")
        if isinstance(error, sqlite.ERRORS):
            raise sqlite.explained(error, self.path, "written") from None

    def put(self, table: Table[R], record: R | Raw, *key: str | int) -> None:
        """Add or replace a row. `Raw` is a record that is already encoded."""
        if self._head is None:
            with self.transaction():
                self.put(table, record, *key)
            return
        data = encode(record)
        seal = table.seal(key, data)
        if table.is_tallied:
            old_seal = self._known_seals.get((table.name, key))
            if old_seal is None:
                old_seal = self._tally(table, key)
                if len(self._known_seals) >= _SEALS_REMEMBERED:
                    self._known_seals.clear()
            self._head.tallies[table.name] ^= old_seal ^ seal
            self._known_seals[table.name, key] = seal
        self._writer.execute(table.upsert, (*key, seal, data))

    def append(self, table: Table[R], record: R) -> int:
        """Add a row to a table whose key is a running number, and return that."""
        with self.transaction():
            ((last,),) = self.query(f"SELECT max({table.key[0]}) FROM {table.name}")
            number: int = (last or 0) + 1
            self.put(table, record, number)
        return number

    def remove(self, table: Table[Any], *key: str | int) -> None:
        """Delete the rows whose key begins so."""
        with self.transaction():
            assert self._head
            if table.is_tallied:
                self._head.tallies[table.name] ^= self._tally(table, key)
                self._known_seals.clear()
            self._writer.execute(f"DELETE FROM {table.name} WHERE {table.matching(key)}", key)

    @contextmanager
    def _explaining(self, verb: str) -> Iterator[None]:
        try:
            yield
        except sqlite.ERRORS as error:
            raise sqlite.explained(error, self.path, verb) from None

    # Room

    def scrub(self) -> bool:
        """Give the space of deleted rows back, so that their content is gone from the files too.

        That cannot be done while another program is reading, and this never waits for one. It then
        returns False, and `keep_scrubbing` tries again.
        """
        self._needs_scrub = True
        self._connection.execute("PRAGMA busy_timeout = 0")
        with suppress(*sqlite.ERRORS):
            self._connection.executescript("PRAGMA incremental_vacuum;")
            is_busy, *_ = self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            self._needs_scrub = bool(is_busy)
        self._connection.execute(f"PRAGMA busy_timeout = {1000 * sqlite.PATIENCE}")
        return not self._needs_scrub

    async def keep_scrubbing(self) -> None:
        """Finish each scrub that a reader held up, also one from before this start."""
        self.scrub()
        while True:
            await asyncio.sleep(_SCRUB_PERIOD)
            if self._needs_scrub:
                self.scrub()

    def hold_reserve(self) -> None:
        """Set a little space aside, so that a full disk can still record that it is full."""
        reserve = self._folder / "reserve"
        if not reserve.exists():
            try:
                reserve.write_bytes(bytes(_RESERVE_BYTES))
            except OSError as error:
                self.spend_reserve()
                if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise

    def spend_reserve(self) -> None:
        """Free the space that `hold_reserve` set aside."""
        with suppress(OSError):
            (self._folder / "reserve").unlink()

    # What both kinds of node record

    def audit(self, who: str, action: str, detail: str) -> None:
        """Add an entry to the audit trail, in the present transaction if there is one."""
        self.append(AUDIT, Audited(time.time(), who, action, detail))

    def audit_trail(self) -> list[tuple[float, str, str, str]]:
        """Each entry's time, who, action and detail, oldest first. A damaged one says so."""
        lost = Audited(0.0, "?", "damaged", "This entry fails its checksum.")
        entries = (entry or lost for _, entry in self.scan(AUDIT))
        return [(each.time, each.who, each.action, each.detail) for each in entries]

    def accept_new_data(self, run: str, states: Sequence[OwnState]) -> None:
        """Let these states go on, though the callable no longer builds what it did for them."""
        builds = sorted({own.build for own in states if own.build})
        if not builds:
            raise ConvoyError(
                f"This {self.ROLE} holds no state of run {run} that was saved with other data, so "
                "there is nothing to accept."
            )
        with self.transaction():
            self.put(_ACCEPTED, dict.fromkeys(builds, ""), run)
            self.audit(operator_name(), "accepted new data", f"run {run}, after {' '.join(builds)}")

    def accepted_build(self, run: str, own: OwnState | None) -> str | None:
        """What the operator has accepted for this state, as `Setup.accepted_build` takes it."""
        if own is None:
            return None
        accepted = self.get(_ACCEPTED, run) or {}
        return accepted.get(own.build)

    def narrow_acceptance(self, setup: Setup, build: str) -> None:
        """Once a worker has found the new data, the acceptance covers that data and no other."""
        if setup.own and setup.accepted_build == "":
            self.put(_ACCEPTED, {setup.own.build: build}, setup.run)
            setup.accepted_build = build


class _Transaction:
    """An outermost transaction. A class, since `contextmanager` would add to every round's time."""

    def __init__(self, journal: Database, get_head: Callable[[], Head]) -> None:
        self._journal = journal
        self._get_head = get_head

    def __enter__(self) -> None:
        try:
            self._journal._begin(self._get_head)
        except BaseException as error:
            self._journal._roll_back(error)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._journal._roll_back(error)
            return
        try:
            self._journal._commit()
        except BaseException as failure:
            self._journal._roll_back(failure)
            raise
