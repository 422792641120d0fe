"""One `Kind` for each way in which objects keep state, and the choice among them.

A library's own kinds are in its adapter, in `convoyfl.frameworks`. Most objects need none: an
instance of a class written in Python is taken apart attribute by attribute.
"""

import csv
import enum
import io
import logging
import random
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convoyfl.codec.classes import has_base
from convoyfl.codec.walk import is_data_set
from convoyfl.recovery import rebuilding
from convoyfl.recovery.kinds import (
    arrays,
    code,
    containers,
    files,
    handles,
    objects,
    stores,
)
from convoyfl.recovery.kinds.base import ATOMS, Absent, Choice, Kind, adapters_choice, is_among

_CONSTANTS = (
    *("builtins.range", "builtins.slice", "builtins.ellipsis", "builtins.NotImplementedType"),
    *("builtins.method_descriptor", "builtins.wrapper_descriptor", "re.Pattern", "uuid.UUID"),
    *("datetime.", "zoneinfo.", "decimal.Decimal", "fractions.Fraction"),
    *("pathlib.PurePath", "pathlib._local.PurePath"),
    *("types.GenericAlias", "types.UnionType", "typing._Final", "typing.TypeVar"),
    "fsspec.spec.AbstractFileSystem",
)
_SEALED = ("PIL.Image.Image",)
_PLAIN = ATOMS | {*containers.MUTABLE, tuple}
_CSV = type(csv.reader([])), type(csv.writer(io.StringIO()))
_STREAMS = ("stdin", "stdout", "stderr", "__stdin__", "__stdout__", "__stderr__")


class Kinds:
    """`is_own` tells the user's modules, whose globals are state, from libraries'."""

    def __init__(self, is_own: Callable[[str], bool]) -> None:
        self.is_own = is_own
        self._choices: dict[type, Choice] = {}
        self._named: dict[int, tuple[Any, code.Named]] = {}  # by id, which the object keeps valid
        self._unnamed: dict[int, Any] = {}
        self._searched_for_sentinels = 0

    def of(self, value: Any) -> Kind:
        """The kind of any value but an atom."""
        try:
            return self._of(value)
        except Exception:  # an odd object must cost no more than the next restart
            return handles.OPAQUE

    def of_new(self, value: Any, holders: Sequence[Any]) -> Kind:
        """The kind of an object that a step made, which a restart must make from nothing."""
        kind = self.of(value)
        if kind is objects.INSTANCE and self._choices[type(value)] == self._with_own_pickling:
            parts = (
                each for each in getattr(value, "__dict__", {}).values() if type(each) not in _PLAIN
            )
            return _around(value, [p for p in parts if isinstance(self.of(p), handles.Service)])
        return kind.held_by(holders)

    def named(self) -> list[tuple[Any, tuple[str, str]]]:
        """The libraries' objects that have been met so far, each with its module and name."""
        return [(value, kind.place) for value, kind in self._named.values()]

    def name(self, value: Any, module: str, name: str) -> None:
        """A new worker will find a library's object here, whatever that says of itself."""
        if id(value) not in self._named:
            self._named[id(value)] = value, code.Named(module, name)

    def unname(self, value: Any) -> None:
        """A new worker will find something else under the name that this object claims."""
        self._named.pop(id(value), None)
        self._unnamed[id(value)] = value

    def _of(self, value: Any) -> Kind:
        choice = self._choices.get(type(value))
        if choice is None:
            choice = self._choices[type(value)] = self._choice_for(type(value))
            self._note_singletons(type(value))
        if named := self._named.get(id(value)):
            return named[1]
        kind = choice if isinstance(choice, Kind) else choice(value)
        if rebuilding.is_rebuilt(value) and not _would_lose_by_rebuilding(kind, value):
            return handles.REBUILT
        return kind

    def _choice_for(self, kind: type) -> Choice:
        exact: dict[type, Choice] = {
            **containers.MUTABLE,
            **handles.BY_TYPE,
            **dict.fromkeys(containers.VIEWS, containers.VIEW),
            **dict.fromkeys(_CSV, files.ROWS),
            tuple: _tuple,
            frozenset: containers.FROZENSET,
            bytes: objects.BYTES,
            object: self._sentinel,
            types.FunctionType: self._function,
            code.CACHED_FUNCTION: self._function,
            types.BuiltinFunctionType: self._builtin,
            types.MethodWrapperType: code.BUILTIN_METHOD,
        }
        if kind in exact:
            return exact[kind]
        by_base: dict[Any, Choice] = {
            type: self._class,
            types.ModuleType: self._module,
            enum.Enum: objects.OWN_MEMBER if self.is_own(kind.__module__) else objects.MEMBER,
            logging.Logger: code.LOGGER,
            threading.Thread: handles.choose_for_thread,
            np.ndarray: arrays.choose,
            **code.BY_BASE,
        }
        for base, choice in by_base.items():
            if base in kind.__mro__:
                return choice
        return self._library_choice(kind) or self._general_choice(kind)

    def _library_choice(self, kind: type) -> Choice | None:
        if has_base(kind, "_io._IOBase") and not issubclass(kind, io.StringIO | io.BytesIO):
            return self._file
        if is_among(kind, _CONSTANTS):
            return objects.CONSTANT
        if choice := adapters_choice(kind):
            return choice
        if is_among(kind, _SEALED):
            return objects.SEALED
        for base, found in (handles.BY_BASE | stores.BY_BASE).items():
            if has_base(kind, base):
                return found
        return handles.SERVICE if handles.is_service(kind) else None

    def _general_choice(self, kind: type) -> Choice:
        native = objects.native_base(kind)
        if native in objects.IMMUTABLE:
            return objects.IMMUTABLE_INSTANCE
        if native not in objects.CONTENTS:
            return self._native
        if issubclass(kind, random.Random):
            return objects.RANDOM_INSTANCE
        ways = ("__getstate__", "__reduce__", "__reduce_ex__")
        if any(getattr(kind, way) is not getattr(native, way) for way in ways):
            return self._with_own_pickling
        return objects.INSTANCE

    # Choices that depend on the value

    def _by_name(self, value: Any, place: tuple[str, str] | None) -> Kind | None:
        if place is None or self.is_own(place[0]) or id(value) in self._unnamed:
            return None
        self._named[id(value)] = value, code.Named(*place)
        return self._named[id(value)][1]

    def _module(self, value: Any) -> Kind:
        place = code.name_of(value)
        return self._by_name(value, place) or (code.MODULE if place else handles.SERVICE)

    def _class(self, value: Any) -> Kind:
        if value is Absent:
            return code.GAP
        if named := self._by_name(value, code.name_of(value)):
            return named
        if objects.native_base(value) is not value:
            return code.CLASS
        is_known = any(each is value for each in vars(types).values())
        return code.BUILTIN_TYPE if is_known else handles.SERVICE

    def _function(self, value: Any) -> Kind:
        if named := self._by_name(value, code.name_of(value)):
            return named
        if type(value) is code.CACHED_FUNCTION:
            is_plain = type(value.__wrapped__) is types.FunctionType
            return code.CACHE if is_plain else handles.OPAQUE
        return code.HOMELESS_FUNCTION if code.home_of(value) is None else code.FUNCTION

    def _builtin(self, value: Any) -> Kind:
        if named := self._by_name(value, code.name_of(value, value.__name__)):
            return named
        return handles.SERVICE if value.__self__ is None else code.BUILTIN_METHOD

    def _file(self, value: Any) -> Kind:
        name = next((name for name in _STREAMS if getattr(sys, name) is value), None)
        return code.Named("sys", name) if name else files.choose(value)

    def _native(self, value: Any) -> Kind:
        recipe = objects.reduce(value)
        if isinstance(recipe, str):
            return self._by_name(value, code.name_of(value, recipe)) or handles.SERVICE
        return handles.OPAQUE if recipe is None else objects.REDUCED

    def _with_own_pickling(self, value: Any) -> Kind:
        parts = getattr(value, "__dict__", {}).values()
        suspects = (each for each in parts if objects.is_native(type(each)))
        return _around(value, [each for each in suspects if self.of(each) is handles.OPAQUE])

    # Objects that a library keeps under a name, and compares others with by identity

    def _note_singletons(self, kind: type) -> None:
        module = getattr(kind, "__module__", None)
        if not isinstance(module, str) or module == "builtins" or self.is_own(module):
            return
        for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
            if type(value) is kind and not isinstance(value, type) and not is_data_set(value):
                self._by_name(value, (module, name))

    def _sentinel(self, value: Any) -> Kind:
        if self._searched_for_sentinels != len(sys.modules):
            self._searched_for_sentinels = len(sys.modules)
            for module_name, module in list(sys.modules.items()):
                for name, each in list(code.globals_of(module).items()):
                    if type(each) is object and id(each) not in self._named:
                        self._by_name(each, (module_name, name))
        return self._named[id(value)][1] if id(value) in self._named else handles.SENTINEL


def _around(value: Any, obstacles: list[Any]) -> Kind:
    """A class's own way of pickling is taken only to get round such things as a C pointer."""
    if obstacles and isinstance(objects.reduce(value), tuple):
        still_held = set(map(id, objects.REDUCED.held(value)))
        if still_held.isdisjoint(map(id, [*obstacles, vars(value)])):
            return objects.REDUCED
    return objects.INSTANCE


def _would_lose_by_rebuilding(kind: Kind, value: Any) -> bool:
    """A generator would repeat its noise, and a file its lines."""
    is_stored_stream = kind is files.STREAM and files.path_of(value) is not None
    return kind.is_always_saved or kind.is_generator or is_stored_stream


def _tuple(value: tuple[Any, ...]) -> Kind:
    return containers.FLAT_TUPLE if ATOMS.issuperset(map(type, value)) else containers.TUPLE
