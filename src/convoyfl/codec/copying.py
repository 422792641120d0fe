"""Copies of flow state within one process, which stand in for a trip across the network."""

import copy
from collections.abc import Mapping
from types import CellType, FunctionType
from typing import Any

import numpy as np

from convoyfl.codec import closures, libraries
from convoyfl.codec.classes import dotted
from convoyfl.codec.refusal import Refused
from convoyfl.codec.walk import ATOMS, walk

_UNCOPYABLE = TypeError, RuntimeError, NotImplementedError


def copy_state(values: Mapping[str, Any]) -> dict[str, Any]:
    """One deep copy of all the values, so links between them survive."""
    memo: dict[int, Any] = {}
    copied = {}
    for name, value in values.items():
        try:
            copied[name] = deep_copy(value, memo)
        except _UNCOPYABLE as error:
            refused = Refused(
                value,
                f"is a {dotted(type(value))} that cannot be copied ({error}). Make it a private "
                "attribute, exclude it, or give it a name with a leading underscore.",
            )
            refused.within(values, [(name, value)], ".{}")
            raise refused from None
    return copied


def copy_for_join(values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that keeps gradients, and shares whatever cannot be copied.

    OpenFL's `single_process` copies nothing on the way back. Flows written for it count on
    gradients reaching the join, and on keeping a handle such as an open file at a site.
    """
    memo: dict[int, Any] = {}
    return {name: _copy_or_share(value, memo, gradients=True) for name, value in values.items()}


def _copy_or_share(value: Any, memo: dict[int, Any], gradients: bool) -> Any:
    finished = len(memo)
    try:
        return deep_copy(value, memo, gradients)
    except _UNCOPYABLE:
        while len(memo) > finished:  # forget the copies that were left half made
            memo.popitem()
        return value


def _copy_closure(function: FunctionType, memo: dict[int, Any], gradients: bool) -> None:
    """`copy.deepcopy` would share it, and with it whatever it has captured."""
    cells = closures.cells_of(function)
    new = {name for name, cell in cells.items() if id(cell) not in memo}
    copies = {name: memo.setdefault(id(cell), CellType()) for name, cell in cells.items()}
    definition = closures.Definition(function.__code__, function.__globals__, imports={})
    copied = memo[id(function)] = definition.function(copies)
    for name, each in closures.captured_by(function).items():
        if name in new:
            content = each if closures.is_flow(each) else _copy_or_share(each, memo, gradients)
            copies[name].cell_contents = content
    for name, each in closures.settings_of(function).items():
        setattr(copied, name, _copy_or_share(each, memo, gradients))


def deep_copy(value: Any, memo: dict[int, Any], gradients: bool = False) -> Any:
    """`copy.deepcopy`, with short cuts for what most states are made of."""
    kind = type(value)
    if kind in ATOMS:
        return value
    if id(value) in memo:
        return memo[id(value)]
    if kind is np.ndarray and not value.dtype.hasobject:
        memo[id(value)] = value.copy("K")
    elif kind is list and ATOMS.issuperset(map(type, value)):
        memo[id(value)] = value.copy()
    elif kind is dict:
        mapping = memo[id(value)] = {}
        for key, item in value.items():
            key = key if type(key) in ATOMS else deep_copy(key, memo, gradients)
            mapping[key] = deep_copy(item, memo, gradients)
    else:
        for part in list(walk(value, enter=lambda part: id(part) not in memo)):
            if id(part) not in memo and closures.is_users_closure(part):
                _copy_closure(part, memo, gradients)
            for adapter in libraries.of_type(type(part)):
                if id(part) not in memo:
                    adapter.prepare_copy(part, memo, gradients)
        return copy.deepcopy(value, memo)
    return memo[id(value)]
