"""What a node's rules forbid it to hand on: data types, its private objects, and views of them."""

import importlib.util
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

from convoyfl.codec.classes import dotted, has_base
from convoyfl.codec.closures import is_users_closure
from convoyfl.codec.refusal import Refused
from convoyfl.codec.views import (
    Extents,
    PrivateMemory,
    has_memory,
    has_weights,
    how_to_copy,
    weights_of,
)
from convoyfl.codec.vocabulary import loaded
from convoyfl.codec.walk import ATOMS, is_data_set, is_mutable_type, is_optimizer_type, walk
from convoyfl.errors import FlowError
from convoyfl.protocol.messages import TypeRule
from convoyfl.text import nearest

_PLAIN = ATOMS | {bytes, list, tuple, set, frozenset, dict, OrderedDict, defaultdict}


class _DataSet(NamedTuple):
    """One can be huge, so it is walked only once. `members` starts with the data set itself."""

    members: list[Any]
    extents: Extents

    @classmethod
    def of(cls, data_set: Any) -> "_DataSet":
        members = list(walk(data_set))
        return cls(members, Extents(each for each in members if has_memory(type(each))))


def _is_entered(value: Any) -> bool:
    return not (is_data_set(value) or is_optimizer_type(type(value)))


class Guard:
    """Judges each object of an outgoing state. Call `protect` before each hand-over."""

    def __init__(self, rules: Iterable[TypeRule | None], main: str) -> None:
        self._rules = [rule for rule in rules if rule]
        self._main = main
        self._verdicts: dict[tuple[type, bool], str | None] = {}
        self._private: dict[int, tuple[str, Any]] = {}
        self._memory = PrivateMemory()
        self._data_sets: dict[int, _DataSet] = {}
        # The encoder need not ask about these.
        self.atoms = frozenset(kind for kind in ATOMS if not self._verdict(kind, in_object=False))

    def __bool__(self) -> bool:
        """Whether it has anything to refuse."""
        return bool(self._rules or self._private)

    def protect(self, private: Mapping[str, Any]) -> None:
        """From now on, refuse these objects, their mutable parts and views of their memory."""
        known = self._data_sets
        self._data_sets = {}
        self._private = {}
        self._memory = PrivateMemory()
        for name, root in private.items():
            members = list(walk(root, enter=_is_entered))
            if arrays := [each for each in members if has_memory(type(each))]:
                self._memory.add(name, Extents(arrays), is_data_set=False)
            for value in members.copy():
                if has_weights(type(value)):
                    self._memory.models.append(value)
                # Of an optimizer only the running state counts. Its parameters are private only
                # if their model is.
                if is_optimizer_type(type(value)):
                    members += weights_of(value)
                elif is_data_set(value):
                    found = known.get(id(value)) or _DataSet.of(value)
                    self._data_sets[id(value)] = found
                    members += found.members
                    self._memory.add(name, found.extents, is_data_set=True)
            for member in members:
                if is_mutable_type(type(member)) or _captures_values(member):
                    self._private.setdefault(id(member), (name, member))

    def check(self, value: Any, in_object: bool) -> None:
        """Raise `Refused` if this one object may not leave. Its parts are judged in their turn.

        `in_object` says that it is a part of another object's make-up. Allowing that object allows
        the plain containers and numbers that it is made of.
        """
        if id(value) in self._private:
            name = self._private[id(value)][0]
            copy = how_to_copy(value, usual="a copy (copy.deepcopy)")
            raise Refused(
                value,
                f"is the private attribute self.{name}, or part of it, so handing it on would "
                f"send private data. If that is meant, hand on {copy}.",
            )
        if self._memory:
            self._check_memory(value)
        if self._rules and (problem := self._verdict(type(value), in_object)):
            raise Refused(value, problem)

    def _check_memory(self, value: Any) -> None:
        if has_memory(type(value)) and (name := self._memory.owner(value)):
            raise Refused(
                value,
                f"is a slice or view of the private attribute self.{name}, so handing it on would "
                "send private data. To keep it here, give it a name with a leading underscore. If "
                f"it is meant to leave, hand on {how_to_copy(value)}.",
            )

    def _verdict(self, kind: type, in_object: bool) -> str | None:
        """Why the rules forbid a type, or None if they do not."""
        key = kind, in_object
        if key not in self._verdicts:
            problems = (self._objection(rule, kind, in_object) for rule in self._rules)
            self._verdicts[key] = next(filter(None, problems), None)
        return self._verdicts[key]

    def _objection(self, rule: TypeRule, kind: type, in_object: bool) -> str | None:
        cure = "Leave it out with exclude=, or hand on something else."
        for name in rule.prohibited or ():
            if self._matches(kind, name):
                return (
                    f"is a {dotted(kind)}, and {rule.owner} has {name} in its "
                    f"prohibited_data_types. {cure}"
                )
        if rule.allowed is None or kind is type(None) or (in_object and kind in _PLAIN):
            return None
        if any(self._matches(kind, name) for name in rule.allowed):
            return None
        return f"is a {dotted(kind)}, which is not in {rule.owner}'s allowed_data_types. {cure}"

    def _matches(self, kind: type, name: str) -> bool:
        """Whether a rule's dotted name stands for this class or one of its bases."""
        name = name.replace("__main__.", f"{self._main}.", 1)
        named = loaded(name)
        if isinstance(named, type):
            return issubclass(kind, named)
        parent, _, last = name.rpartition(".")
        if module := sys.modules.get(parent or "builtins"):
            # A misspelt rule would silently protect nothing.
            hint = nearest(last, dir(module))
            raise UnknownType(f"A data type rule names {name!r}, which is not a class.{hint}")
        if hint := _misspelt_module(parent):
            raise UnknownType(f"A data type rule names {name!r}, but there is no {parent}.{hint}")
        return has_base(kind, name)

    def check_names(self, names: Iterable[str]) -> None:
        """Raise `UnknownType` now for a name that would fail some later hand-over."""
        for name in names:
            self._matches(object, name)


class UnknownType(FlowError):
    """A rule cannot be enforced, which counts as a breach of it."""


@cache
def _misspelt_module(name: str) -> str:
    """A hint if a module's name looks misspelt, or else "".

    A rule may name a package that is not installed here, but not a near miss of one in use.
    """
    imported_parents = [module for module in sys.modules if name.startswith(f"{module}.")]
    known = max(imported_parents, key=len, default="")
    missing = name.removeprefix(f"{known}.").partition(".")[0]
    if known and (loaded(f"{known}.{missing}") or not hasattr(sys.modules[known], "__path__")):
        return ""
    if importlib.util.find_spec(f"{known}.{missing}".lstrip(".")):
        return ""
    packages = [each for each in sys.modules if each.isidentifier()]
    import difflib  # here, since it would delay every worker's start

    close = difflib.get_close_matches(missing, packages, n=1, cutoff=0.85)
    return " Check its spelling." if known else nearest(missing, close)


def _captures_values(value: Any) -> bool:
    """A closure travels with what it captured, which may be data that nothing else holds."""
    return is_users_closure(value) and bool(value.__closure__ or value.__defaults__)
