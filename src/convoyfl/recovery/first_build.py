"""Numbers every object that the imports and the callable have made.

The walk starts at the **roots**: the private attributes, and the globals of the user's modules.
Each object becomes a `Node`, whose `key` is a hash of the shortest path to it. Another build, even
from edited code or other data, thus gives the same key to the object in the same place.
"""

import marshal
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xxhash

from convoyfl.protocol.messages import new_hash
from convoyfl.recovery import memory, paths
from convoyfl.recovery.clock import Clock, names_a_duration
from convoyfl.recovery.fingerprints import (
    Fingerprints,
    is_address,
    is_process_id,
    of_area,
    steady,
)
from convoyfl.recovery.kinds import Kinds, code, containers, files, handles, objects
from convoyfl.recovery.kinds.arrays import OverMemory
from convoyfl.recovery.kinds.base import ATOMS, Kind, Label, Namespace, Unsavable, pairs
from convoyfl.recovery.spelling import Spelling

_FEW = 16  # a list of more is data, not a stopwatch; more arrays are not hashed one by one

PRIVATE = "self"  # the start of the private attributes' roots, as in "self.rows"
LODGERS = "<libraries>"


class Node:
    """An object of the first build, as it was then."""

    __slots__ = (
        *("first_keys", "held", "holders", "in_library", "is_changed", "is_gone", "key", "kind"),
        *("label", "leads_to_change", "parent", "root", "signature", "untouched", "value"),
    )

    def __init__(
        self, value: Any, kind: Kind, root: str, parent: "Node | None", label: Label
    ) -> None:
        self.value = value
        self.kind = kind
        self.root = root
        self.parent = parent
        self.label = label
        self.key: int = _hash(label, parent.key if parent else 0)
        self.holders: list[Node] | None = None  # beside the parent
        self.held: Sequence[Any] = ()
        self.signature: object = None
        self.in_library: bool = parent.in_library if parent else False
        self.is_changed = False  # and so saved after every task from then on
        self.is_gone = False
        self.leads_to_change = False
        # Once a namespace has changed: the keys that it began with, and the entries still as then.
        self.first_keys: Sequence[Any] = ()
        self.untouched: dict[Any, Any] = {}

    def let_go(self) -> None:
        """Others may still name it as their parent, but must not keep its objects alive."""
        self.is_gone = True
        self.value = None
        self.held = self.first_keys = ()
        self.untouched = {}

    def all_holders(self) -> list["Node"]:
        return [*filter(None, [self.parent]), *(self.holders or ())]

    def path(self, further: Sequence[tuple[Kind, Label]] = ()) -> str:
        steps = []
        node = self
        while node.parent and node.parent.parent:
            steps.append((node.parent.kind, node.label))
            node = node.parent
        return self.root + paths.spell([*reversed(steps), *further])


class Area:
    """A region of the first build's memory, with the arrays and tensors over it."""

    def __init__(self, region: memory.Region, members: list[Node], digest: object) -> None:
        self.region = region
        self.members = members
        self.digest = digest  # of its bytes, to notice a change
        self.content: object = [digest]  # of its values, to tell it from another build's
        self.has_storage = any(span.is_storage for span in region.spans)
        self.key = _hash("memory", members[0].key)
        self.root = members[0].root
        self.is_changed = False
        self.is_gone = False

    @property
    def is_saved(self) -> bool:
        return self.is_changed and not self.is_gone

    def is_read_by(self, member: Node) -> bool:
        """Whether one of its members is still in use, and still lies here."""
        if member.is_gone or not isinstance(member.kind, OverMemory):
            return False
        return self.region.start <= member.kind.span(member.value).start <= self.region.end

    @property
    def is_frozen(self) -> bool:
        """Read-only arrays are not hashed again, nor is a huge mapped file, which keeps itself."""
        owners = [span.owner for span in self.region.spans]
        return _huge_file(self.region) is not None or all(
            isinstance(owner, np.ndarray) and not owner.flags.writeable for owner in owners
        )


class FirstBuild:
    def __init__(self, kinds: Kinds, digest: Callable[[memory.Bytes], str], clock: Clock) -> None:
        self._clock = clock
        self.kinds = kinds
        self.digest = digest
        self.nodes: dict[int, Node] = {}  # by the id of their objects
        self.areas: list[Area] = []
        self.outputs: list[Node] = []
        self.roots: set[str] = set()
        self.doubts: list[tuple[Node, Unsavable]] = []
        self.fingerprints = Fingerprints()
        # What the build could not make alike again, and so is saved as if a step had changed it.
        self.unsteady: list[tuple[Node, Sequence[Any]]] = []
        self._globals: dict[str, str] = {}  # the roots that are data in a module, with their names
        self._unchecked: set[str] = set()
        self.spelling = Spelling()

    def add_private(self, private: dict[str, Any]) -> list[Node]:
        """Returns the new nodes, the first of which is that of the dict itself."""
        return self._walk([self._top(private, containers.DICT, PRIVATE)], enters_code=False)

    def add_modules(self, modules: dict[str, types.ModuleType]) -> list[Node]:
        """`modules` has each under the name with which its roots are to start."""
        tops = [self._top(modules[name], code.MODULE, name) for name in sorted(modules)]
        for top in tops:
            self.spelling.add(top.value)
            self._globals |= {
                f"{top.root}.{name}": name
                for name, value in code.MODULE.entries(top.value).items()
                if not issubclass(type(value), type | types.FunctionType)
            }
        return self._walk(tops, enters_code=True)

    def add_lodgers(self, lodgers: dict[str, Any]) -> list[Node]:
        """Objects that only a library holds. Their changes are saved, but they are not checked."""
        self._unchecked.update(f"{LODGERS}.{name}" for name in lodgers)
        return self._walk([self._top(lodgers, containers.DICT, LODGERS)], enters_code=True)

    def is_checked(self, root: str) -> bool:
        """A global that no function names only served the top level, so it need not be alike."""
        if root in self._unchecked:
            return False
        return root not in self._globals or self._globals[root] in self.spelling.names

    def sums(self, is_saved: Callable[[Area], bool] = lambda area: False) -> dict[str, int]:
        """Each root's fingerprint. Memory that a restart overwrites need not be built alike."""
        sums = dict(self.fingerprints.by_root)
        for area in self.areas:
            if not is_saved(area):
                sums[area.root] = (sums[area.root] + of_area(area.key, area.content)) % 2**64
        return {root: each for root, each in sums.items() if self.is_checked(root)}

    def _top(self, value: Any, kind: Kind, name: str) -> Node:
        node = self.nodes[id(value)] = Node(value, kind, name, None, name)
        return node

    def _walk(self, queue: list[Node], enters_code: bool) -> list[Node]:
        """Breadth first, so that paths are short. What unused globals alone hold comes last."""
        self._clock.wind()
        found: list[Node] = []
        postponed: list[Node] = []
        for batch in (queue, postponed):
            for node in batch:
                if batch is queue and not self.is_checked(node.root):
                    postponed.append(node)
                else:
                    self._look_into(node, batch, enters_code)
                    found.append(node)
        self.fingerprints.finish(self.nodes)
        self._add_areas([node for node in found if isinstance(node.kind, OverMemory)])
        return found

    def _look_into(self, node: Node, queue: list[Node], enters_code: bool) -> None:
        kind = node.kind
        value = node.value
        try:
            held = node.held = kind.held(value)
            node.signature = kind.signature(value)
            own = kind.fingerprint(value)
            doubt = kind.doubt(value)
            labels = kind.labels(value, held) if not ATOMS.issuperset(map(type, held)) else None
        except Exception:
            kind = node.kind = handles.OPAQUE
            held = node.held = ()
            own = labels = None
            doubt = kind.doubt(value)
        if doubt:
            self.doubts.append((node, doubt))
        if kind.is_output:
            self.outputs.append(node)
        if isinstance(kind, objects.Instance):
            node.in_library = not self.kinds.is_own(type(value).__module__)
        if isinstance(kind, Namespace):
            held = self._without_unsteady_entries(node)
        elif (
            type(value) is list
            and len(held) <= _FEW
            and any(self._clock.is_reading("", x) for x in held)
        ):
            self.unsteady.append((node, ()))
            held = ()
        if issubclass(type(value), set | frozenset):
            tokens = self._tokens_of_set(node)
        elif labels is None or not held:
            tokens = list(held)
        else:
            tokens = [
                item if type(item) in ATOMS else self._token(node, label, item, queue, enters_code)
                for label, item in zip(labels, held, strict=True)
            ]
        self._add_fingerprint(node, own, tokens)

    def _token(
        self, parent: Node, label: Label, item: Any, queue: list[Node], enters_code: bool
    ) -> object:
        """What stands for a held object in its holder's fingerprint."""
        node = self.nodes.get(id(item))
        if node is None:
            kind = self.kinds.of(item)
            if kind.is_constant:
                return (kind.fingerprint(item),)
            if not enters_code and (place := code.own_name(item, kind)):
                return (place[1],)  # it belongs to its module, whatever else refers to it
            if is_address(label):
                label = (len(queue),)
            root = parent.root if parent.parent else f"{parent.root}.{label}"
            node = self.nodes[id(item)] = Node(item, kind, root, parent, label)
            queue.append(node)
        elif node.holders is None:
            node.holders = [parent]
        else:
            node.holders.append(parent)
        return [node.key]

    def _tokens_of_set(self, node: Node) -> list[object]:
        """Objects lie in a set by their addresses, so no path leads to them again."""
        tokens = []
        for item in node.held:
            kind = None if type(item) in ATOMS else self.kinds.of(item)
            if is_address(item) or (kind and not kind.is_constant):
                self.unsteady.append((node, ()))
                return [len(node.held)]
            tokens.append(kind.fingerprint(item) if kind else item)
        return sorted(steady(node, tokens), key=repr)

    def _without_unsteady_entries(self, node: Node) -> Sequence[Any]:
        """What it holds, with None for each value that differs between any two processes."""
        held = node.held
        keys = []
        is_row = node.parent is not None and type(node.parent.value) is list
        for at, (key, item) in enumerate(pairs(node.held), len(held) // 2):
            is_duration = not is_row and type(key) is str and names_a_duration(key)
            is_time = is_duration or self._clock.is_reading(key, item)
            if is_time or is_process_id(key, item):
                held = [*held[:at], None, *held[at + 1 :]]
                keys += [key] if is_time else []
        if keys:
            self.unsteady.append((node, keys))
        return held

    def _add_fingerprint(self, node: Node, own: object, tokens: list[Any]) -> None:
        if node.parent is None:  # each of its entries is a root
            for name, token in pairs(tokens):
                root = f"{node.root}.{name}"
                self.roots.add(root)
                if node.root == PRIVATE or type(token) is not list:
                    self.fingerprints.add(root, node, [token])
        elif not _says_nothing(node, tokens):
            self.fingerprints.add(node.root, node, [node.kind.name, own, *tokens])

    def _add_areas(self, nodes: list[Node]) -> None:
        spans = []
        order = {}
        for position, node in enumerate(nodes):
            assert isinstance(node.kind, OverMemory)
            spans.append(node.kind.span(node.value))
            order[id(spans[-1])] = position
        for region in memory.merge(spans):
            members = [nodes[at] for at in sorted(order[id(span)] for span in region.spans)]
            if path := _huge_file(region):
                is_written = any(span.owner.flags.writeable for span in region.spans)
                digest = region.size if is_written else files.fingerprint_of_file(path)
            else:
                digest = self.digest(region.read())
            area = Area(region, members, digest)
            if not path and all(isinstance(each.value, np.ndarray) for each in members):
                area.content = [_content(each.value, area) for each in members]
            self.areas.append(area)


def _says_nothing(node: Node, tokens: list[Any]) -> bool:
    """Most of a module's globals are plain functions, which then need no stored fingerprint."""
    if isinstance(node.kind, code.Function):
        return tokens[1:] == [None]
    return node.kind is containers.DICT and not tokens


def _hash(label: Label, seed: int) -> int:
    return xxhash.xxh3_64_intdigest(marshal.dumps(label, 2), seed)


def _content(array: Any, area: Area) -> object:
    """Equal for equal values: an array read back from a cache need not lie as it first did."""
    is_all = array.flags.c_contiguous and array.nbytes == area.region.size
    if is_all or array.nbytes > area.region.size or len(area.members) > _FEW:
        return area.digest
    return new_hash(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()


def _huge_file(region: memory.Region) -> str | None:
    """The file that a region maps, if hashing it after every task would cost too much."""
    owner = region.spans[0].owner if region.size > files.HASHED_UP_TO else None
    while isinstance(owner, np.ndarray):
        if isinstance(owner, np.memmap) and owner.mode != "c":
            return owner.filename
        owner = owner.base
    return None
