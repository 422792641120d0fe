"""Compares two states, bit for bit and to any depth, and says where they first differ."""

import marshal
from collections import deque
from typing import Any

from convoyfl.codec import libraries
from convoyfl.recovery import paths
from convoyfl.recovery.kinds import Kinds
from convoyfl.recovery.kinds.arrays import OverMemory
from convoyfl.recovery.kinds.base import ATOMS, Kind


def first_difference(first: dict[str, Any], second: dict[str, Any]) -> str | None:
    """The path to it, which starts with one of the two dicts' keys."""
    kinds = Kinds(is_own=lambda module: False)
    for name in first | second:
        if name not in first or name not in second:
            return name
        if (path := _within(first[name], second[name], kinds)) is not None:
            return name + path
    return None


def _within(first: Any, second: Any, kinds: Kinds) -> str | None:
    queue: deque[tuple[Any, Any, tuple[Any, ...]]] = deque([(first, second, ())])
    seen: dict[tuple[int, int], object] = {}
    while queue:
        one, other, steps = queue.popleft()
        if one is other or (id(one), id(other)) in seen:
            continue
        seen[id(one), id(other)] = one, other
        if type(one) in ATOMS or type(other) in ATOMS:
            if type(one) is not type(other) or marshal.dumps(one, 2) != marshal.dumps(other, 2):
                return paths.spell(steps)
            continue
        if type(one) is type(other):
            for adapter in libraries.of_type(type(one))[:1]:
                one = adapter.compared_as(one)
                other = adapter.compared_as(other)
            seen[id(one), id(other)] = one, other
        kind = kinds.of(one)
        if _substance(kind, one) != _substance(kinds.of(other), other):
            return paths.spell(steps)
        held = kind.held(one)
        others = kind.held(other)
        if len(held) != len(others):
            return paths.spell(steps)
        for label, *pair in zip(kind.labels(one, held), held, others, strict=True):
            queue.append((pair[0], pair[1], (*steps, (kind, label))))
    return None


def _substance(kind: Kind, value: Any) -> object:
    """All of an object but what it holds."""
    if isinstance(kind, OverMemory):
        return value.dtype, value.shape, kind.elements(value)
    if kind.is_always_saved:  # a generator, whose state no fingerprint covers
        return [each for each in kind.filling(value) or () if type(each) is bytes]
    return kind.name, repr(kind.fingerprint(value))
