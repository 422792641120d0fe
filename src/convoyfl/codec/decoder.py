"""Rebuilds a graph from bytes that may come from anyone."""

import types
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from convoyfl.codec import closures, grammar, libraries
from convoyfl.codec.blob_store import BlobStore, Bytes
from convoyfl.codec.buffers import unpack
from convoyfl.codec.refusal import Refused
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.errors import StorageError
from convoyfl.protocol.messages import Packed


@grammar.without_collector()
def load(
    packed: Packed,
    blob_store: BlobStore,
    vocabulary: Vocabulary,
    first: Path | None = None,
    content: Any = None,
) -> dict[str, Any]:
    """Decode what `pack` made, looking for files in `first` and then in the blob store.

    Raises `StorageError` if the bytes are not those that were hashed, and `Refused` if they ask
    for anything outside the vocabulary or make no sense.
    """
    try:
        tree, buffer = unpack(packed, blob_store, first, content)
        return Decoder(buffer, vocabulary).attributes(tree)
    except (Refused, StorageError):
        raise
    except Exception as error:
        raise Refused(None, f"is not a valid state ({type(error).__name__}: {error}).") from error


class Decoder:
    """Builds the objects of one skeleton. `buffer` hands out the raw buffers by number.

    `find`, `may_build`, `may_fill` and `local` are where it distrusts the bytes. `LocalDecoder`
    overrides them for bytes that this machine wrote.
    """

    def __init__(self, buffer: Callable[[int], Bytes], vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._buffer = buffer
        self._objects: list[Any] = []

    def attributes(self, tree: Any) -> dict[str, Any]:
        """The named values. Raises `Refused`, with the name, for one that cannot be built."""
        values = {}
        for name, node in zip(*tree, strict=True):
            if type(name) is not str:
                raise TypeError("an attribute's name is not text")
            try:
                values[name] = self._items([node])[0]
            except (StorageError, MemoryError):
                raise
            except Exception as error:
                problem = f"could not be loaded ({type(error).__name__}: {error})."
                refused = error if isinstance(error, Refused) else Refused(None, problem)
                refused.path = [(".{}", name)]
                raise refused from None
        return values

    def node(self, node: list[Any]) -> Any:
        """The value of one tagged node. Objects are numbered in the encoder's order."""
        tag = node[0]
        if tag == grammar.REF:
            return self._objects[node[1]]
        if tag == grammar.ARRAY:
            value = self._array(*node[1:])
        elif tag in (grammar.DICT, grammar.ORDERED):
            mapping: dict[Any, Any] = {} if tag == grammar.DICT else OrderedDict()
            self._objects.append(mapping)
            _, keys, items = node
            if list in map(type, keys + items):  # else all are atoms, which need no decoding
                keys = self._items(keys)
                items = self._items(items)
            mapping.update(zip(keys, items, strict=True))
            return mapping
        elif tag in (grammar.LIST, grammar.SET):
            container: Any = [] if tag == grammar.LIST else set()
            self._objects.append(container)
            add_all = container.extend if tag == grammar.LIST else container.update
            add_all(self._items(node[1]))
            return container
        elif tag in (grammar.NEW, grammar.CALL):
            return self._object(*node)
        elif tag == grammar.FUNCTION:
            return self._function(*node[1:])
        else:
            value = self._immutable(*node)
        self._objects.append(value)
        return value

    def find(self, module: str, name: str) -> Any:
        try:
            return self.vocabulary.find(module, name)
        except LookupError as error:
            raise Refused(
                None,
                f"needs {error.args[0]}, which is not installed here or not known to be plain "
                "data. Install the version of it that the sender has. If the run was submitted "
                "with trusted_types, give the same here.",
            ) from None

    def may_build(self, make: Any, tag: int) -> bool:
        vocabulary = self.vocabulary
        return vocabulary.may_create(make) if tag == grammar.NEW else vocabulary.may_call(make)

    def local(self, *parts: Any) -> Any:
        raise ValueError("it holds a node that never leaves its site")

    def _items(self, items: list[Any]) -> list[Any]:
        node = self.node
        return [node(item) if type(item) is list else item for item in items]

    def _immutable(self, tag: int, *parts: Any) -> Any:
        match tag:
            case grammar.TUPLE:
                return tuple(self._items(*parts))
            case grammar.NAME:
                return self.find(*parts)
            case grammar.FROZENSET:
                return frozenset(self._items(*parts))
            case grammar.BYTES:
                return parts[0] if type(parts[0]) is bytes else self._buffer(*parts).tobytes()
            case grammar.INT:
                return int.from_bytes(*parts, signed=True)
            case grammar.TEXT:
                return parts[0].decode(errors="surrogatepass")
            case grammar.LOCAL:
                return self.local(*parts)
        raise ValueError("it holds an unknown kind of node")

    def _array(self, dtype: Any, shape: list[int], fortran: bool, data: bytes | int) -> Any:
        dtype = np.dtype(self.node(dtype) if type(dtype) is list else dtype)
        if dtype.hasobject:  # raw bytes would be taken for pointers
            raise TypeError("an array of objects cannot be made from bytes")
        order: Any = "F" if fortran else "C"
        if isinstance(data, bytes):
            array = np.ndarray(shape, dtype, data, order=order)
            return array.copy(order)
        return np.ndarray(shape, dtype, self._buffer(data), order=order)

    def _function(
        self, place: Any, variables: Any, cell_nodes: Any, imported: Any, *filling: Any
    ) -> Any:
        """A new function around code that this process has already. Nothing calls it here."""
        reference = closures.Reference(*place)
        cells = dict(zip(variables, map(self._cell, cell_nodes), strict=True))
        try:
            definition = self.vocabulary.definition(reference)
            function = definition.function(cells)
            imports = {name: definition.imports[name] for name in imported}
        except LookupError:
            self._objects.append(stand_in := self._stand_in(reference))
            self._items([*filling[1], *filling[3]])  # later nodes may refer to these
            return stand_in
        self._objects.append(function)
        for name, statement in imports.items():
            cells[name].cell_contents = statement.run()
        captured, contents, settings, values = filling
        for name, item in zip(captured, self._items(contents), strict=True):
            cells[name].cell_contents = item
        for name, item in zip(settings, self._items(values), strict=True):
            if name not in closures.SETTINGS:
                raise TypeError("it sets what a function may not be given")
            setattr(function, name, item)
        return function

    def _cell(self, node: list[Any]) -> types.CellType:
        if node == [grammar.CELL]:
            self._objects.append(types.CellType())
        cell = self._objects[-1] if node == [grammar.CELL] else self.node(node)
        if type(cell) is not types.CellType:
            raise TypeError("a function's variable is not a cell")
        return cell

    def _stand_in(self, reference: closures.Reference) -> Any:
        """Only a process that reads a run without having its source has one."""
        try:
            return self.vocabulary.find(reference.module, f"the function {reference.name}")
        except LookupError:
            raise Refused(
                None,
                f"needs {reference.name}, which is not in the source here as it was at the sender. "
                "Undo any edit that added or removed a function of that name, or that made it "
                "use another variable from around it.",
            ) from None

    def _object(self, tag: int, make: Any, arguments: Any, keywords: Any, *filling: Any) -> Any:
        make, *arguments, keywords = self._items([make, *arguments, keywords])
        if not self.may_build(make, tag):
            name = getattr(make, "__qualname__", type(make).__qualname__)
            raise Refused(None, f"asks for a call of {name}, which is not a safe constructor.")
        # A range is a few bytes that a container's constructor would expand without end.
        if range in map(type, arguments) and make is not iter:
            raise ValueError("a range is no argument for a constructor")
        if tag == grammar.NEW:
            value = make.__new__(make, *arguments, **keywords or {})
        else:
            value = make(*arguments)
        self._objects.append(value)
        if filling:
            self._fill(value, *filling)
        return value

    def _fill(self, value: Any, items: Any, keys: Any, values: Any, state: Any) -> None:
        """Give a new object its items and state, as pickle would."""
        if not self.may_fill(value):
            raise TypeError("it tries to change an object that the whole process shares")
        # Methods are taken from the class: the object's own attributes are the sender's choice.
        for item in self._items(items):
            type(value).append(value, item)
        for key, item in zip(self._items(keys), self._items(values), strict=True):
            value[key] = item
        state = self._items([state])[0]
        if state is None:
            return
        state = self.checked_state(value, state)
        if hasattr(type(value), "__setstate__") and not _takes_attributes(value):
            type(value).__setstate__(value, state)
            return
        attributes, slots = state if type(state) is tuple else (state, None)
        if attributes:
            vars(value).update(attributes)
        for name, item in (slots or {}).items():
            if not isinstance(getattr(type(value), name, None), types.MemberDescriptorType):
                raise TypeError("it sets a slot that the class does not have")
            object.__setattr__(value, name, item)

    def checked_state(self, value: Any, state: Any) -> Any:
        for adapter in libraries.of_type(type(value)):
            state = adapter.checked_state(value, state)
        return state

    def may_fill(self, value: Any) -> bool:
        """A constructor may return what the whole process shares, such as an enum's member."""
        kind = type(value)
        if isinstance(value, type | np.ndarray | np.dtype) or hasattr(kind, "_member_map_"):
            return False
        return (
            _takes_attributes(value)
            or self.may_build(kind, grammar.NEW)
            or self.may_build(kind, grammar.CALL)
        )


def _takes_attributes(value: Any) -> bool:
    return any(adapter.takes_attributes(value) for adapter in libraries.of_type(type(value)))


def attribute_names(packed: Packed, blob_store: BlobStore) -> list[str]:
    """Those that `load` would give, without building any value."""
    return list(unpack(packed, blob_store)[0][0])
