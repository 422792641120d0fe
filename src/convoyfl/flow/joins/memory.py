"""The variables and attributes of the code being read. The live objects are never changed."""

import builtins
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from convoyfl.flow.joins.reading import Reading
from convoyfl.flow.joins.values import OUTSIDE, UNKNOWN, Slot, Value, blend, either, flat
from convoyfl.flow.source import Definition

Writes = dict[Slot, Value]


@dataclass(eq=False)
class Scope:
    """One call of a function, or one comprehension."""

    function: FunctionType  # the live function in whose source this lies
    outer: "Scope | None" = None
    shared: set[str] = field(default_factory=set)  # `nonlocal` and `global`
    receiver: Value | None = None  # the first argument, for `super()`
    exits: list[tuple[Value, Writes]] = field(default_factory=list)  # one for each `return`


@dataclass(eq=False)
class Closure:
    """A lambda or function that the code being read has defined."""

    definition: Definition
    scope: Scope


@dataclass(eq=False)
class Partial:
    """A function with its first arguments: a bound method, or a `functools.partial`."""

    function: Value
    arguments: list[Value]
    keywords: dict[str, Value] = field(default_factory=dict)


@dataclass(eq=False)
class Instance:
    """An object of the user's class that does not exist yet."""

    kind: type


@dataclass(eq=False)
class Parent:
    """The result of `super()`."""

    receiver: Value
    after: type


class Memory:
    """What the code has written, laid over what it has read from live objects."""

    def __init__(self, reading: Reading) -> None:
        self.writes: Writes = {}
        self._live: Writes = {}
        self._owners: dict[int, object] = {}  # kept alive, or their identities would be reused
        self._reading = reading

    def slot(self, owner: object, name: str) -> Slot:
        self._owners[id(owner)] = owner
        return id(owner), name

    def read(self, slot: Slot, writes: Writes | None = None) -> Value | None:
        """What a slot holds, or held at `writes`. None if it was neither written nor remembered."""
        value = (self.writes if writes is None else writes).get(slot) or self._live.get(slot)
        if value is None or value.home:
            return value
        return value.but(home=slot, is_part=False)

    def remember(self, slot: Slot, live: object) -> Value:
        """Describe a live object, which is what the slot holds until the code writes to it."""
        self._live[slot] = OUTSIDE if live is UNKNOWN else self._reading.describe(live)
        return self._live[slot].but(home=slot)

    def attributes_of(self, owner: object) -> Iterator[tuple[str, Value]]:
        return ((name, v) for (each, name), v in self.writes.items() if each == id(owner))

    def kept(self, writes: Writes) -> Iterator[Value]:
        """The values that outlive the step that wrote them, unlike its local variables."""
        return (v for (owner, _), v in writes.items() if not isinstance(self._owners[owner], Scope))

    def variable(self, scope: Scope, name: str) -> Slot:
        """The slot that a name refers to."""
        each: Scope | None = scope
        while each:
            if (id(each), name) in self.writes:
                return id(each), name
            each = each.outer
        function = scope.function
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        slot = self.slot(cells.get(name, function.__globals__), name)
        if slot not in self._live:
            live = function.__globals__.get(name, vars(builtins).get(name, UNKNOWN))
            with suppress(KeyError, ValueError):
                live = cells[name].cell_contents
            self.remember(slot, live)
        return slot

    def change(self, slot: Slot, value: Value) -> None:
        """Change an object in place, and so also the variable from which it was taken."""
        before = self.read(slot) or OUTSIDE
        self.writes[slot] = value.but(home=before.home, is_part=before.is_part)
        whole = self.read(before.home) if before.home and before.home != slot else None
        if whole is None or before.home is None:
            return
        if not before.is_part:
            self.writes[before.home] = value.but(home=None)
        elif whole.axis:
            self.writes[before.home] = whole.but(item=value.but(each=False, home=None))
        else:
            part = blend([value]).but(each=whole.each)
            self.writes[before.home] = part.but(known=lasting(whole), carried=whole.carried)

    def merge(self, before: Writes, branches: list[Writes]) -> None:
        """Go on after branches that all began at `before`, and of which any may have run."""
        self.writes = dict(branches[0])
        for branch in branches[1:]:
            for slot in self.writes.keys() | branch.keys():
                ours = self.writes.get(slot) or self._live.get(slot)
                theirs = branch.get(slot) or self._live.get(slot)
                if ours and theirs and ours is not theirs:
                    self.writes[slot] = self._merged(before.get(slot), ours, theirs)
                else:
                    self.writes[slot] = ours or theirs or OUTSIDE

    def one_of(self, first: Value, second: Value) -> Value:
        """Like `either`, but `len(inputs)` or else 3 is no longer a count to divide by."""
        is_mixed = any(
            count.degree > 0 and other.is_outside and self._reading.is_site_count(other)
            for count, other in ((first, second), (second, first))
        )
        return either(first, second).but(from_all=True) if is_mixed else either(first, second)

    def _merged(self, before: Value | None, ours: Value, theirs: Value) -> Value:
        for old, new in (ours, theirs), (theirs, ours):
            # As in `if count: total /= count`, where the other case has nothing to divide.
            if old is before and flat(old).degree > flat(new).degree and flat(new).reported:
                return new
        return self.one_of(ours, theirs)


def class_of(live: object) -> type:
    return live.kind if isinstance(live, Instance) else type(live)


def lasting(value: Value) -> Any:
    """The live object, if it is one whose methods and attributes outlast a change to it."""
    is_object = hasattr(type(value.known), "__dict__") and hasattr(value.known, "__dict__")
    is_data = isinstance(value.known, Mapping) or hasattr(type(value.known), "shape")
    return value.known if is_object and not is_data else UNKNOWN
