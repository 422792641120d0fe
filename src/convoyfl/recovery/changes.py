"""Finds, after each task, what the steps have changed in the first build.

A changed object takes one of two paths, and never comes back from it:

    it can be patched      it is saved from then on, and a restart patches the rebuilt one
    it cannot              it is *replaced*: it leaves the first build and counts as new, and
                           whatever holds it has changed in turn

So whether something can be brought back is decided in one place, when `writer` tries to save it.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import is_
from typing import Any

from convoyfl.codec.walk import is_data_set
from convoyfl.recovery.first_build import Area, FirstBuild, Node
from convoyfl.recovery.kinds.base import ATOMS, Absent, Kind, Namespace, pairs

_BATCH = 256
_GLIMPSED = 10_000  # for a batch that holds more, a second list would cost too much memory


class _Batch:
    """Unchanged nodes of one kind. Comparing them all at once spares a Python call for each."""

    _values: list[Any]
    _sizes: list[int]
    _glimpsed: tuple[list[int], list[Any]] | None  # the glimpses' sizes and items, as last seen

    def __init__(self, kind: Kind, nodes: list[Node]) -> None:
        self._kind = kind
        self._set(nodes)

    def take_changed(self) -> list[Node]:
        if self._glimpsed is not None and self._looks_the_same(*self._glimpsed):
            return []
        changed = self._compare()
        glimpses = self._kind.glimpses(self._values) if sum(self._sizes) <= _GLIMPSED else None
        if glimpses is not None:
            self._glimpsed = list(map(len, glimpses)), list(chain.from_iterable(glimpses))
        return changed

    def _looks_the_same(self, sizes: list[int], items: list[Any]) -> bool:
        now = self._kind.glimpses(self._values) or []
        try:
            return list(map(len, now)) == sizes and all(map(is_, chain.from_iterable(now), items))
        except RuntimeError:  # a thread is changing one of them
            return False

    def _compare(self) -> list[Node]:
        try:
            now = list(map(self._kind.held, self._values))
        except Exception:
            now = [_held(self._kind, value) for value in self._values]
        if list(map(len, now)) == self._sizes and all(
            map(is_, chain.from_iterable(now), chain.from_iterable(self._held))
        ):
            return []
        changed: list[Node] = []
        unchanged: list[Node] = []
        for node, held, before in zip(self._nodes, now, self._held, strict=True):
            is_same = len(held) == len(before) and all(map(is_, held, before))
            (unchanged if is_same else changed).append(node)
        self._set(unchanged)
        return changed

    def _set(self, nodes: list[Node]) -> None:
        self._nodes = nodes
        self._glimpsed = None
        self._values = [node.value for node in nodes]
        self._held = [node.held for node in nodes]
        self._sizes = list(map(len, self._held))


def _has_signature(node: Node) -> bool:
    """Whether it still has the one that it was built with."""
    try:
        return node.kind.signature(node.value) == node.signature
    except Exception:
        return False


def _held(kind: Kind, value: Any) -> Sequence[Any]:
    """What can no longer be looked into has changed, and `writer` will say that by name."""
    try:
        return kind.held(value)
    except Exception:
        return [Absent, Absent]


class Changes:
    def __init__(self, build: FirstBuild) -> None:
        self.changed: list[Node] = []
        self._build = build
        self._batches: list[_Batch] = []
        self._signed: list[Node] = []
        self._writable: list[Area] = []
        self._gone: list[Node] = []
        self._may_have_garbage = False

    def watch(self, nodes: list[Node]) -> None:
        """Take on nodes that have just joined the first build."""
        for node in nodes:
            if node.kind.is_always_saved:
                self._patch(node)
        for node, keys in self._build.unsteady:
            if node.kind.is_patchable:
                self._patch(node)
                for key in keys:
                    del node.untouched[key]
            else:
                self._replace(node)
        self._build.unsteady = []
        self._regroup()

    def update(self, roots: Iterable[Any]) -> None:
        """`roots` are all the containers from which steps can reach anything."""
        found = [node for batch in self._batches for node in batch.take_changed()]
        found += (n for n in self._signed if not _has_signature(n))
        for node in found:
            # A tensor may have moved to other memory, and an array may have become writable.
            self._may_have_garbage |= node.kind.has_signature and not _has_signature(node)
            self._note(node)
        if found:
            self._signed = [n for n in self._signed if not (n.is_changed or n.is_gone)]
        for node in self.changed:
            self._look_again(node)
        if self._may_have_garbage:
            self._regroup()
        self._check_memory()
        if self._may_have_garbage:
            self._drop_unreachable(roots)

    def changed_entries(self, top: Node) -> list[Any]:
        """The keys of a namespace under which a step has changed anything, at any depth."""
        assert isinstance(top.kind, Namespace)
        nodes = self._build.nodes
        return [
            key
            for key, item in top.kind.entries(top.value).items()
            if (top.leads_to_change and top.is_changed and key not in top.untouched)
            or (id(item) in nodes and nodes[id(item)].leads_to_change)
        ]

    def reachable(self, roots: Iterable[Any]) -> Iterator[tuple[Any, Kind]]:
        """Every object under the roots, old or new, once each and with its kind."""
        nodes = self._build.nodes
        kinds = self._build.kinds
        queue = list(roots)
        seen = set(map(id, queue))
        for value in queue:
            kind = nodes[id(value)].kind if id(value) in nodes else kinds.of(value)
            yield value, kind
            for item in () if kind.is_constant else _held(kind, value):
                if type(item) not in ATOMS and id(item) not in seen:
                    seen.add(id(item))
                    queue.append(item)

    def _note(self, node: Node) -> None:
        if not node.is_gone:
            self._tell_holders(node)
            if node.kind.is_patchable:
                self._patch(node)
            else:
                self._replace(node)

    def _patch(self, node: Node) -> None:
        if not node.is_changed:
            node.is_changed = True
            self.changed.append(node)
            if isinstance(node.kind, Namespace):
                node.untouched = dict(pairs(node.held))
                node.first_keys = list(node.untouched)
            node.held = self._old_ones(node.held)

    def _replace(self, first: Node) -> None:
        self._may_have_garbage = True
        replaced = [first]
        for node in replaced:
            if node.is_gone:
                continue
            node.is_gone = True
            self._gone.append(self._build.nodes.pop(id(node.value)))
            for holder in node.all_holders():
                if not holder.kind.is_patchable:
                    replaced.append(holder)
                elif not holder.is_gone:
                    self._patch(holder)
                    entries = holder.untouched.items()
                    holder.untouched = {k: item for k, item in entries if item is not node.value}

    def _tell_holders(self, first: Node) -> None:
        """So that a private attribute with any change in it is saved whole, for export.

        Data sets and generators are left out of that: they are not a run's results.
        """
        queue = [first]
        for node in queue:
            if not (node.leads_to_change or node.kind.is_always_saved or is_data_set(node.value)):
                node.leads_to_change = True
                queue += node.all_holders()

    def _look_again(self, node: Node) -> None:
        """A changed node is watched only for further entries, and for what it lets go of."""
        if node.is_gone:
            return
        if node.untouched and isinstance(node.kind, Namespace):
            entries = node.kind.entries(node.value)
            same = {k: v for k, v in node.untouched.items() if entries.get(k, Absent) is v}
            if len(same) < len(node.untouched):
                node.untouched = same
                self._tell_holders(node)
        if node.held:
            now = set(map(id, _held(node.kind, node.value)))
            if not now.issuperset(map(id, node.held)):
                node.held = [each for each in node.held if id(each) in now]
                self._may_have_garbage = True

    def _old_ones(self, held: Sequence[Any]) -> list[Any]:
        return [each for each in held if id(each) in self._build.nodes]

    def _check_memory(self) -> None:
        # An array that has moved has another shape too, which has been noticed by now.
        any_may_have_moved = self._may_have_garbage
        for area in self._writable:
            if (any_may_have_moved or area.has_storage) and not area.region.is_intact():
                area.is_gone = self._may_have_garbage = True
            elif not area.is_changed and self._build.digest(area.region.read()) != area.digest:
                area.is_changed = True
            else:
                continue
            for member in area.members:
                (self._note if area.is_gone else self._tell_holders)(member)

    def _drop_unreachable(self, roots: Iterable[Any]) -> None:
        """What steps have let go of must not stay in memory, or keep a restart from working."""
        build = self._build
        alive = {id(value) for value, _ in self.reachable(roots)}
        self._gone += map(build.nodes.pop, build.nodes.keys() - alive)
        while self._gone:
            self._gone.pop().let_go()
        for area in build.areas:
            if not area.is_gone and not any(map(area.is_read_by, area.members)):
                area.is_gone = True
            if area.is_gone:
                area.region.let_go()
        build.doubts = [each for each in build.doubts if not each[0].is_gone]
        self.changed = [node for node in self.changed if not node.is_gone]
        self._regroup()
        self._may_have_garbage = False

    def _regroup(self) -> None:
        groups: dict[Kind, list[Node]] = {}
        self._signed = []
        for node in self._build.nodes.values():
            if not node.is_changed:
                if node.held or node.kind.is_patchable:
                    groups.setdefault(node.kind, []).append(node)
                if node.kind.has_signature:
                    self._signed.append(node)
        self._batches = [
            _Batch(kind, nodes[start : start + _BATCH])
            for kind, nodes in groups.items()
            for start in range(0, len(nodes), _BATCH)
        ]
        self._writable = [a for a in self._build.areas if not (a.is_gone or a.is_frozen)]
