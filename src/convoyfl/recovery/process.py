"""State that belongs to the process: libraries' own generators, and switches that steps set."""

import ctypes
import functools
import importlib
import os
import random
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from convoyfl.codec import generators, libraries
from convoyfl.codec.adapter import Switch
from convoyfl.codec.classes import per_type
from convoyfl.codec.names import find_anything
from convoyfl.recovery.installed.places import ATTRIBUTE, Edit, Path
from convoyfl.recovery.installed.search import GENERATORS
from convoyfl.recovery.kinds import code
from convoyfl.recovery.kinds import generators as generator_kinds
from convoyfl.recovery.kinds.base import Kind, adapters_choice


def _extend_import_path(system: Any, saved: list[str]) -> None:
    system.path[:0] = [each for each in saved if each not in system.path and os.path.exists(each)]


# Searching these would only cost time: `generators` has what they keep.
_WITHOUT_GENERATORS = sys.stdlib_module_names | {"convoyfl"}

_NAMES_A_GENERATOR = re.compile(r"rng|rand|generator|^_*(rs|r|gen)$", re.IGNORECASE)

_TWISTER_BYTES = 625 * 4  # its words, and its position among them

# What the C class under `random.Random` adds to a bare object.
_PYTHON_BYTES = random.Random.__mro__[1].__basicsize__ - object.__basicsize__
_PYTHON_TWISTER = (ctypes.c_char * _PYTHON_BYTES).from_address(
    id(random._inst) + object.__basicsize__
)

# Those of Python itself. A library's are in its adapter.
_SWITCHES = {
    "folder": Switch.of_functions("os", "getcwd", "chdir"),
    "import path": Switch("sys", lambda system: system.path.copy(), _extend_import_path),
    "recursion limit": Switch.of_functions("sys", "getrecursionlimit", "setrecursionlimit"),
    "digits": Switch.of_functions("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    "socket timeout": Switch.of_functions("socket", "getdefaulttimeout", "setdefaulttimeout"),
    "csv limit": Switch.of_functions("csv", "field_size_limit", "field_size_limit"),
    "locale": Switch(
        "_locale",
        lambda locale: locale.setlocale(locale.LC_ALL),
        lambda locale, saved: locale.setlocale(locale.LC_ALL, saved),
    ),
    "decimal precision": Switch(
        "decimal",
        lambda decimal: (decimal.getcontext().prec, decimal.getcontext().rounding),
        lambda decimal, saved: decimal.setcontext(decimal.Context(*saved)),
    ),
}


def restore_import_path(saved: dict[str, Any]) -> None:
    """Ahead of the rest, since the modules that steps imported may lie there."""
    _extend_import_path(sys, saved["switches"].get("import path", []))


class SharedGenerators:
    """Make it when they have been seeded, as every worker of this node seeds them.

    Many flows use only a library's or their own, so Python's and NumPy's are saved only once used.
    """

    def __init__(self) -> None:
        self._seeded = generators.python_state() | generators.numpy_state()
        self._python = _python_words()
        self._numpy = _numpy_words()

    def capture(self) -> dict[str, Any]:
        states = generators.library_states()
        if _python_words() != self._python:
            states |= generators.python_state()
        if _numpy_words() != self._numpy:
            states |= generators.numpy_state()
        return states

    def restore(self, saved: dict[str, Any]) -> None:
        generators.restore(self._seeded | saved)


class ProcessState:
    """Make it when the first build is done. Only switches that steps then change are saved."""

    def __init__(self, is_own: Callable[[str], bool], shared: SharedGenerators) -> None:
        self._shared = shared
        self._is_own = is_own
        self._switches = _read_switches()
        self._environment = dict(os.environb)
        self._searched: set[str] = set()
        self._module_count = 0
        self._generators: dict[tuple[str, str], Any] = {}
        # Where a library has None for now, and may make a generator when it first needs one.
        self._vacancies: list[tuple[Path, Mapping[str, Any], str]] = []
        self._library_generators()

    def made_generators(self) -> list[Edit]:
        """Those that libraries have made since they were imported."""
        self._library_generators()
        return [
            Edit(ATTRIBUTE, path, name, entries[name])
            for path, entries, name in self._vacancies
            if type(entries.get(name)) in GENERATORS
        ]

    def capture(self) -> dict[str, Any]:
        switches = _read_switches()
        changed = {} if switches == self._switches else switches
        return {
            "generators": self._shared.capture(),
            "libraries": {
                place: _state_kind(type(each)).filling(each)
                for place, each in self._library_generators().items()
            },
            "switches": {
                name: now for name, now in changed.items() if now != self._switches.get(name)
            },
            "environment": self._changed_variables(),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        for name, value in saved["environment"].items():
            if value is None:
                os.environb.pop(name, None)
            else:
                os.environb[name] = value
        for name, value in saved["switches"].items():
            switch = _switch_named(name)
            switch.write(importlib.import_module(switch.module), value)
        for place, filling in saved["libraries"].items():
            generator = find_anything(*place)
            _state_kind(type(generator)).fill(generator, filling)
        self._shared.restore(saved["generators"])  # last, as the imports above may draw

    def reseed(self, salt: bytes) -> None:
        sources = [random._inst, np.random.mtrand._rand, *self._library_generators().values()]
        for adapter in libraries.in_use():
            adapter.reseed_generators(salt)
        for source in sources:
            _state_kind(type(source)).reseed(source, salt)
            if type(source) is np.random.RandomState:
                bits = source._bit_generator
                _state_kind(type(bits)).reseed(bits, salt)

    def _changed_variables(self) -> dict[bytes, bytes | None]:
        now: dict[bytes, bytes] = os.environb._data  # type: ignore[attr-defined]
        if now == self._environment:
            return {}
        names = now.keys() | self._environment.keys()
        return {
            name: now.get(name) for name in names if now.get(name) != self._environment.get(name)
        }

    def _library_generators(self) -> dict[tuple[str, str], Any]:
        """Those in libraries' globals and classes, such as the one of MONAI's transforms."""
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            known = {*map(id, self._generators.values()), id(random._inst)}
            known |= {id(np.random.mtrand._rand), id(np.random.mtrand._rand._bit_generator)}
            for name in sorted(sys.modules.keys() - self._searched):
                self._searched.add(name)
                if _may_hold_generators(name) and not self._is_own(name):
                    for path, entries in _namespaces_in(name):
                        self._search(path, entries, known)
        return self._generators

    def _search(self, path: Path, entries: Mapping[str, Any], known: set[int]) -> None:
        """For a NumPy `Generator`, what is noted is its bit generator."""
        for name, value in list(entries.items()):
            if value is None:
                if _NAMES_A_GENERATOR.search(str(name)):
                    self._vacancies.append((path, entries, name))
            elif type(value) in GENERATORS:
                steps = [*path[1:], name]
                if type(value) is np.random.Generator:
                    value = value.bit_generator
                    steps.append("bit_generator")
                if id(value) not in known:
                    known.add(id(value))
                    self._generators[path[0], ".".join(steps)] = value


def _python_words() -> tuple[bytes, float | None]:
    """The memory of Python's generator. Asking it for its state makes 625 numbers."""
    generator: Any = random._inst
    return _PYTHON_TWISTER.raw, generator.gauss_next


def _numpy_words() -> bytes | None:
    """The memory of NumPy's generator. Asking it for its state takes fifty times as long."""
    bits = np.random.mtrand._rand._bit_generator
    if type(bits) is not np.random.MT19937:
        return None
    return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)


def _may_hold_generators(module: str) -> bool:
    package = module.partition(".")[0]
    if package in _WITHOUT_GENERATORS or sys.modules.get(module) is None:
        return False
    return all(adapter.may_hold_generators for adapter in libraries.of_module(package))


def _switch_named(name: str) -> Switch:
    library = libraries.library_in(name)
    return libraries.adapter(library).switches[name] if library else _SWITCHES[name]


def _read_switches() -> dict[str, Any]:
    found = {}
    for name, read, module in _switches_in_use(len(sys.modules)):
        try:
            found[name] = read(module)
        except (AttributeError, RuntimeError):  # this version, or this use of it, has none
            continue
    return found


@functools.lru_cache(1)
def _switches_in_use(module_count: int) -> list[tuple[str, Callable[[Any], Any], Any]]:
    """Worked out again only after an import."""
    switches = dict(_SWITCHES)
    for adapter in libraries.in_use():
        switches.update(adapter.switches)
    modules = {name: sys.modules.get(switch.module) for name, switch in switches.items()}
    return [(name, switches[name].read, module) for name, module in modules.items() if module]


def _namespaces_in(module: str) -> list[tuple[Path, Mapping[str, Any]]]:
    """Its globals, and its classes' attributes."""
    scope = code.globals_of(sys.modules.get(module))
    classes = [
        ((module, name), vars(value))
        for name, value in list(scope.items())
        if issubclass(type(value), type) and vars(value).get("__module__") == module
    ]
    return [((module,), scope), *classes]


@per_type
def _state_kind(kind: type) -> Kind:
    """The kind of a generator of NumPy's or Python's."""
    choice = adapters_choice(kind)
    return choice if isinstance(choice, Kind) else generator_kinds.PYTHON
