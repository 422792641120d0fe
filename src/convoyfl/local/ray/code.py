"""Gets the user's code to the actors: modules as source, and what cannot be imported by value."""

import dis
import operator
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

from convoyfl.bundle.collect import Collector
from convoyfl.bundle.modules import ModuleFinder
from convoyfl.codec.code import nested_code
from convoyfl.flow.analysis import functions_used
from convoyfl.flow.steps import steps_of
from convoyfl.local.ray.parcels import Parcel, Wrapper
from convoyfl.protocol.messages import Bundle


@dataclass
class Lesson:
    """What an actor must learn before it can open a parcel."""

    bundle: Bundle | None
    classes: Parcel | None  # opens as a dict from numbers to classes
    values: Parcel | None  # opens as a dict from "module:name" to what the user has set there


@dataclass
class Taught:
    """What a runtime's actors have been given in any run."""

    classes: dict[int, type] = field(default_factory=dict)
    globals: set[str] = field(default_factory=set)


class Courier:
    """Wraps one run's objects, and notes in `lessons` the code that they turn out to need."""

    def __init__(self, flow_class: type, taught: Taught) -> None:
        self.lessons: list[Lesson] = []
        self.numbers: dict[int, int] = {}
        self._flow_class = flow_class
        self._taught = taught
        self._finder = ModuleFinder()
        self._code: dict[int, Any] = {}
        self._modules: set[str] = set()

    def wrap(self, value: Any) -> Parcel:
        known = len(self._modules), len(self._code)
        parcel, new = self._attempt(value)
        definitions = None
        if new:  # they go ahead on their own, so that this and later parcels can use numbers
            self._taught.classes |= new
            definitions = Wrapper(self.numbers).wrap(new)
            self.numbers |= {number: number for number in new}
            parcel = Wrapper(self.numbers).wrap(value)
        bundle = values = None
        if self._modules and known != (len(self._modules), len(self._code)):
            collector = _ModuleCollector(self._flow_class, None, self._finder)
            bundle = collector.modules(sorted(self._modules), list(self._code.values()))
            values = Wrapper(self.numbers).wrap(self._live_values(bundle))
        if bundle or definitions:
            self.lessons.append(Lesson(bundle, definitions, values))
        return parcel

    def _live_values(self, bundle: Bundle) -> dict[str, Any]:
        """Includes those of earlier runs, which the user may since have set back."""
        self._taught.globals.update(bundle.values)
        values = {}
        for key in self._taught.globals:
            module, _, name = key.partition(":")
            with suppress(KeyError, AttributeError):
                values[key] = operator.attrgetter(name)(sys.modules[module])
        return values

    def _attempt(self, value: Any) -> tuple[Parcel, dict[int, type]]:
        watcher = _Watcher(self.numbers)
        parcel, new = watcher.wrap(value), {}
        for each in watcher.code:
            if isinstance(each, CodeType):
                names = [name for code in nested_code(each) for name in _imports(code)]
            elif isinstance(each, ModuleType):
                names = [name for name in list(sys.modules) if _within(name, each.__name__)]
            else:
                module = each.__module__ or ""
                by_value = module == "__main__" or "<" in each.__qualname__
                names = [] if by_value else [module]
                if self._finder.is_own(module):
                    self._code[id(getattr(each, "__code__", each))] = each
                if by_value and isinstance(each, type):
                    new[id(each)] = each
            self._modules.update(filter(self._finder.is_own, set(names) - {"__main__"}))
        return parcel, new


def _imports(code: CodeType) -> list[str]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"]
    return names + [f"{name}.{word}" for name in names for word in code.co_names]


def _within(module: str, package: str) -> bool:
    return module == package or module.startswith(f"{package}.")


class _Watcher(Wrapper):
    def __init__(self, numbers: dict[int, int]) -> None:
        super().__init__(numbers)
        self.code: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        is_code = isinstance(value, type | FunctionType | ModuleType | CodeType)
        if is_code and id(value) not in self._numbers:
            self.code.append(value)
        return super().reducer_override(value)


class _ModuleCollector(Collector):
    """A federation's bundle, less `__main__`, which may be a notebook with no file to send."""

    def modules(self, names: list[str], code: list[Any]) -> Bundle:
        for step in steps_of(self._flow_class):
            self._reads.follow(functions_used(self._flow_class, step))
        self._reads.follow(code)
        for name in names:
            self._add(name, certain=False)
        modules = sorted(self._modules.values(), key=lambda module: module.name)
        return Bundle(modules, "convoyfl", "FLSpec", values=self._values()[0])
