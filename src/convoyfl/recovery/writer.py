"""Writes the `Script` that turns a fresh first build into this process's present state."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from convoyfl.codec.buffers import Packer
from convoyfl.codec.walk import is_data_set
from convoyfl.recovery import paths
from convoyfl.recovery.fingerprints import is_address, is_process_id
from convoyfl.recovery.first_build import PRIVATE, FirstBuild, Node
from convoyfl.recovery.installed.places import Edit
from convoyfl.recovery.kinds import arrays, code
from convoyfl.recovery.kinds.base import (
    ATOMS,
    Kind,
    Namespace,
    Unsavable,
    cannot_be_saved,
    pairs,
    shared_with_an_array,
)
from convoyfl.recovery.memory import Buffer, Span
from convoyfl.recovery.regions import Piece, Regions
from convoyfl.recovery.script import ADDRESS, FILL, MAKE, MEMORY, PROCESS, Script

FLOW = "<flow>"  # the start of the roots that are attributes of the node's copy of the flow

_INLINE = ATOMS | {Span, Buffer}


class Problem(NamedTuple):
    """Something that a restart could not bring back."""

    path: str
    unsavable: Unsavable


class _Fill(NamedTuple):
    kind: Kind
    value: Any
    filling: Sequence[Any]
    node: Node | None


class Writer:
    """Call `private`, `attributes`, `edits`, `patches` and `finish`, in that order.

    `anchors` are objects that every worker has of its own, such as the flow, by their keys.
    `spell` gives the name under which a module is stored.
    """

    def __init__(
        self, build: FirstBuild, anchors: Mapping[int, Any], spell: Callable[[str], str]
    ) -> None:
        self.problems: dict[str, Problem] = {}  # by root
        self.outputs: list[tuple[Kind, Any]] = []
        self.modules: set[str] = set()  # the user's, that the private attributes need
        self._build = build
        self._spell = spell
        self._pid = os.getpid()
        self._instructions: list[tuple[Any, ...]] = []
        self._objects: list[Any] = []  # by number; also keeps their ids from being reused
        self._numbers: dict[int, int] = {}
        self._filled: dict[int, None] = {}
        self._memory: list[Piece] = []
        self._with_addresses: list[_Fill] = []
        self._under_way: dict[int, tuple[Sequence[Any], int]] = {}
        self._path: list[Any] = []  # the objects whose visits are under way
        self._above = 0  # how many of those lie above the walk's start
        self._start: str | Node = ""
        self._copies: list[tuple[Sequence[Any], list[Any], str | Node]] = []  # see `Kind.copied`
        self._is_whole = False
        for key, value in anchors.items():
            self._make(value, "", key, None)

    def private(self, values: dict[str, Any]) -> None:
        """Save these whole, unchanged parts too, so that an export needs no first build."""
        self._is_whole = True
        self._private = {
            name: self._write(value, f"{PRIVATE}.{name}") for name, value in values.items()
        }
        self._translate_addresses()
        self._is_whole = False
        self._private_end = len(self._instructions)
        self._private_memory = len(self._memory)

    def attributes(self, values: dict[str, Any]) -> None:
        """One that cannot be saved is left out whole: the next task may well replace it."""
        self._attributes = {}
        lists: list[list[Any]] = [self._instructions, self._objects, self._memory]
        lists.append(self._with_addresses)
        for name, value in values.items():
            if type(value) in ATOMS:
                self._attributes[name] = value
                continue
            root = f"{FLOW}.{name}"
            sizes = list(map(len, lists))
            filled = len(self._filled)
            part = self._write(value, root)
            if root not in self.problems:
                self._attributes[name] = part
                continue
            for each in self._objects[sizes[1] :]:
                del self._numbers[id(each)]
            while len(self._filled) > filled:
                self._filled.popitem()
            for each, size in zip(lists, sizes, strict=True):
                del each[size:]

    def edits(self, edits: list[Edit]) -> None:
        self._edits = [
            (edit.how, edit.path, *(self._write(each, edit.root) for each in edit[2:]))
            for edit in edits
        ]

    def patches(self, changed: list[Node]) -> None:
        for node in changed:
            if id(node.value) not in self._filled:
                self._run(self._visit(node.value, is_due=True), node.value, node)
        self._translate_addresses()
        if self._copies:
            self._refuse_shared_copies()

    def finish(self, packer: Packer) -> tuple[Script, int]:
        """Also says how many of the packer's blobs hold the private attributes."""
        regions = Regions(self._build.areas, self._memory, packer)
        places = regions.place(self._memory[: self._private_memory], is_whole=True)
        packer.flush()  # so that the rest can share its files with what was just handed on
        private_blobs = len(packer.blobs)
        places += regions.place(self._memory[self._private_memory :], is_whole=False)
        packer.flush()
        regions.add_changed()
        parts = self._private, self._attributes, places, regions.table, self._edits
        return Script(self._instructions, self._private_end, *parts), private_blobs

    # Walking. Each visit is a generator that yields the objects to be written before it goes on.

    def _write(self, value: Any, root: str) -> Any:
        if type(value) not in ATOMS and id(value) not in self._numbers:
            self._run(self._visit(value), value, root)
        return self._parts([value])[0]

    def _run(self, visit: Iterator[Any], value: Any, start: str | Node) -> None:
        visits = [visit]
        above = [start.parent.value] if isinstance(start, Node) and start.parent else []
        values = self._path = [*above, value]
        self._above = len(above)
        self._start = start
        while visits:
            try:
                child = next(visits[-1], None)
            except Exception as error:
                why = error if isinstance(error, Unsavable) else cannot_be_saved(values[-1])
                self._refuse(values[len(above) :], start, why)
                child = None
            if child is None:
                visits.pop()
                values.pop()
            else:
                visits.append(self._visit(child))
                values.append(child)

    def _visit(self, value: Any, is_due: bool = False) -> Iterator[Any]:
        node = self._build.nodes.get(id(value))
        kind = node.kind if node else self._build.kinds.of_new(value, self._path)
        if kind.is_output:
            self.outputs.append((kind, value))
        is_whole = node is None or self._is_whole
        if id(value) not in self._numbers:
            if node and (place := code.own_name(value, kind)):
                self._make(value, code.NAMED.name, node.key, [self._spell(place[0]), place[1]])
                self.modules.update(place[:1] if self._is_whole else ())
                is_whole = False
            elif node and (not is_whole or kind.is_handle or is_data_set(value)):
                self._make(value, kind.name, node.key, None)
                is_whole = False
            else:
                arguments = self._arguments(value, kind, node)
                yield from self._unwritten(arguments or ())
                self._under_way.pop(id(value), None)
                if id(value) in self._numbers:
                    return  # its arguments led back to it, and it was written there
                self._make(value, kind.name, node.key if node else None, arguments)
                if node is None and (copied := kind.copied(value)):
                    self._copies.append((copied, self._path[self._above :], self._start))
        # An export has no use for the changes in what it does not hold, so they come later.
        is_patched = node is not None and node.is_changed and (is_due or not self._is_whole)
        if (is_whole or is_patched) and (filling := self._filling(value, kind, node)) is not None:
            self._filled[id(value)] = None
            if node is None or node.is_changed:
                kind.after_saving(value, filling)
            yield from self._unwritten(filling)
            if node and node.is_changed:
                yield from self._unwritten(_removed(node))
            self._fill(_Fill(kind, value, filling, node))

    def _unwritten(self, parts: Sequence[Any]) -> Iterator[Any]:
        if not ATOMS.issuperset(map(type, parts)):
            for part in parts:
                if type(part) not in _INLINE and id(part) not in self._numbers:
                    if arrays.is_plain(part) and id(part) not in self._build.nodes:
                        self._plain_array(part)
                    else:
                        yield part

    def _plain_array(self, array: Any) -> None:
        """Most of most states are these, so they are spared a visit."""
        self._numbers[id(array)] = len(self._objects)
        self._objects.append(array)
        parts = [(MEMORY, len(self._memory)), _spelt(array.dtype), *array.shape]
        self._instructions.append((MAKE, arrays.PLAIN_ARRAY.name, None, parts))
        self._memory.append(array)

    def _arguments(self, value: Any, kind: Kind, node: Node | None) -> Sequence[Any] | None:
        """A tuple in a list in the tuple is met again before it is made, which must lead on."""
        if id(value) in self._under_way:
            arguments, written = self._under_way[id(value)]
            if written == len(self._objects):
                raise Unsavable("is needed to make itself.", "Use it within one step only.")
        else:
            try:
                arguments = kind.arguments(value)
            except Unsavable:
                if node is None:
                    raise
                return None  # the callable makes it again
        self._under_way[id(value)] = arguments, len(self._objects)
        return arguments

    def _filling(self, value: Any, kind: Kind, node: Node | None) -> Sequence[Any] | None:
        if node is None or not node.is_changed or not isinstance(kind, Namespace):
            return kind.filling(value)
        entries = kind.entries(value)
        if self._is_whole:
            return [*entries, *entries.values()]
        return [*entries, *(None if key in node.untouched else entries[key] for key in entries)]

    def _refuse(self, values: list[Any], start: str | Node, unsavable: Unsavable) -> None:
        root = start if isinstance(start, str) else start.root
        steps = []
        for holder, child in pairwise(values):
            node = self._build.nodes.get(id(holder))
            kind = node.kind if node else self._build.kinds.of(holder)
            held = kind.held(holder)
            labelled = zip(kind.labels(holder, held), held, strict=True)
            steps += [(kind, label) for label, item in labelled if item is child][:1]
        if isinstance(start, Node) and start.parent is None and steps:
            root = path = f"{start.root}.{steps.pop(0)[1]}"
            path += paths.spell(steps)
        else:
            path = root + paths.spell(steps) if isinstance(start, str) else start.path(steps)
        self.problems.setdefault(root, Problem(path, unsavable))
        if id(values[-1]) not in self._numbers:
            self._make(values[-1], "", None, None)

    def _refuse_shared_copies(self) -> None:
        built = (node.value for node in self._build.nodes.values())
        writable = [
            Span.of(each)
            for each in (*self._objects, *built)
            if type(each) is np.ndarray and each.flags.writeable
        ]
        for copied, path, start in self._copies:
            spans = map(Span.of, copied)
            if any(a.start < b.end and b.start < a.end for a in spans for b in writable):
                self._refuse(path, start, shared_with_an_array())

    # Instructions

    def _make(
        self, value: Any, kind: str, key: int | None, arguments: Sequence[Any] | None
    ) -> None:
        parts = None if arguments is None else self._parts(arguments)
        self._numbers[id(value)] = len(self._objects)
        self._objects.append(value)
        self._instructions.append((MAKE, kind, key, parts))

    def _fill(self, fill: _Fill) -> None:
        if int in map(type, fill.filling) and any(map(is_address, fill.filling)):
            self._with_addresses.append(fill)
            if fill.node:
                return
        self._add_fill(fill, self._parts(fill.filling))

    def _add_fill(self, fill: _Fill, parts: list[Any]) -> None:
        node = fill.node
        how = None
        if isinstance(fill.kind, Namespace) and self._pid in parts:
            for at, (key, item) in enumerate(pairs(fill.filling), len(parts) // 2):
                if is_process_id(key, item):
                    parts[at] = PROCESS, None
        if node and node.is_changed:
            is_namespace = isinstance(fill.kind, Namespace)
            keys = [key for key, _ in pairs(fill.filling)] if is_namespace else []
            touched = [key not in node.untouched for key in keys]
            how = node.root, touched, self._parts(_removed(node))
        number = self._numbers[id(fill.value)]
        self._instructions.append((FILL, fill.kind.name, number, parts, how))

    def _parts(self, values: Sequence[Any]) -> list[Any]:
        parts = list(values)
        if not ATOMS.issuperset(map(type, parts)):
            for at, value in enumerate(parts):
                if type(value) not in _INLINE:
                    parts[at] = (self._numbers[id(value)],)
                elif type(value) not in ATOMS:
                    parts[at] = MEMORY, len(self._memory)
                    self._memory.append(value)
        return parts

    def _translate_addresses(self) -> None:
        """Code that looks things up by `id`, as Keras does, must find them at their new ones.

        This comes last, since an object may be met after its address.
        """
        nodes = self._build.nodes
        for fill in self._with_addresses:
            parts = self._parts(fill.filling)
            for at, address in enumerate(fill.filling):
                if is_address(address):
                    if address in nodes and address not in self._numbers:
                        self._make(nodes[address].value, "", nodes[address].key, None)
                    if address in self._numbers:
                        parts[at] = ADDRESS, self._numbers[address]
            self._add_fill(fill, parts)
        self._with_addresses.clear()


@functools.cache
def _spelt(dtype: Any) -> str:
    """NumPy formats it anew each time, and a pickle holds one text only once."""
    return str(dtype.str)


def _removed(node: Node) -> list[Any]:
    if not isinstance(node.kind, Namespace):
        return []
    entries = node.kind.entries(node.value)
    return [key for key in node.first_keys if key not in entries]
