"""Finds the objects that a value holds, without encoding it, and tells what sort each is."""

import enum
import logging
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from convoyfl.codec import libraries
from convoyfl.codec.adapter import Adapter
from convoyfl.codec.classes import has_base as has_base
from convoyfl.codec.classes import per_type

ATOMS = frozenset({type(None), bool, int, float, str})

# A whole process shares these, so they are no part of any one value.
_SHARED = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, logging.Logger)
_SEQUENCES = (list, tuple, set, frozenset, deque)


@per_type
def tensor_adapter(kind: type) -> Adapter | None:
    """The adapter of the library that has this class for its arrays, if any."""
    return next((each for each in libraries.of_type(kind) if has_base(kind, *each.tensors)), None)


@per_type
def is_tensor_type(kind: type) -> bool:
    return tensor_adapter(kind) is not None


@per_type
def is_optimizer_type(kind: type) -> bool:
    return any(has_base(kind, *adapter.optimizers) for adapter in libraries.of_type(kind))


def is_data_set(value: Any) -> bool:
    return _is_data_set_type(type(value))


@per_type
def _is_data_set_type(kind: type) -> bool:
    return any(has_base(kind, *adapter.data_sets) for adapter in libraries.of_type(kind))


@per_type
def is_mutable_type(kind: type) -> bool:
    """Unless its library knows better, Python's convention tells: what hashes by value is fixed."""
    if issubclass(kind, (*_SHARED, np.dtype, np.ufunc, types.BuiltinFunctionType)):
        return False
    for adapter in libraries.of_type(kind):
        if (answer := adapter.is_mutable(kind)) is not None:
            return answer
    return kind.__hash__ in (None, object.__hash__)


@per_type
def _is_leaf_type(kind: type) -> bool:
    if issubclass(kind, (*_SHARED, bytes)):
        return True
    return any(adapter.is_leaf(kind) for adapter in libraries.of_type(kind))


@per_type
def slots_of(kind: type) -> list[types.MemberDescriptorType]:
    """The descriptors of all that a class and its bases declare in `__slots__`."""
    return [
        member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType)
    ]


def parts_of(value: Any) -> Iterable[Any]:
    """What a value holds directly: its items, keys, slots and attributes."""
    kind = type(value)
    if kind in _SEQUENCES:
        return value  # type: ignore[no-any-return]
    if isinstance(value, np.ndarray):
        return value.flat if value.dtype == object else ()
    if _is_leaf_type(kind):
        return ()
    parts = [getattr(value, slot.__name__, None) for slot in slots_of(kind)]
    if isinstance(value, dict | types.MappingProxyType):
        parts += [*value, *value.values()]
    elif isinstance(value, _SEQUENCES):
        parts += value
    attributes = getattr(value, "__dict__", None) if kind.__dictoffset__ else None
    return [*parts, *attributes.values()] if isinstance(attributes, Mapping) else parts


def walk(root: Any, enter: Callable[[Any], bool] = lambda value: True) -> Iterator[Any]:
    """Every object under `root` but atoms, once each, in an order that its structure fixes."""
    seen: dict[int, Any] = {}
    stack = [] if type(root) in ATOMS else [root]
    while stack:
        value = stack.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            yield value
            if enter(value):
                stack += [part for part in parts_of(value) if type(part) not in ATOMS]
