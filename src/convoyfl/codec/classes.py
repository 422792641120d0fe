"""Asks about classes by name, so that their libraries need not be imported."""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

T = TypeVar("T")


def per_type(function: Callable[[type], T]) -> Callable[[type], T]:
    """Remember the answers, though not for ever: a notebook makes new classes all the time."""
    return lru_cache(4096)(function)  # type: ignore[return-value, unused-ignore]


def dotted(value: Any) -> str:
    """The full name of a class or function."""
    return f"{value.__module__}.{value.__qualname__}"


def loaded(name: str) -> Any:
    """What a dotted name stands for among the modules already imported, or None."""
    module = name
    attributes: list[str] = []
    while module and module not in sys.modules:
        module, _, last = module.rpartition(".")
        attributes.insert(0, last)
    found: Any = sys.modules.get(module or "builtins")
    for attribute in attributes:
        found = getattr(found, attribute, None)
    return found


def has_base(kind: type, *names: str) -> bool:
    """Whether a class derives from one with such a dotted name, which need not be imported."""
    return any(dotted(base) in names for base in kind.__mro__)
