"""Turns named values into one graph, so that links between them survive."""

import copyreg
import enum
import functools
import pickle
import random
import types
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from convoyfl import limits
from convoyfl.codec import closures, grammar, libraries, names
from convoyfl.codec.adapter import Adapter
from convoyfl.codec.blob_store import BlobStore, Bytes
from convoyfl.codec.buffers import IN_SKELETON, Packer
from convoyfl.codec.classes import dotted, loaded
from convoyfl.codec.grammar import Recipe
from convoyfl.codec.guard import Guard
from convoyfl.codec.refusal import Refused, Untrusted
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.codec.walk import ATOMS
from convoyfl.protocol.messages import Packed

_SEQUENCES: dict[type, int] = {
    tuple: grammar.TUPLE,
    frozenset: grammar.FROZENSET,
    list: grammar.LIST,
    set: grammar.SET,
}
_NAMED = (type, types.BuiltinFunctionType, np.ufunc)
_NEW = copyreg.__newobj__  # type: ignore[attr-defined]
_NEW_WITH_KEYWORDS = copyreg.__newobj_ex__  # type: ignore[attr-defined]
_module_of = pickle.whichmodule  # type: ignore[attr-defined]

# MessagePack has no room for huge integers and lone surrogates. They are rare, so they are looked
# for only after it has complained.
UNFIT_ATOM = (OverflowError, UnicodeEncodeError)


class Sink(Protocol):
    """Takes an encoder's raw buffers, and gives each a number."""

    def add(self, data: Bytes) -> int: ...


class Discard:
    """The sink of an encoder that is run only for its walk."""

    def add(self, data: Bytes) -> int:
        return 0


@grammar.without_collector()
def pack(
    values: Mapping[str, Any],
    blob_store: BlobStore,
    vocabulary: Vocabulary,
    guard: Guard | None = None,
) -> Packed:
    """Encode values for another node.

    Raises `Refused` for the first that may not travel. Its text names the others too.
    """

    def attempt(careful: bool) -> Packed:
        packer = Packer(blob_store)
        try:
            tree = Encoder(packer, vocabulary, guard, careful).attributes(values)
        except Refused as refused:
            from convoyfl.codec.advice import Advice  # which is built on this module

            refused.advice = Advice(refused, values, vocabulary)
            raise
        return packer.finish(tree)

    try:
        return attempt(careful=False)
    except UNFIT_ATOM:
        return attempt(careful=True)


class Encoder:
    """Turns values into the nodes of `grammar`, and hands their large buffers to `sink`.

    A library's object is encoded by its adapter's recipe, or else by what it would tell pickle.
    With `careful`, every integer and text is checked for whether MessagePack can hold it.
    """

    keeps_dtype_metadata = True
    refuses_added_attributes = True

    def __init__(
        self, sink: Sink, vocabulary: Vocabulary, guard: Guard | None = None, careful: bool = False
    ) -> None:
        self.objects: list[Any] = []  # by number; also keeps their ids from being reused
        self.vocabulary = vocabulary
        self._sink = sink
        self._numbers: dict[int, int] = {}
        self._guard = guard or None
        self._in_object = False
        self._atoms = (guard.atoms if guard else ATOMS) - ({int, str} if careful else set())

    def attributes(self, values: Mapping[str, Any]) -> list[Any]:
        """The tree for these named values."""
        try:
            return [list(values), self._items(values.values(), 0)]
        except Refused as refused:
            refused.within(values, values.items(), ".{}")
            raise

    def node(self, value: Any, depth: int) -> Any:
        """The node for one value. An object that was met before becomes a reference to that."""
        number = self._numbers.get(id(value))
        if number is not None:
            return [grammar.REF, number]
        kind = type(value)
        if self._guard:
            self._guard.check(value, self._in_object)
        if depth > limits.NESTING:
            raise Refused(value, f"is nested more than {limits.NESTING} levels deep. Flatten it.")
        if kind is np.ndarray and not value.dtype.hasobject:
            return self.array(value, depth)
        if kind is dict or (kind is OrderedDict and not vars(value)):
            self.remember(value)
            tag = grammar.DICT if kind is dict else grammar.ORDERED
            keys = [*value]
            items = [*value.values()]
            if self._atoms.issuperset(map(type, keys + items)):
                return [tag, keys, items]
            return [tag, *self._pairs(value, depth)]
        if kind in _SEQUENCES:
            return self._sequence(value, depth)
        if kind in ATOMS or kind is bytes:
            return self._scalar(value)
        return self.other(value, depth)

    def remember(self, value: Any) -> None:
        """Give an object the next number. The decoder counts in the same order."""
        self._numbers[id(value)] = len(self.objects)
        self.objects.append(value)

    def array(self, value: NDArray[Any], depth: int) -> Any:
        original = value
        dtype = _spelling(value.dtype)
        if dtype is None or (value.dtype.metadata and self.keeps_dtype_metadata):
            (dtype,) = self._unguarded([value.dtype], depth)
            value = _own_fields_only(value)
        fortran = value.ndim > 1 and value.flags.fnc
        if value.nbytes < IN_SKELETON:
            data: bytes | int = value.tobytes("F" if fortran else "C")
        else:
            data = self._sink.add(value.ravel("F" if fortran else "C").view(np.uint8))
        self.remember(original)
        return [grammar.ARRAY, dtype, value.shape, fortran, data]

    def other(self, value: Any, depth: int) -> Any:
        """The node for anything but a plain array, container or atom."""
        if type(value) is types.FunctionType:
            return self.function(value, depth)
        if isinstance(value, _NAMED):
            return self.name(value, getattr(value, "__qualname__", value.__name__))
        for adapter in libraries.of_type(type(value)):
            if name := adapter.name_of(value):
                return self.name(value, name)
        if self.refuses_added_attributes and (added := _added_attributes(value)):
            raise Refused(
                value,
                f"is a {dotted(type(value))}, which would arrive without its attribute "
                f"{added[0]!r}. Keep that beside it, as in a dict.",
            )
        if recipe := self.recipe(value):
            return self.from_recipe(value, recipe, depth)
        return self._reduced(value, self.reduce(value), depth)

    def function(self, value: types.FunctionType, depth: int) -> Any:
        """By name if that leads to it, and otherwise as a reference into the source."""
        for adapter in libraries.of_module(value.__module__ or ""):
            if recipe := adapter.function_recipe(value):
                return self.from_recipe(value, recipe, depth)
        named = closures.under_its_name(value)
        if named is not value:
            if reference := self.vocabulary.refer(value):
                return self._closure(value, reference, depth)
            if named and closures.name_of(value.__code__) != value.__qualname__:
                raise Refused(
                    value,
                    f"is a library's wrapper around {value.__qualname__}, and would arrive without "
                    "it. Send the plain function, and wrap it in the step that calls it.",
                )
        return self.name(value, value.__qualname__)

    def _closure(self, value: types.FunctionType, reference: closures.Reference, depth: int) -> Any:
        """Cells are numbered before their contents, which may lead back to the function."""
        cells = closures.cells_of(value)
        captured = closures.captured_by(value)
        imports = self.vocabulary.definition(reference).imports
        contents = {}
        imported = []
        cell_nodes = []
        for name, cell in cells.items():
            if id(cell) in self._numbers:  # it is shared with a function that came earlier
                cell_nodes.append([grammar.REF, self._numbers[id(cell)]])
                continue
            self.remember(cell)
            cell_nodes.append([grammar.CELL])
            if name not in captured:
                continue
            if closures.is_flow(captured[name]):
                raise Refused(
                    value,
                    f"is a function that uses `{name}`, and the flow itself cannot travel. Give it "
                    "the values that it needs, as in `lambda epoch, rate=self.rate: rate**epoch`.",
                )
            if name in imports and loaded(imports[name].bound) is captured[name]:
                imported.append(name)
            else:
                contents[name] = captured[name]
        self.remember(value)
        filling = self._parts(value, contents, depth, ".<captured>.{}")
        filling += self._parts(value, closures.settings_of(value), depth, ".{}")
        return [grammar.FUNCTION, list(reference), list(cells), cell_nodes, imported, *filling]

    def _parts(self, owner: Any, parts: dict[str, Any], depth: int, form: str) -> list[Any]:
        try:
            return [list(parts), self._items(parts.values(), depth)]
        except Refused as refused:
            refused.within(owner, parts.items(), form)
            raise

    def recipe(self, value: Any) -> Recipe | None:
        adapters = libraries.of_type(type(value))
        if type(value) is functools.partial and type(value.func) is types.BuiltinFunctionType:
            # Only its library knows which arguments a function written in C may be given.
            adapters = libraries.of_module(value.func.__module__ or "")
        for adapter in (*adapters, libraries.adapter("python")):
            if recipe := adapter.recipe(value):
                return recipe
        return None

    def from_recipe(self, value: Any, recipe: Recipe, depth: int) -> Any:
        if recipe.holds_objects:
            return self._reduced(value, (recipe.make, recipe.arguments, recipe.state), depth)
        make, *arguments = self._unguarded([recipe.make, *recipe.arguments], depth)
        self.remember(value)
        return [grammar.CALL, make, arguments, None, *self._filling(value, depth, recipe.state)]

    def reduce(self, value: Any) -> Any:
        """What the value would tell pickle: a name, or how to make and fill a copy."""
        if isinstance(value, enum.Enum):
            return type(value), (value.value,)
        try:
            custom = copyreg.dispatch_table.get(type(value))
            reduced = custom(value) if custom else value.__reduce_ex__(4)
        except Exception:
            cure = (
                "Make it a private attribute, or have a step set it under a name that starts with _"
            )
            if hasattr(value, "state_dict"):
                cure = "Send its state_dict()"
            problem = f"is a {dotted(type(value))}, which cannot be turned into data. {cure}."
            raise Refused(value, problem) from None
        for adapter in self._adapters_in_use:
            reduced = adapter.portable(reduced)
        return reduced

    @functools.cached_property
    def _adapters_in_use(self) -> list[Adapter]:
        return libraries.in_use()

    def name(self, value: Any, name: str) -> Any:
        """The node for a class, a function or another object that the receiver has too."""
        module = "builtins" if value is Ellipsis else _module_of(value, name)
        for adapter in libraries.of_module(module):
            name = adapter.name_of(value) or name
        if "<" in name:
            raise self._nameless(value, module, name)
        stored_module, stored_name = names.to_store(module, name)
        try:
            self.vocabulary.find(stored_module, stored_name)
        except LookupError:
            raise self._untrusted(value, f"{module}.{name}") from None
        self.remember(value)
        return [grammar.NAME, self.vocabulary.spell(stored_module), stored_name]

    def may_build(self, make: Any, tag: int) -> bool:
        vocabulary = self.vocabulary
        return vocabulary.may_create(make) if tag == grammar.NEW else vocabulary.may_call(make)

    def _reduced(self, value: Any, reduced: Any, depth: int) -> Any:
        if isinstance(reduced, str):
            return self.name(value, reduced)
        make, arguments, *filling = reduced
        tag = grammar.NEW if make is _NEW or make is _NEW_WITH_KEYWORDS else grammar.CALL
        keywords = None
        if make is _NEW:
            make, *arguments = arguments
        elif make is _NEW_WITH_KEYWORDS:
            make, arguments, keywords = arguments
        has_state_setter = any(filling[3:])  # a function that the decoder would have to call
        if not self.may_build(make, tag) or has_state_setter:
            needed = make if hasattr(make, "__qualname__") else type(value)
            if "<" in needed.__qualname__:
                raise self._nameless(value, needed.__module__, needed.__qualname__)
            raise self._untrusted(value, dotted(needed))
        outside = self._in_object
        self._in_object = outside or _hides_its_parts(value)
        try:
            head = self._unguarded([make], depth)[0], self._items(arguments, depth)
            keywords = self._items([keywords], depth)[0]
            self.remember(value)
            return [tag, *head, keywords, *self._filling(value, depth, *filling[:3])]
        except Refused as refused:
            refused.within_object(value, None)
            raise
        finally:
            self._in_object = outside

    def _filling(
        self, value: Any, depth: int, state: Any = None, items: Any = None, pairs: Any = None
    ) -> list[Any]:
        """What is put into an object once it exists, and so may lead back to it."""
        if state is None and items is None and pairs is None:
            return []
        outside = self._in_object
        try:
            listed = self._items(list(items), depth) if items else []
            keys, values = self._pairs(dict(pairs), depth) if pairs else ([], [])
            self._in_object = True
            return [listed, keys, values, self._items([state], depth)[0]]
        except Refused as refused:
            refused.within_object(value, state)
            raise
        finally:
            self._in_object = outside

    def _untrusted(self, value: Any, needed: str) -> Refused:
        for adapter in libraries.of_type(type(value)):
            if problem := adapter.objection(value):
                return Refused(value, problem)
        kind = names.public_spelling(dotted(type(value)))
        needed = names.public_spelling(needed)
        subject = f"is a {kind}" if needed == kind else f"is a {kind} that needs {needed}"
        return Untrusted(value, f"{subject}, which is not known to be plain data.", needed)

    def _nameless(self, value: Any, module: str, name: str) -> Refused:
        if self.vocabulary.is_own(module):
            problem = f"needs {name}, which other nodes cannot find in the source that they get."
            cure = "Define it with `def` or `class` at the top level of the flow's source."
        else:
            problem = f"needs {module}.{name}, which that library makes as it runs."
            cure = "Send its weights or other plain data, and build it in the step that uses it."
        return Refused(value, f"{problem} {cure}")

    def _items(self, items: Iterable[Any], depth: int) -> list[Any]:
        atoms = self._atoms
        node = self.node
        depth += 1
        return [item if type(item) in atoms else node(item, depth) for item in items]

    def _unguarded(self, items: Iterable[Any], depth: int) -> list[Any]:
        """For the parts of our own recipes, which are not the user's values."""
        guard = self._guard
        self._guard = None
        try:
            return self._items(items, depth)
        finally:
            self._guard = guard

    def _pairs(self, mapping: Mapping[Any, Any], depth: int) -> tuple[list[Any], list[Any]]:
        try:
            return self._items(mapping, depth), self._items(mapping.values(), depth)
        except Refused as refused:
            refused.within(mapping, mapping.items(), "[{!r}]")
            raise

    def _sequence(self, value: Any, depth: int) -> Any:
        """A list or set exists before its items do, so it is numbered first; a tuple, last."""
        mutable = type(value) in (list, set)
        if mutable:
            self.remember(value)
        try:
            items = self._items(value, depth)
        except Refused as refused:
            refused.within(value, enumerate(value), "[{}]")
            raise
        if not mutable:
            self.remember(value)
        return [_SEQUENCES[type(value)], items]

    def _scalar(self, value: Any) -> Any:
        if type(value) is bytes:
            large = len(value) >= IN_SKELETON
            node = [
                grammar.BYTES,
                self._sink.add(np.frombuffer(value, np.uint8)) if large else value,
            ]
        elif type(value) is int and value.bit_length() > 63:
            node = [grammar.INT, value.to_bytes(value.bit_length() // 8 + 1, signed=True)]
        elif type(value) is str and not value.isprintable():
            node = [grammar.TEXT, value.encode(errors="surrogatepass")]
        else:
            return value
        self.remember(value)
        return node


@functools.lru_cache(256)
def _spelling(dtype: np.dtype[Any]) -> Any:
    """The text that says all about a dtype. None for records and add-ons, which need a recipe."""
    return None if dtype.kind == "V" or dtype.isbuiltin == 2 else dtype.str


def _own_fields_only(array: NDArray[Any]) -> NDArray[Any]:
    """A copy with zeros between a record's fields, where fields that were not selected may lie."""
    if array.dtype.names is None:
        return array
    clean = np.zeros(array.shape, array.dtype)

    def copy(source: NDArray[Any], target: NDArray[Any]) -> None:
        for name in source.dtype.names or ():
            copy(source[name], target[name])
        if source.dtype.names is None:
            target[...] = source

    copy(array, clean)
    return clean


def _hides_its_parts(value: Any) -> bool:
    """Whether the value's builtin parts are its make-up, rather than contents that users put in."""
    return not isinstance(value, dict | list | tuple | set | np.ndarray) and (
        type(value).__module__ != "collections"
    )


# These take any attribute, and their ways of travelling have no room for one. Each is listed with
# the attributes that it sets itself.
_WITHOUT_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    functools.partial: (),
    random.Random: ("gauss_next",),
    Counter: (),
    np.matrix: ("_getitem",),
}


def _added_attributes(value: Any) -> list[str]:
    own = _WITHOUT_ATTRIBUTES.get(type(value))
    if own is None:
        return []
    # `functools.update_wrapper` adds a name and a docstring, which are no part of the value.
    return [name for name in vars(value) if name not in own and not name.startswith("__")]
