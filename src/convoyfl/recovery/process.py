"""State that belongs to the process: libraries' own generators, and switches that steps set."""

import ctypes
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
        self._python = random.getstate()
        self._numpy = _numpy_words()

    def capture(self) -> dict[str, Any]:
        states = generators.library_states()
        if random.getstate() != self._python:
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
        switches = _read_switches().items()
        return {
            "generators": self._shared.capture(),
            "libraries": {
                place: _state_kind(type(each)).filling(each)
                for place, each in self._library_generators().items()
            },
            "switches": {name: now for name, now in switches if now != self._switches.get(name)},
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
                    self._vacancies += _vacancies_in(name)
                    for path, generator in _generators_in(name):
                        if id(generator) not in known:
                            known.add(id(generator))
                            self._generators[name, path] = generator
        return self._generators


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
    switches = dict(_SWITCHES)
    for adapter in libraries.in_use():
        switches.update(adapter.switches)
    found = {}
    for name, switch in switches.items():
        if module := sys.modules.get(switch.module):
            try:
                found[name] = switch.read(module)
            except (AttributeError, RuntimeError):  # this version, or this use of it, has none
                continue
    return found


def _vacancies_in(module: str) -> list[tuple[Path, Mapping[str, Any], str]]:
    scope = code.globals_of(sys.modules.get(module))
    holders: list[tuple[Path, Mapping[str, Any]]] = [((module,), scope)]
    for name, value in list(scope.items()):
        if issubclass(type(value), type) and vars(value).get("__module__") == module:
            holders.append(((module, name), vars(value)))
    return [
        (path, entries, name)
        for path, entries in holders
        for name, value in list(entries.items())
        if value is None and type(name) is str and _NAMES_A_GENERATOR.search(name)
    ]


def _generators_in(module: str) -> list[tuple[str, Any]]:
    """Each with its path there. For a NumPy `Generator` that is its bit generator."""
    members = list(code.globals_of(sys.modules.get(module)).items())
    for name, value in members.copy():
        if issubclass(type(value), type) and vars(value).get("__module__") == module:
            members += ((f"{name}.{inner}", each) for inner, each in vars(value).items())
    found = []
    for path, value in members:
        if type(value) is np.random.Generator:
            found.append((f"{path}.bit_generator", value.bit_generator))
        elif type(value) in (random.Random, np.random.RandomState):
            found.append((path, value))
    return found


@per_type
def _state_kind(kind: type) -> Kind:
    """The kind of a generator of NumPy's or Python's."""
    choice = adapters_choice(kind)
    return choice if isinstance(choice, Kind) else generator_kinds.PYTHON
