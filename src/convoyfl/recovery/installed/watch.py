"""Finds the edits that steps have made in libraries, and makes them again after a restart."""

import sys
from collections.abc import Iterable
from itertools import chain
from operator import getitem, is_
from typing import Any

from convoyfl.recovery.first_build import FirstBuild
from convoyfl.recovery.installed import loggers, places
from convoyfl.recovery.installed.places import ATTRIBUTE, Edit, Items, Place
from convoyfl.recovery.installed.search import Search
from convoyfl.recovery.kinds.base import ATOMS, Absent


class LibraryWatch:
    """Call `extend` when the first build is done, and whenever a step has imported a module."""

    def __init__(self, build: FirstBuild) -> None:
        self.edits: list[Edit] = []  # as of the last `update`
        self._build = build
        self._search = Search(build)
        self._loggers: loggers.Loggers | None = None
        self._module_count = 0
        self._glance = _Glance(self._search)
        self._has_edits = False
        self._read_only: list[tuple[Edit, Any]] = []  # each with its holder
        self.is_spelt = self._search.is_spelt

    def extend(self) -> None:
        """Take what has come within reach, as it is now, for how the library was."""
        self._search.run()
        self._module_count = len(sys.modules)
        self._glance = _Glance(self._search)
        if self._loggers is None and loggers.may_be_set_up_by(self._build.spelling.names):
            self._loggers = loggers.Loggers(self._build.kinds.is_own)

    def take_lodgers(self) -> dict[str, Any]:
        """What the build has put in libraries, by name. It is state like any other of the build."""
        lodgers = self._search.lodgers
        found = {f"{place.path}{key}": value for (place, key), value in lodgers.items()}
        lodgers.clear()
        return found

    def update(self) -> None:
        search = self._search
        self.edits = []
        if self._has_edits or self._module_count != len(sys.modules) or self._glance.differs():
            self._look_closely()
        for each in search.properties.values():
            self.edits += each.edits()
        if self._loggers:
            self.edits += self._loggers.edits()

    def restore(self, edits: list[Edit]) -> None:
        """Every holder is found before any is edited, as a path may lead through an edit."""
        others = [edit for edit in edits if edit.how != loggers.LOGGER]
        holders = [places.find(edit.path) for edit in others]
        if edits:
            self.extend()
        for edit, holder in zip(others, holders, strict=True):
            if places.is_read_only(edit, holder):
                self._read_only.append((edit, holder))
            else:
                places.apply(edit, holder)
        for edit in edits:
            if edit.how == loggers.LOGGER:
                self._loggers = self._loggers or loggers.Loggers(self._build.kinds.is_own)
                self._loggers.apply(edit)
        self.edits = edits

    def not_restored(self) -> list[str]:
        """The read-only settings that differ from what steps left. Ask once all else is back.

        Each only shows some other state of its library, which a switch may have brought back.
        """
        return [
            edit.root for edit, holder in self._read_only if getattr(holder, edit.key) != edit.value
        ]

    def _look_closely(self) -> None:
        search = self._search
        found = self._edits_of(search.places.values())
        if not (self._has_edits and found) or self._module_count != len(sys.modules):
            found += self._edits_in_new_places()
        self.edits = found + [edit for each in search.contents.values() for edit in each.edits()]
        self._has_edits = bool(self.edits)
        self._glance = _Glance(search)

    def _edits_in_new_places(self) -> list[Edit]:
        """A lazy module shows a class only once it is asked for, and a step may patch it at once.

        How that was cannot be known, but the user's own functions were no part of it.
        """
        search = self._search
        known = set(search.places.values())
        search.lodgers.clear()
        self.extend()
        for place, key in search.lodgers:
            if isinstance(place, Place) and place not in known:
                value = place.first[key]
                if search.is_users(value):
                    del place.first[key]
        return self._edits_of(set(search.places.values()) - known)

    def _edits_of(self, watched: Iterable[Place]) -> list[Edit]:
        found = []
        for place in watched:
            for edit in place.edits():
                found.append(edit)
                if edit.how == ATTRIBUTE:
                    self._tell_apart(edit, place.first.get(edit.key, Absent))
        return found

    def _tell_apart(self, edit: Edit, original: Any) -> None:
        """A patch often calls what it replaced, and has taken its name with `functools.wraps`.

        After a restart that name leads to the original, since edits are made last.
        """
        if original is Absent or type(original) in ATOMS:
            return
        kinds = self._build.kinds
        name = getattr(original, "__qualname__", None)
        if name and getattr(edit.value, "__qualname__", None) == name:
            kinds.unname(edit.value)
        is_found_as_it_is = len(edit.path) == 1 or not isinstance(
            original, staticmethod | classmethod
        )
        is_named = all(type(step) is str for step in edit.path) and callable(original)
        if is_named and is_found_as_it_is and id(original) not in self._build.nodes:
            kinds.name(original, edit.path[0], ".".join((*edit.path[1:], edit.key)))


class _Glance:
    """Tells that nothing has changed in a few microseconds, as it runs no Python code per entry."""

    def __init__(self, search: Search) -> None:
        namespaces = [each for each in search.places.values() if not isinstance(each, Items)]
        dicts = [each for each in search.places.values() if isinstance(each, Items)]
        contents = search.contents.values()
        watched = [
            (place, name) for place in namespaces for name in place.watched & place.first.keys()
        ]
        self._holders = [place.entries for place, _ in watched]
        self._names = [name for _, name in watched]
        self._whole: list[Any] = [dict.values(each.entries) for each in dicts]  # type: ignore[arg-type]
        self._whole += (each.container for each in contents)
        self._sized = [each.entries for each in namespaces] + self._whole
        self._sizes = [len(each.first) for each in (*namespaces, *dicts)]
        self._sizes += (len(each.first) for each in contents)
        self._values = [place.first[name] for place, name in watched]
        self._values += (value for each in dicts for value in each.first.values())
        self._values += (value for each in contents for value in each.first)

    def differs(self) -> bool:
        if list(map(len, self._sized)) != self._sizes:
            return True
        now = chain(map(getitem, self._holders, self._names), *self._whole)
        try:
            return not all(map(is_, now, self._values))
        except (KeyError, RuntimeError):  # an entry is gone, or a thread is changing a dict
            return True
