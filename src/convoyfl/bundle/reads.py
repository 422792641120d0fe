"""Which globals and class attributes the steps can read."""

import dis
import enum
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from convoyfl.codec.code import functions_in, nested_code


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

    def top_level_names(self) -> set[str]:
        used: list[Any] = [*self.functions, *self.classes]
        definitions = (each.__qualname__.partition(".")[0] for each in used)
        return {name for _, name in self.globals}.union(definitions)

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
        self.words |= words | {c for code in codes for c in code.co_consts if isinstance(c, str)}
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
        # What is no identifier is not from the source: pytest adds such names to each `assert`.
        if name not in namespace or name.startswith("__") or not name.isidentifier():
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
