"""Carries out a `Script`: on a fresh first build to restart, or on nothing to export."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from convoyfl.codec.grammar import FLOW_MODULE
from convoyfl.recovery import memory
from convoyfl.recovery.first_build import Area, Node
from convoyfl.recovery.installed.places import Edit
from convoyfl.recovery.kinds import code, containers
from convoyfl.recovery.kinds.base import Kind, Namespace, kind_named, pairs
from convoyfl.recovery.script import ADDRESS, MAKE, PROCESS, Script


class Misfit(Exception):
    """The saved state does not go together with this build, or with this code."""

    def __init__(self, problem: str, root: str | None = None) -> None:
        super().__init__(problem)
        self.root = root


class _Missing:
    """Stands for an object that was to be found in the first build, and is not there."""


class Reader:
    """`found` has the first build's nodes and areas, and the anchors' objects, by key.

    `may_lose` says of a root whether changes under it may be dropped if their object is gone.
    `main` is the flow's module.
    """

    def __init__(
        self,
        script: Script,
        buffer: Callable[[int], memory.Bytes],
        found: Mapping[Any, Any],
        may_lose: Callable[[str], bool],
        main: str,
    ) -> None:
        self._script = script
        self._buffer = buffer
        self._found = found
        self._may_lose = may_lose
        self._main = main
        self._objects: list[Any] = []
        self._keys: list[int | None] = []
        self._regions: dict[int, memory.Region | None] = {}

    def restore(self) -> dict[str, Any]:
        """Patch the first build, and return the flow's attributes."""
        for number, (key, root, _, _) in enumerate(self._script.regions):
            if root and self._is_found(key, root):
                self._region(number)
        self._carry_out(self._script.instructions)
        return self._values(self._script.attributes, is_needed=True)

    def edits(self) -> list[Edit]:
        """Those that steps had made in libraries. Call it after `restore`."""
        return [
            Edit(how, path, *self._whole(parts, is_needed=True))
            for how, path, *parts in self._script.edits
        ]

    def export(self) -> dict[str, Any]:
        """The changed private attributes, with None for data sets, handles and read-only arrays."""
        self._carry_out(self._script.instructions[: self._script.private_end], for_export=True)
        return self._values(self._script.private, is_needed=False)

    def _values(self, named: dict[str, Any], is_needed: bool) -> dict[str, Any]:
        return dict(zip(named, self._whole(list(named.values()), is_needed), strict=True))

    def _carry_out(self, instructions: list[tuple[Any, ...]], for_export: bool = False) -> None:
        for instruction, kind, *details in instructions:
            if instruction == MAKE:
                self._objects.append(self._make(kind, *details, for_export=for_export))
                self._keys.append(details[0])
            else:
                self._fill(kind_named(kind), *details, for_export=for_export)

    def _make(self, name: str, key: int | None, parts: Any, *, for_export: bool) -> Any:
        if key in self._found:
            found = self._found[key]
            return found.value if isinstance(found, Node) else found
        if parts is None or (for_export and kind_named(name).is_handle):
            return _Missing
        arguments = self._parts(parts)
        if any(each is _Missing for each in arguments):
            if kind_named(name) is not containers.TUPLE or not for_export:
                return _Missing
            arguments = self._whole(parts, is_needed=False)
        if name == code.NAMED.name and arguments[0] == FLOW_MODULE:
            arguments[0] = self._main
        try:
            return kind_named(name).make(*arguments)
        except (AttributeError, ImportError):
            if key is None or for_export:
                raise
            return _Missing  # edited code has done away with it, and may not need it
        except code.OtherPython:
            if not for_export:
                raise
            return _Missing

    def _fill(self, kind: Kind, number: int, parts: Any, how: Any, *, for_export: bool) -> None:
        value = self._objects[number]
        key = self._keys[number]
        if key is not None and not for_export:
            if how and self._is_found(key, how[0]):
                self._patch(self._found[key], kind, parts, *how)
            if key in self._found or how:
                return
        if value is not _Missing:
            kind.fill(value, self._whole(parts, is_needed=key is None and not for_export))

    def _patch(
        self, node: Node, kind: Kind, parts: Any, root: str, touched: list[bool], removed: Any
    ) -> None:
        if node.kind.name != kind.name:
            raise Misfit("is another kind of object than it was", root)
        if not isinstance(kind, Namespace):
            kind.fill(node.value, self._whole(parts, is_needed=True))
            return
        for key in self._parts(removed):
            if key in kind.entries(node.value):
                kind.drop(node.value, key)
        keys = self._parts(parts[: len(touched)])
        for key, (_, part), is_touched in zip(keys, pairs(parts), touched, strict=True):
            if is_touched:
                kind.put(node.value, key, self._whole([part], is_needed=True)[0])
        if kind is containers.DICT:
            _reorder(node.value, keys)

    def _is_found(self, key: int | None, root: str) -> bool:
        if key not in self._found and not self._may_lose(root):
            raise Misfit("no longer holds an object that steps have changed", root)
        return key in self._found

    def _whole(self, parts: list[Any], is_needed: bool) -> list[Any]:
        values = self._parts(parts)
        if not any(each is _Missing for each in values):
            return values
        if is_needed:
            raise Misfit("refers to an object that the imports and the callable no longer make")
        return [None if each is _Missing else each for each in values]

    def _parts(self, parts: list[Any]) -> list[Any]:
        return [self._part(each) if type(each) is tuple else each for each in parts]

    def _part(self, part: tuple[Any, ...]) -> Any:
        if len(part) == 1:
            return self._objects[part[0]]
        if part[0] == PROCESS:
            return os.getpid()
        if part[0] == ADDRESS:
            return id(self._objects[part[1]])
        number, offset, size = self._script.places[part[1]]
        region = self._region(number)
        is_there = region is not None and offset + size <= region.size
        return memory.Location(region, offset, size) if region and is_there else _Missing

    def _region(self, number: int) -> memory.Region | None:
        if number not in self._regions:
            key, root, stored, storage = self._script.regions[number]
            area: Area | None = None if key is None else self._found.get(key)
            if area is None:
                region = None if stored is None else memory.allocate(self._bytes(stored), storage)
            else:
                region = area.region
                if root and stored is not None:
                    try:
                        region.write(self._bytes(stored))
                    except ValueError:
                        raise Misfit("has an array of another size than it had", root) from None
            self._regions[number] = region
        return self._regions[number]

    def _bytes(self, stored: bytes | int) -> memory.Bytes:
        if isinstance(stored, int):
            return self._buffer(stored)
        return np.frombuffer(stored, np.uint8).copy()


def _reorder(mapping: dict[Any, Any], keys: list[Any]) -> None:
    """Keys that only this build has keep their place at the front."""
    order = [key for key in keys if key in mapping]
    present = list(mapping)[len(mapping) - len(order) :]
    if any(a is not b and (hash(a) != hash(b) or a != b) for a, b in zip(order, present)):  # noqa: B905
        for key in order:
            mapping[key] = mapping.pop(key)
