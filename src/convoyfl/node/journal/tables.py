"""The one shape that all of a journal's tables have: a key, a seal and a record.

SQLite checks none of the bytes that it stores. So each row has a *seal*, a checksum of the table's
name, the key and the record, which is verified whenever the row is read. No other column exists,
so nothing is ever decided by bytes that were not checked.

A record is MessagePack. A later release can give it a field that has a default, or add a table,
without a new storage format.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import msgspec
from xxhash import xxh3_64_intdigest

from convoyfl.protocol.messages import encode

R = TypeVar("R")

Key = tuple[str | int, ...]


@dataclass(frozen=True)
class Table(Generic[R]):
    """Describes one table, whose records have the type `R`, and makes its SQL."""

    name: str
    key: tuple[str, ...]  # the names of the columns
    record: type[R]
    # Whether a damaged row keeps the journal from opening. If not, each reader answers for it.
    is_vital: bool = True
    # Whether the head keeps a tally of the seals, which shows a row that has gone or is outdated.
    is_tallied: bool = True

    @cached_property
    def columns(self) -> str:
        return ", ".join((*self.key, "seal", "record"))

    @cached_property
    def definition(self) -> str:
        # The columns have no types, so SQLite converts no value, and gives back what was sealed.
        return f"CREATE TABLE {self.name} ({self.columns}, PRIMARY KEY ({', '.join(self.key)}))"

    @cached_property
    def upsert(self) -> str:
        return (
            f"INSERT INTO {self.name} VALUES ({'?, ' * len(self.key)}?, ?) "
            f"ON CONFLICT ({', '.join(self.key)}) "
            "DO UPDATE SET seal = excluded.seal, record = excluded.record"
        )

    def matching(self, key: Key) -> str:
        """The condition for the rows whose key begins with these values."""
        return self._conditions[len(key)]

    @cached_property
    def _conditions(self) -> list[str]:
        each = [f"{column} = ?" for column in self.key]
        return [" AND ".join(each[:length]) or "1" for length in range(len(each) + 1)]

    def seal(self, key: Sequence[object], record: bytes) -> int:
        """The row's checksum. It covers the table and the key, so a row that has moved fails it."""
        place = xxh3_64_intdigest(encode((self.name, *key)))
        return xxh3_64_intdigest(record, place) >> 1  # SQLite's integers are signed

    def read(self, row: Sequence[object]) -> R | None:
        """The record in a row of all the columns, or None if the row is damaged."""
        *key, seal, record = row
        if not isinstance(record, bytes) or seal != self.seal(key, record):
            return None
        try:
            return self._decoder.decode(record)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None

    @cached_property
    def _decoder(self) -> msgspec.msgpack.Decoder[R]:
        return msgspec.msgpack.Decoder(self.record)


class Head(msgspec.Struct):
    """What a journal says of itself. Every commit rewrites it."""

    id: bytes  # random, and the same in every copy of this journal
    role: str
    commits: int = 0
    tallies: dict[str, int] = {}  # a table's name -> the XOR of its seals


class Audited(msgspec.Struct):
    """One entry of the audit trail."""

    time: float
    who: str
    action: str
    detail: str


HEAD = Table("head", ("only",), Head, is_tallied=False)
AUDIT = Table("audit", ("number",), Audited, is_vital=False)


def tally(seals: Sequence[Sequence[object]]) -> int:
    """The XOR of a query's one column. A seal so damaged that it is no number still changes it."""
    total = 0
    for (seal,) in seals:
        total ^= seal if isinstance(seal, int) else 1
    return total
