"""Plain data as Python source, which an operator can read before approving it."""

import argparse
import dataclasses
import enum
import importlib
import math
import pathlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np

from convoyfl.codec import libraries

_LARGEST_ARRAY = 1_000_000  # elements
_MOST_SETTINGS = 200  # a larger dict is data, and no record of settings
_RECORDS = (argparse.Namespace, SimpleNamespace)


class NotPlain(Exception):
    """The value cannot be written as source."""


def expression(value: Any, spell: Callable[[str], str | None]) -> str:
    """Source that `evaluate` turns back into an equal value. Raises `NotPlain` if there is none.

    `spell` gives the name on a node of one of the user's own modules, and None for others.
    """

    def items(values: Iterable[Any]) -> str:
        return "".join(f"{expression(item, spell)}, " for item in values)

    def build(kind: type, arguments: str) -> str:
        module = spell(kind.__module__) or kind.__module__
        return f"module({module!r}).{kind.__qualname__}({arguments.removesuffix(', ')})"

    kind = type(value)
    if kind is float and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or kind in (bool, int, float, complex, str, bytes, range):
        return repr(value)
    if kind is tuple:
        return f"({items(value)})"
    if kind is list:
        return f"[{items(value)[:-2]}]"
    if kind in (set, frozenset):
        return f"{kind.__name__}([{items(sorted(value, key=repr))[:-2]}])"
    if kind in (dict, OrderedDict):
        pairs = (f"{expression(k, spell)}: {expression(v, spell)}" for k, v in value.items())
        text = f"{{{', '.join(pairs)}}}"
        return text if kind is dict else build(kind, text)
    if kind in _RECORDS:
        return build(kind, f"**{expression(vars(value), spell)}")
    if isinstance(value, pathlib.PurePath):
        return f"module('pathlib').Path({str(value)!r})"
    for adapter in libraries.of_type(kind):
        if (arguments := adapter.source_arguments(value)) is not None:
            return build(kind, items(arguments))
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcU":
        if value.size > _LARGEST_ARRAY:
            raise NotPlain
        array = f"module('numpy').array({expression(value.tolist(), spell)}, {value.dtype.str!r})"
        return array + ("[()]" if isinstance(value, np.generic) else f".reshape({value.shape})")
    if spell(kind.__module__) and "<" not in kind.__qualname__:
        if isinstance(value, enum.Enum):
            return build(kind, expression(value.value, spell))
        if dataclasses.is_dataclass(kind):
            fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(kind) if f.init}
            return build(kind, f"**{expression(fields, spell)}")
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return build(kind, items(value))
        if (
            kind.__bases__ == (object,)
            and "__reduce__" not in vars(kind)
            and hasattr(value, "__dict__")
        ):
            module = spell(kind.__module__)
            return f"made(module({module!r}).{kind.__qualname__}, {expression(vars(value), spell)})"
    raise NotPlain


def expression_or_none(value: Any, spell: Callable[[str], str | None]) -> str | None:
    try:
        return expression(value, spell)
    except (NotPlain, RecursionError):
        return None


def evaluate(text: str) -> Any:
    """The value of an `expression`, on a node that has accepted the flow's code."""

    def made(kind: type, attributes: dict[str, Any]) -> Any:
        value: Any = object.__new__(kind)
        vars(value).update(attributes)
        return value

    return eval(text, {"module": importlib.import_module, "made": made})


def comparable(value: Any) -> str | None:
    """A number, or the numbers in a record of settings. Text, such as a path, may well differ."""
    if type(value) in (int, float):
        return repr(value)
    is_record = dataclasses.is_dataclass(type(value)) or type(value) in _RECORDS
    fields = getattr(value, "__dict__", None) if is_record else value
    if not isinstance(fields, dict) or len(fields) > _MOST_SETTINGS:
        return None
    numbers = {
        name: each
        for name, each in fields.items()
        if type(each) in (int, float) and type(name) is str
    }
    return repr(numbers) if numbers else None
