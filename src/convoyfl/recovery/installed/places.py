"""A library's namespaces and containers: what they held before any step, and how to edit them."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from convoyfl.codec.names import find_anything
from convoyfl.recovery.kinds.base import ATOMS, Absent

# A module's name, and then attributes' names. A key or an index is in a tuple.
Path = tuple[Any, ...]

# Whether a step, and not the library for itself, will have put this value under this key.
Counts = Callable[[Any, Any], bool]

SEQUENCES = (list, set, deque)

# How an edit is made. These are stored.
ATTRIBUTE = "attribute"
ITEM = "item"
CONTENT = "content"


class Edit(NamedTuple):
    """One difference from the library as it was. A `value` of `Absent` deletes."""

    how: str
    path: Path
    key: Any
    value: Any

    @property
    def root(self) -> str:
        """Its name in messages. Keys are left out, since they can be a site's data."""
        steps = (*self.path, self.key) if self.how == ATTRIBUTE else self.path
        return ".".join(step for step in steps if type(step) is str)


class Place:
    """`entries` is live, and `first` is what it held before any step."""

    how = ATTRIBUTE

    def __init__(self, path: Path, entries: Mapping[Any, Any], counts: Counts) -> None:
        self.path = path
        self.entries = entries
        self.counts = counts
        self.first = self.now()
        self.watched: set[Any] = set()  # the keys that are looked at after every task

    def now(self) -> dict[Any, Any]:
        return dict(self.entries)

    def edits(self) -> Iterator[Edit]:
        """What does not count becomes part of how the library was."""
        now = self.now()
        first = self.first
        keys = [key for key, value in now.items() if first.get(key, Absent) is not value]
        for key in keys + [key for key in first if key not in now]:
            value = now.get(key, Absent)
            if self.counts(key, value):
                yield Edit(self.how, self.path, key, value)
            elif value is Absent:
                del first[key]
            else:
                first[key] = value


class Items(Place):
    """A dict. A subclass's own methods are passed by, since reading through them may act."""

    how = ITEM

    def now(self) -> dict[Any, Any]:
        return dict(dict.items(self.entries))  # type: ignore[arg-type]


class Content:
    """A list, a set or a deque, which is saved whole."""

    def __init__(self, path: Path, container: Any, counts: Counts) -> None:
        self.path = path
        self.container = container
        self.counts = counts
        self.first = list(container)

    def edits(self) -> Iterator[Edit]:
        now = list(self.container)
        if list(map(id, now)) != list(map(id, self.first)):
            old = set(map(id, self.first))
            new = [each for each in now if id(each) not in old] or [Absent]
            if any(self.counts(None, each) for each in new):
                yield Edit(CONTENT, self.path, None, now)
            else:
                self.first = now


class Properties:
    """Plain settings that an object keeps behind properties, or behind its own `__setattr__`."""

    def __init__(self, path: Path, holder: Any) -> None:
        self.path = path
        self.holder = holder
        self.first: dict[str, Any] = {}

    def add(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            with suppress(Exception):  # it has no such setting, and may say so in any way
                if is_plain(value := getattr(self.holder, name)):
                    self.first.setdefault(name, value)

    def edits(self) -> Iterator[Edit]:
        for name, first in self.first.items():
            value = getattr(self.holder, name, first)
            if not is_plain(value) or value != first:
                yield Edit(ATTRIBUTE, self.path, name, value)


def is_plain(value: Any, depth: int = 4) -> bool:
    """Whether it is numbers and texts, in Python's own containers at most."""
    if type(value) is dict:
        value = list(value.items())
    if type(value) in (list, tuple, set, frozenset):
        return depth > 0 and all(is_plain(each, depth - 1) for each in value)
    return type(value) in ATOMS


def find(path: Path) -> Any:
    """Imports its module if need be."""
    found = find_anything(path[0], "")
    for step in path[1:]:
        found = getattr(found, step) if type(step) is str else found[step[0]]
    return found


def is_read_only(edit: Edit, holder: Any) -> bool:
    found = getattr(type(holder), edit.key, None) if edit.how == ATTRIBUTE else None
    return isinstance(found, property) and found.fset is None


def apply(edit: Edit, holder: Any) -> None:
    if edit.how == CONTENT:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(edit.value)
    elif edit.how == ITEM:
        base: Any = OrderedDict if isinstance(holder, OrderedDict) else dict
        if edit.value is Absent:
            base.pop(holder, edit.key, None)
        else:
            base.__setitem__(holder, edit.key, edit.value)
    elif edit.value is not Absent:
        setattr(holder, edit.key, edit.value)
    elif edit.key in vars(holder):
        delattr(holder, edit.key)
