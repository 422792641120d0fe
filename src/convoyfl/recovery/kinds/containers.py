"""Python's own containers. Each also serves for the contents of its subclasses' instances."""

import gc
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from types import MappingProxyType
from typing import Any

from convoyfl.recovery.kinds.base import Kind, Label, Namespace, entry_labels, pairs


class Dict(Namespace):
    name = "dict"

    def entries(self, value: Any) -> dict[Any, Any]:
        return value  # type: ignore[no-any-return]

    def held(self, value: Any) -> Sequence[Any]:
        return [*dict.keys(value), *dict.values(value)]

    def glimpses(self, values: list[Any]) -> list[Collection[Any]]:
        return [*values, *map(dict.values, values)]

    def put(self, value: Any, key: Any, item: Any) -> None:
        value[key] = item

    def drop(self, value: Any, key: Any) -> None:
        del value[key]

    def make(self, *arguments: Any) -> Any:
        return {}

    def fill(self, value: Any, filling: list[Any]) -> None:
        dict.clear(value)
        dict.update(value, pairs(filling))


class Ordered(Kind):
    name = "OrderedDict"
    is_patchable = True

    def held(self, value: Any) -> Sequence[Any]:
        # A subclass's attributes are seen to with its other parts.
        attributes = vars(value) if type(value) is OrderedDict else None
        if not dict.__len__(value):  # as nearly all of a torch module's are
            return [attributes or None]
        keys = list(OrderedDict.__iter__(value))
        return [attributes or None, *keys, *(dict.__getitem__(value, key) for key in keys)]

    def labels(self, value: Any, held: Sequence[Any]) -> Iterable[Label]:
        return ["__dict__", *entry_labels(held[1:])]

    def make(self, *arguments: Any) -> Any:
        return OrderedDict()

    def fill(self, value: Any, filling: list[Any]) -> None:
        if type(value) is OrderedDict:
            value.__dict__ = filling[0] or {}
        OrderedDict.clear(value)
        for key, item in pairs(filling[1:]):
            OrderedDict.__setitem__(value, key, item)


class Defaults(Kind):
    name = "defaultdict"
    is_patchable = True

    def held(self, value: Any) -> Sequence[Any]:
        return [value.default_factory, *DICT.held(value)]

    def labels(self, value: Any, held: Sequence[Any]) -> Iterable[Label]:
        return ["default_factory", *entry_labels(held[1:])]

    def make(self, *arguments: Any) -> Any:
        return defaultdict()

    def fill(self, value: Any, filling: list[Any]) -> None:
        value.default_factory = filling[0]
        DICT.fill(value, filling[1:])


class List(Kind):
    name = "list"
    is_patchable = True

    def held(self, value: Any) -> Sequence[Any]:
        return list.copy(value)

    def labels(self, value: Any, held: Sequence[Any]) -> Iterable[Label]:
        return range(len(held))

    def make(self, *arguments: Any) -> Any:
        return []

    def fill(self, value: Any, filling: list[Any]) -> None:
        list.__init__(value, filling)


class Deque(List):
    name = "deque"

    def held(self, value: Any) -> Sequence[Any]:
        return list(deque.__iter__(value))

    def filling(self, value: Any) -> Sequence[Any]:
        return [value.maxlen, *self.held(value)]

    def make(self, *arguments: Any) -> Any:
        return deque()

    def fill(self, value: Any, filling: list[Any]) -> None:
        deque.__init__(value, filling[1:], filling[0])


class Set(Kind):
    name = "set"
    is_patchable = True

    def held(self, value: Any) -> Sequence[Any]:
        return list(set.__iter__(value))

    def after_saving(self, value: Any, filling: Sequence[Any]) -> None:
        """A set's order depends on its history, which cannot be saved."""
        self.fill(value, list(filling))

    def make(self, *arguments: Any) -> Any:
        return set()

    def fill(self, value: Any, filling: list[Any]) -> None:
        set.__init__(value, [0])
        set.pop(value)  # `pop` goes on from where it last stopped, which is now the same place
        set.__init__(value, filling)


class Tuple(Kind):
    name = "tuple"

    def held(self, value: Any) -> Sequence[Any]:
        return list(tuple.__iter__(value))

    def labels(self, value: Any, held: Sequence[Any]) -> Iterable[Label]:
        return range(len(held))

    def arguments(self, value: Any) -> Sequence[Any]:
        return self.held(value)

    def make(self, *arguments: Any) -> Any:
        return arguments


class FlatTuple(Tuple):
    """One of atoms alone. Data sets hold these by the million, and they need no watching."""

    is_constant = True

    def fingerprint(self, value: Any) -> object:
        return value


class FrozenSet(Kind):
    name = "frozenset"

    def held(self, value: Any) -> Sequence[Any]:
        return list(frozenset.__iter__(value))

    def arguments(self, value: Any) -> Sequence[Any]:
        return self.held(value)

    def make(self, *arguments: Any) -> Any:
        return frozenset(arguments)


class View(Kind):
    """A live view of a mapping, which only the garbage collector's interface leads back to."""

    name = "view"

    def held(self, value: Any) -> Sequence[Any]:
        return gc.get_referents(value)

    def arguments(self, value: Any) -> Sequence[Any]:
        return [type(value).__name__.rpartition("_")[2], *self.held(value)]

    def make(self, *arguments: Any) -> Any:
        which, mapping = arguments
        return MappingProxyType(mapping) if which == "mappingproxy" else getattr(mapping, which)()


DICT = Dict()
TUPLE = Tuple()
FLAT_TUPLE = FlatTuple()
SET = Set()
FROZENSET = FrozenSet()
VIEW = View()

MUTABLE: dict[type, Kind] = {
    dict: DICT,
    OrderedDict: Ordered(),
    defaultdict: Defaults(),
    list: List(),
    deque: Deque(),
    set: SET,
}
VIEWS: set[type] = {
    MappingProxyType,
    *(
        type(getattr(mapping, which)())
        for mapping in (dict[Any, Any](), OrderedDict[Any, Any]())
        for which in ("keys", "values", "items")
    ),
}
