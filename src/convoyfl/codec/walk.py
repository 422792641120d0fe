"""Finds the objects that a value holds, without encoding it."""

import enum
import logging
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

ATOMS = frozenset({type(None), bool, int, float, str})

_SHARED = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, logging.Logger)
_SEQUENCES = (list, tuple, set, frozenset, deque)


T = TypeVar("T")


def per_type(function: Callable[[type], T]) -> Callable[[type], T]:
    """Remember the answers, though not for ever: a notebook makes new classes all the time."""
    return lru_cache(4096)(function)  # type: ignore[return-value, unused-ignore]


def has_base(kind: type, *names: str) -> bool:
    """Whether a class derives from one with such a dotted name, which need not be imported."""
    return any(f"{base.__module__}.{base.__qualname__}" in names for base in kind.__mro__)


@per_type
def is_tensor_type(kind: type) -> bool:
    return has_base(kind, "torch.Tensor")


@per_type
def is_optimizer_type(kind: type) -> bool:
    return has_base(kind, "torch.optim.optimizer.Optimizer")


@per_type
def is_mutable_type(kind: type) -> bool:
    """Python's own convention tells: what hashes by value does not change."""
    if issubclass(kind, (*_SHARED, np.dtype, np.ufunc, types.BuiltinFunctionType)):
        return False
    if kind.__module__ == "torch" and not is_tensor_type(kind):  # dtypes, layouts and the like
        return False
    return kind.__hash__ in (None, object.__hash__) or is_tensor_type(kind)


@per_type
def _is_leaf_type(kind: type) -> bool:
    # Frames derived from one another share immutable inner parts, such as their index.
    return issubclass(kind, (*_SHARED, bytes)) or kind.__module__.partition(".")[0] == "pandas"


@per_type
def slots_of(kind: type) -> list[types.MemberDescriptorType]:
    members = (vars(base).values() for base in kind.__mro__ if "__slots__" in vars(base))
    return [m for each in members for m in each if isinstance(m, types.MemberDescriptorType)]


def parts_of(value: Any) -> Iterable[Any]:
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
