"""Follows the names that the user's functions spell into libraries, and decides what counts there.

A library changes its own globals too, so a change counts only if a step can have made it:

    the place                                       a new value counts if it is
    an attribute that the user's code assigns to    anything
    a container that the user's code names          anything
    an attribute that it only reads, or any public  plain data, or the user's own
        one if it uses `setattr`
    what a setter that it calls names, such as      plain data, or the user's own
        `set_level` or `register_hook`
    anything else on the way                        the user's own

A random generator counts wherever it turns up.
"""

import functools
import logging
import random
import re
import sys
import types
import warnings
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from convoyfl.recovery import spelling
from convoyfl.recovery.first_build import FirstBuild
from convoyfl.recovery.installed.places import (
    SEQUENCES,
    Content,
    Counts,
    Items,
    Path,
    Place,
    Properties,
    is_plain,
)
from convoyfl.recovery.kinds import code
from convoyfl.recovery.kinds.base import ATOMS, Absent

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)

_IS_IMMUTABLE_TYPE = 1 << 8
_LARGEST = 5000  # a container of more is a table of data, and too slow to compare
_SETTERS = ("set", "register", "add", "enable", "disable", "use", "configure", "update")
_FILTERING = frozenset({"filterwarnings", "simplefilter", "resetwarnings"})
_NAMES_A_FLAG = re.compile(r"init|loaded|cache|warned")  # true of this process alone

# These belong to the worker, or `process` and `loggers` see to them.
_NOT_WATCHED = {
    "os": {"environ", "environb"},
    "random": {"_inst"},
    "sys": {
        *("argv", "meta_path", "modules", "path", "path_hooks", "path_importer_cache"),
        *("stderr", "stdin", "stdout"),
    },
    "tempfile": {"tempdir"},
}
_NOT_ENTERED = ("convoyfl", "__convoy__", "__main__", "logging", "multiprocessing")


class Search:
    """It can be run again, and then adds only what has come within reach since."""

    def __init__(self, build: FirstBuild) -> None:
        self.places: dict[int, Place] = {}  # these three by the id of what they watch
        self.contents: dict[int, Content] = {}
        self.properties: dict[int, Properties] = {}
        # The user's own objects, and arrays, that it has come across in libraries.
        self.lodgers: dict[tuple[Place | Content, Any], Any] = {}
        self._build = build
        self._spelling = build.spelling
        self._is_own = functools.cache(build.kinds.is_own)
        self._set_by_setters: set[tuple[int, str]] = set()
        self._seen: dict[int, Any] = {}
        self._queue: deque[tuple[Path, Any]] = deque()

    def is_spelt(self, module: str) -> bool:
        """Whether it is a library's module that a function could import by name."""
        return self._spelling.names.issuperset(module.split(".")) and self._is_library(module)

    def run(self) -> None:
        names = self._spelling.names
        self._seen = {}
        for name in list(sys.modules):
            if name.rpartition(".")[2] in names and self.is_spelt(name):
                self._queue.append(((name,), sys.modules[name]))
        if "__builtins__" in names:
            self._queue.append((("builtins",), sys.modules["builtins"]))
        if not _FILTERING.isdisjoint(names):
            self._container(("warnings", "filters"), warnings.filters, _anything)
        for value, (module, name) in self._build.kinds.named():
            if self._is_library(module):
                self._queue.append(((module, *filter(None, name.split("."))), value))
        while self._queue:
            self._visit(*self._queue.popleft())

    def is_users(self, value: Any, depth: int = 2) -> bool:
        """Whether the user's code defined it, its class, or something that it wraps."""
        kind = type(value)
        if kind in ATOMS:
            return False
        if kind is types.FunctionType:
            return self._is_own(value.__globals__.get("__name__", ""))
        inner: Iterable[Any] = ()
        if kind in (staticmethod, classmethod, types.MethodType):
            inner = [value.__func__]
        elif kind is property:
            inner = [value.fget]
        elif kind is functools.partial:
            inner = [value.func]
        elif kind in (tuple, list):
            inner = value[:_LARGEST]
        else:
            return self._is_own(str((value if issubclass(kind, type) else kind).__module__))
        return depth > 0 and any(self.is_users(each, depth - 1) for each in inner)

    def _is_library(self, module: str) -> bool:
        return module.partition(".")[0] not in _NOT_ENTERED and not self._is_own(module)

    def _visit(self, path: Path, value: Any) -> None:
        kind = type(value)
        if id(value) in self._seen or id(value) in self._build.nodes:
            return
        self._seen[id(value)] = value
        if issubclass(kind, (dict, *SEQUENCES)):
            self._container(path, value, _anything)
        elif kind is types.FunctionType:
            self._named_by(value, None)
        elif issubclass(kind, types.ModuleType):
            entries = code.globals_of(value)
            name = str(entries.get("__name__"))
            if self._is_library(name):
                path = (name,) if sys.modules.get(name) is value else path
                self._namespace(path, entries)
                self._settings(path, value)
        elif issubclass(kind, type):
            if not value.__flags__ & _IS_IMMUTABLE_TYPE and self._is_library(str(value.__module__)):
                self._namespace(path, vars(value), id(value))
                for base in value.__bases__:
                    if place := code.name_of(base):
                        self._queue.append(((place[0], *place[1].split(".")), base))
        elif kind.__dictoffset__ and not issubclass(kind, (logging.Logger, *GENERATORS)):
            self._instance(path, value)

    def _instance(self, path: Path, value: Any) -> None:
        try:
            entries = object.__getattribute__(value, "__dict__")
        except AttributeError:  # its class is written in C, and keeps that to itself
            return
        place = self._namespace(path, entries)
        self._settings(path, value)
        for base in type(value).__mro__[:-1]:
            for name in self._spelling.names.intersection(vars(base)):
                self._named_by(vars(base)[name], place)

    def _place(self, path: Path, entries: Any, identity: int) -> Place:
        if identity not in self.places:
            left_out = _NOT_WATCHED.get(path[0], ()) if len(path) == 1 else ()

            def counts(name: Any, value: Any) -> bool:
                is_name = type(name) is str and name not in left_out
                return is_name and self._attribute_counts(identity, name, value)

            self.places[identity] = Place(path, entries, counts)
        return self.places[identity]

    def _namespace(self, path: Path, entries: Any, identity: int | None = None) -> Place:
        place = self._place(path, entries, identity or id(entries))
        names = self._spelling.names.intersection(place.first)
        names -= _NOT_WATCHED.get(path[0], set()) if len(path) == 1 else set()
        place.watched |= names
        if self._spelling.assigns_by_text:
            place.watched.update(name for name in place.first if str(name)[:1] != "_")
        for name in sorted(names):
            value = place.first[name]
            if type(value) in ATOMS or self._lodges(place, name, value) or name[:2] == "__":
                continue
            if type(value) is classmethod:
                self._named_by(value.__func__, place)
            elif type(value) is not types.FunctionType or len(path) == 1:
                self._queue.append(((*path, name), value))
        return place

    def _settings(self, path: Path, holder: Any) -> None:
        kind = type(holder)
        if kind is types.ModuleType:
            return
        assigned = self._spelling.assigned
        if type(kind.__setattr__) is types.FunctionType:
            names = set(assigned)
            self._groups_of_settings(path, holder)
        else:
            members = (each for base in kind.__mro__[:-1] for each in vars(base).items())
            names = {name for name, member in members if hasattr(type(member), "__set__")}
            names &= assigned
        if names:
            self.properties.setdefault(id(holder), Properties(path, holder)).add(names)

    def _groups_of_settings(self, path: Path, holder: Any) -> None:
        """Such as `display` in pandas' `options`, which is made anew each time it is asked for."""
        known = {each.path for each in self.properties.values()}
        try:
            for name in sorted(self._spelling.names.intersection(dir(holder))):
                group = getattr(holder, name)
                if type(group) is type(holder) and (*path, name) not in known and len(path) < 8:
                    self._queue.append(((*path, name), group))
        except Exception:  # a library's `__getattr__` may raise anything
            return

    def _named_by(self, function: Any, owner: Place | None) -> None:
        """Watch what a library's function names among its globals, and on its `self` or `cls`."""
        if type(function) is not types.FunctionType:
            return
        while type(inner := vars(function).get("__wrapped__")) is types.FunctionType:
            function = inner
        home = code.home_of(function)
        if home is None or not self._is_library(home.__name__):
            return
        is_setter = function.__name__.startswith(_SETTERS)
        counts = self._is_plain_or_users if is_setter else self._is_users
        names = spelling.names_in(function.__code__) - _NOT_WATCHED.get(home.__name__, set())
        scope = function.__globals__
        holders = [((home.__name__,), scope), *([(owner.path, owner.entries)] if owner else [])]
        for path, entries in holders:
            for name in sorted(names.intersection(entries)):
                if issubclass(type(entries[name]), (dict, *SEQUENCES)) and name[:2] != "__":
                    is_cache = _NAMES_A_FLAG.search(name.lower())
                    if not is_cache and (is_setter or _is_small(entries[name])):
                        self._container((*path, name), entries[name], counts)
        if is_setter:
            for name in spelling.globals_assigned_in(function.__code__) & names:
                self._set_by_setter(self._place((home.__name__,), scope, id(scope)), name)
            for name in names.intersection(owner.first) if owner else ():
                self._set_by_setter(owner, name)  # type: ignore[arg-type]

    def _set_by_setter(self, place: Place, name: str) -> None:
        if not _NAMES_A_FLAG.search(name.lower()):
            place.watched.add(name)
            identity = next(key for key, each in self.places.items() if each is place)
            self._set_by_setters.add((identity, name))

    def _container(self, path: Path, container: Any, counts: Counts, depth: int = 4) -> None:
        if id(container) in self._build.nodes or not _is_small(container, _LARGEST):
            return
        place: Place | Content
        if isinstance(container, dict):
            place = self.places.setdefault(id(container), Items(path, container, counts))
            inner = list(place.first.items())
        else:
            place = self.contents.setdefault(id(container), Content(path, container, counts))
            inner = [] if isinstance(container, set) else list(enumerate(place.first))
        if counts is _anything and isinstance(place, Items | Content):
            place.counts = counts
            if all(type(step) is str for step in path):
                self._build.kinds.name(container, path[0], ".".join(path[1:]))
        for key, value in inner:
            if type(key) not in (str, int) or self._lodges(place, key, value) or not depth:
                continue
            if issubclass(type(value), (dict, *SEQUENCES)):
                self._container((*path, (key,)), value, counts, depth - 1)

    def _lodges(self, place: Place | Content, key: Any, value: Any) -> bool:
        is_lodger = type(value) is np.ndarray or self.is_users(value)
        if is_lodger:
            self.lodgers[place, key] = value
        return is_lodger

    # What counts

    def _attribute_counts(self, identity: int, name: str, value: Any) -> bool:
        if name[:2] == "__" and name not in self._spelling.assigned:
            return False
        if issubclass(type(value), types.ModuleType) and value.__name__.endswith(f".{name}"):
            return False  # a submodule that has been imported
        if name in self._spelling.assigned:
            return True
        may_be_set = (
            name in self._spelling.names
            or (identity, name) in self._set_by_setters
            or (self._spelling.assigns_by_text and name[:1] != "_")
        )
        if may_be_set and not _NAMES_A_FLAG.search(name.lower()):
            return self._is_plain_or_users(name, value)
        return self._is_users(name, value)

    def _is_users(self, key: Any, value: Any) -> bool:
        return value is not Absent and (type(value) in GENERATORS or self.is_users(value))

    def _is_plain_or_users(self, key: Any, value: Any) -> bool:
        return value is Absent or is_plain(value) or self._is_users(key, value)


def _anything(key: Any, value: Any) -> bool:
    return True


def _is_small(container: Any, most: int = 100) -> bool:
    base = next(each for each in (dict, *SEQUENCES) if isinstance(container, each))
    return bool(base.__len__(container) <= most)
