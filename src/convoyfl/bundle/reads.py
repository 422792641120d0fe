"""Which globals and class attributes the steps can read, and how to write their values down."""

import argparse
import dataclasses
import dis
import enum
import math
import pathlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from convoyfl.codec.code import functions_in, nested_code
from convoyfl.codec.vocabulary import dotted


class Reads:
    """Follows live functions through the user's own modules."""

    def __init__(self, is_own: Callable[[str], bool], flow_class: type) -> None:
        self.globals: dict[tuple[str, str], Any] = {}  # by module and name
        self.functions: list[FunctionType] = []
        self.classes = [base for base in flow_class.__mro__ if is_own(base.__module__)]
        self.words: set[str] = set()
        self._is_own = is_own

    def follow(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, type):
                self._follow_class(value)
            elif isinstance(value, dict | list | tuple):
                items = value.values() if isinstance(value, dict) else value
                self.follow(item for item in items if callable(item))
            else:
                self._follow_class(type(value))
                for function in functions_in(value):
                    self._follow_function(function)

    def class_attributes(self) -> dict[tuple[str, str], Any]:
        return {
            (kind.__module__, f"{kind.__name__}.{name}"): value
            for kind in self.classes
            if "." not in kind.__qualname__ and not issubclass(kind, enum.Enum)
            for name, value in vars(kind).items()
            if name in self.words and not name.startswith("__") and not hasattr(value, "__get__")
        }

    def _follow_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base not in self.classes and self._is_own(base.__module__):
                self.classes.append(base)
                self.follow(list(vars(base).values()))

    def _follow_function(self, function: FunctionType) -> None:
        module = function.__globals__.get("__name__", "")
        if function in self.functions or not self._is_own(module):
            return
        self.functions.append(function)
        codes = list(nested_code(function.__code__))
        words = {word for code in codes for word in code.co_names}
        self.words |= words
        for code in codes:
            for instruction in dis.get_instructions(code):
                if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                    self._read(module, function.__globals__, instruction.argval, words)
                elif instruction.opname == "IMPORT_NAME" and instruction.argval in sys.modules:
                    self._read_module(sys.modules[instruction.argval], words)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                self.follow([cell.cell_contents] if callable(cell.cell_contents) else [])

    def _read(self, module: str, namespace: dict[str, Any], name: str, words: set[str]) -> None:
        if name not in namespace or name.startswith("__"):
            return
        value, is_new = namespace[name], (module, name) not in self.globals
        self.globals[module, name] = value
        if isinstance(value, ModuleType):
            self._read_module(value, words)
        elif is_new:
            self.follow([value])

    def _read_module(self, module: ModuleType, words: set[str]) -> None:
        if self._is_own(module.__name__):
            for word in sorted(words):
                self._read(module.__name__, vars(module), word, words - {word})


class NotPlain(Exception):
    pass


def expression(value: Any, spell: Callable[[str], str | None]) -> str:
    """Python source for plain data, as an operator would want to read it before approving.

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
    if kind in (argparse.Namespace, SimpleNamespace):
        return build(kind, f"**{expression(vars(value), spell)}")
    if isinstance(value, pathlib.PurePath):
        return f"module('pathlib').Path({str(value)!r})"
    if dotted(kind) == "torch.device":
        return build(kind, repr(str(value)))
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcU":
        if value.size > 1_000_000:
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
    raise NotPlain
