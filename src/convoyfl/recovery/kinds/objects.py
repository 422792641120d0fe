"""Instances of classes: those written in Python, and those that can only say how to copy them."""

import copyreg
import enum
import io
import pickle
import random
import threading
import types
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from convoyfl.codec import libraries
from convoyfl.codec.classes import per_type
from convoyfl.codec.walk import slots_of
from convoyfl.protocol.messages import new_hash
from convoyfl.recovery.kinds import containers, generators
from convoyfl.recovery.kinds.base import ATOMS, Absent, Kind, Label, cannot_be_saved
from convoyfl.recovery.memory import Buffer, Location

_IS_HEAP_TYPE = 1 << 9
_POINTER_BYTES = tuple.__itemsize__

# The C classes whose subclasses can be taken apart, each with the kind of its contents.
CONTENTS: dict[type, Kind | None] = {
    object: None,
    types.SimpleNamespace: None,
    threading.local: None,
    random.Random.__mro__[1]: generators.PYTHON,
    **containers.MUTABLE,
}
IMMUTABLE = (tuple, frozenset, str, int, float, bytes)


@per_type
def native_base(kind: type) -> type:
    """The nearest ancestor that is written in C, and so may hold more than attributes."""
    while kind.__base__ and kind.__flags__ & _IS_HEAP_TYPE:
        members = vars(kind)
        slots = sum(isinstance(each, types.MemberDescriptorType) for each in members.values())
        slots = slots if "__slots__" in members else 0
        room = (slots + 2) * _POINTER_BYTES  # the two are for __dict__ and __weakref__
        has_own_constructor = isinstance(members.get("__new__"), types.BuiltinFunctionType)
        if has_own_constructor or kind.__basicsize__ > kind.__base__.__basicsize__ + room:
            break
        kind = kind.__base__
    return kind


@per_type
def is_native(kind: type) -> bool:
    """Whether its instances have state in C that none of Python's own containers explains."""
    return kind not in ATOMS and native_base(kind) not in (*CONTENTS, *IMMUTABLE)


class _Layout(NamedTuple):
    native: Any
    has_dict: bool
    slots: list[types.MemberDescriptorType]
    contents: Kind | None


@per_type
def _layout(kind: type) -> _Layout:
    native = native_base(kind)
    has_dict = bool(kind.__dictoffset__) or native is threading.local
    return _Layout(native, has_dict, slots_of(kind), CONTENTS.get(native))


def _slot_value(slot: types.MemberDescriptorType, value: Any) -> Any:
    try:
        return slot.__get__(value)
    except AttributeError:
        return Absent


def _reseed_by_adapter(value: Any, salt: bytes) -> None:
    for adapter in libraries.of_type(type(value)):
        adapter.reseed(value, salt)


class Instance(Kind):
    """Taken apart as it lies in memory. Its `__getstate__` is not asked, since many leave out
    what a copy can do without: an optimizer its hooks, and a Lightning module its trainer."""

    name = "instance"
    is_patchable = True

    def held(self, value: Any) -> Sequence[Any]:
        layout = _layout(type(value))
        held = [type(value), self._attributes(value, layout)]
        if layout.slots:
            held += [_slot_value(slot, value) for slot in layout.slots]
        if layout.contents:
            held += layout.contents.held(value)
        return held

    def labels(self, value: Any, held: Sequence[Any]) -> Iterable[Label]:
        layout = _layout(type(value))
        labels: list[Label] = ["__class__", "__dict__", *(slot.__name__ for slot in layout.slots)]
        if layout.contents:
            labels += layout.contents.labels(value, held[len(labels) :])
        return labels

    def arguments(self, value: Any) -> Sequence[Any]:
        return [type(value)]

    def filling(self, value: Any) -> Sequence[Any]:
        layout = _layout(type(value))
        slots = {slot.__name__: _slot_value(slot, value) for slot in layout.slots}
        contents = layout.contents.filling(value) if layout.contents else None
        return [type(value), self._attributes(value, layout), slots or None, *(contents or ())]

    def after_saving(self, value: Any, filling: Sequence[Any]) -> None:
        if contents := _layout(type(value)).contents:
            contents.after_saving(value, filling[3:])

    def make(self, *arguments: Any) -> Any:
        (kind,) = arguments
        return _layout(kind).native.__new__(kind)

    def fill(self, value: Any, filling: list[Any]) -> None:
        kind, attributes, slots, *contents = filling
        layout = _layout(kind)
        if type(value) is not kind:
            object.__setattr__(value, "__class__", kind)
        present = self._attributes(value, layout)
        if present is not attributes:
            if layout.native in (types.SimpleNamespace, threading.local):  # theirs cannot be set
                containers.DICT.fill(present, list(containers.DICT.held(attributes)))
            else:
                object.__setattr__(value, "__dict__", attributes)
        for slot in layout.slots:
            item = (slots or {}).get(slot.__name__, Absent)
            if item is not Absent:
                slot.__set__(value, item)
            elif _slot_value(slot, value) is not Absent:
                slot.__delete__(value)
        if layout.contents:
            layout.contents.fill(value, contents)

    def reseed(self, value: Any, salt: bytes) -> None:
        if isinstance(value, random.Random):
            generators.PYTHON.reseed(value, salt)
        else:
            _reseed_by_adapter(value, salt)

    @staticmethod
    def _attributes(value: Any, layout: _Layout) -> Any:
        if layout.native is threading.local:
            return threading.local.__getattribute__(value, "__dict__")
        return object.__getattribute__(value, "__dict__") if layout.has_dict else None


class RandomInstance(Instance):
    """A `random.Random`, or an instance of a subclass."""

    is_always_saved = True


class ImmutableInstance(Kind):
    """A named tuple, or an instance of another subclass of a type that cannot change."""

    name = "immutable instance"

    def held(self, value: Any) -> Sequence[Any]:
        native = native_base(type(value))
        items = native.__iter__(value) if native in (tuple, frozenset) else ()
        return [type(value), getattr(value, "__dict__", None), *items]

    def labels(self, value: Any, held: Sequence[Any]) -> Iterable[Label]:
        return ["__class__", "__dict__", *range(len(held) - 2)]

    def fingerprint(self, value: Any) -> object:
        return None if isinstance(value, tuple | frozenset) else self.arguments(value)[1]

    def arguments(self, value: Any) -> Sequence[Any]:
        native: Any = native_base(type(value))
        if native is frozenset:
            return [type(value), frozenset(frozenset.__iter__(value))]
        return [type(value), *native.__getnewargs__(value)]

    def filling(self, value: Any) -> Sequence[Any] | None:
        return [vars(value)] if type(value).__dictoffset__ else None

    def make(self, *arguments: Any) -> Any:
        kind, plain = arguments
        return native_base(kind).__new__(kind, plain)

    def fill(self, value: Any, filling: list[Any]) -> None:
        object.__setattr__(value, "__dict__", filling[0])


class Member(Kind):
    name = "enum member"
    is_constant = True

    def fingerprint(self, value: enum.Enum) -> object:
        return type(value).__qualname__, value.name

    def arguments(self, value: enum.Enum) -> Sequence[Any]:
        return [type(value), value.name, value.value if isinstance(value, enum.Flag) else None]

    def make(self, *arguments: Any) -> Any:
        kind, name, flags = arguments
        return kind[name] if flags is None else kind(flags)


class OwnMember(Member):
    """Steps may give one of the user's own attributes."""

    is_constant = False

    def held(self, value: Any) -> Sequence[Any]:
        return [vars(value)]

    def labels(self, value: Any, held: Sequence[Any]) -> Iterable[Label]:
        return ["__dict__"]


def reduce(value: Any) -> tuple[Any, ...] | str | None:
    """What pickle would be told about a value, or None if it refuses."""
    try:
        custom = copyreg.dispatch_table.get(type(value))
        reduced = custom(value) if custom else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced
        make, arguments, state, items, entries, setter = (*reduced, None, None, None, None)[:6]
        return make, arguments, state, list(items or ()), list(entries or ()), setter
    except Exception:
        return None


class Reduced(Kind):
    """Has state in C, and tells it only as a recipe for a copy: an iterator, or a `partial`."""

    name = "reduced"
    has_signature = True

    def held(self, value: Any) -> Sequence[Any]:
        return self._look(value)[0]

    def signature(self, value: Any) -> object:
        return digest_of_pickle(self._look(value)[1])

    def arguments(self, value: Any) -> Sequence[Any]:
        make, arguments = self._recipe(value)[:2]
        return [make, *arguments]

    def filling(self, value: Any) -> Sequence[Any] | None:
        filling = self._recipe(value)[2:]
        return filling if filling[0] is not None or any(filling[1:3]) else None

    def make(self, *arguments: Any) -> Any:
        return arguments[0](*arguments[1:])

    def fill(self, value: Any, filling: list[Any]) -> None:
        state, items, entries, setter = filling
        for item in items:
            value.append(item)
        for key, item in entries:
            value[key] = item
        if state is None:
            return
        if setter := setter or getattr(type(value), "__setstate__", None):
            setter(value, state)
            return
        attributes, slots = state if type(state) is tuple else (state, None)
        if attributes:
            vars(value).update(attributes)
        for name, item in (slots or {}).items():
            setattr(value, name, item)

    @staticmethod
    def _recipe(value: Any) -> tuple[Any, ...]:
        recipe = reduce(value)
        if not isinstance(recipe, tuple):
            raise cannot_be_saved(value)
        return recipe

    @staticmethod
    def _look(value: Any) -> tuple[list[Any], Any]:
        """The objects that it really holds, and its recipe without them.

        A recipe mixes those with parts made for the occasion. Only the former are in it twice.
        """
        lasting = []

        def without_lasting(first: Any, second: Any) -> Any:
            if type(first) in ATOMS:
                return first
            if first is second:
                lasting.append(first)
                return None
            if type(first) is type(second) is dict:
                first, second = list(first.items()), list(second.items())
            if type(first) is type(second) and type(first) in (tuple, list):
                return [without_lasting(*both) for both in zip(first, second, strict=False)]
            if isinstance(first, types.BuiltinMethodType | types.MethodType):
                return [first.__name__, without_lasting(first.__self__, second.__self__)]
            return first

        return lasting, without_lasting(reduce(value), reduce(value))


class Sealed(Kind):
    """Data whose library pickles it faithfully, and whose insides are nobody else's affair."""

    name = "pickled"
    has_signature = True

    def signature(self, value: Any) -> object:
        if (digest := digest_of_pickle(value)) is None:
            raise cannot_be_saved(value)
        return digest

    def arguments(self, value: Any) -> Sequence[Any]:
        buffers: list[pickle.PickleBuffer] = []
        arrays = self.shareable(value)
        file = io.BytesIO()
        if arrays:
            pickler: Any = _Leaving(file, 5, buffer_callback=buffers.append)
            pickler.positions = {id(array): position for position, array in enumerate(arrays)}
        else:  # this one calls no Python code for each object
            pickler = pickle.Pickler(file, 5, buffer_callback=buffers.append)
        try:
            pickler.dump(value)
        except Exception:
            raise cannot_be_saved(value) from None
        copied = (Buffer(np.frombuffer(each.raw(), np.uint8)) for each in buffers)
        return [file.getvalue(), *arrays, *copied]

    def shareable(self, value: Any) -> list[Any]:
        """Its arrays that are saved as arrays, so that they go on sharing memory with others."""
        return []

    def make(self, *arguments: Any) -> Any:
        pickled, *parts = arguments
        buffers = [each.array() for each in parts if isinstance(each, Location)]
        unpickler = _Rejoining(io.BytesIO(pickled), buffers=buffers)
        unpickler.arrays = parts
        return unpickler.load()

    def reseed(self, value: Any, salt: bytes) -> None:
        _reseed_by_adapter(value, salt)


class Constant(Sealed):
    """A date, a path, an Arrow table or another value that cannot change."""

    is_constant = True

    def fingerprint(self, value: Any) -> object:
        if isinstance(value, np.generic):  # data sets hold these and paths by the million
            return value.tobytes()
        return str(value) if isinstance(value, PurePath) else digest_of_pickle(value)


class Bytes(Kind):
    name = "bytes"
    is_constant = True

    def fingerprint(self, value: bytes) -> object:
        return new_hash(value).digest()

    def arguments(self, value: bytes) -> Sequence[Any]:
        return [Buffer(np.frombuffer(value, np.uint8))]

    def make(self, *arguments: Any) -> Any:
        return arguments[0].array().tobytes()


class _Leaving(pickle.Pickler):
    """Leaves some arrays out, and writes their positions instead."""

    positions: dict[int, int]  # by id

    def persistent_id(self, value: Any) -> int | None:
        return self.positions.get(id(value))


class _Rejoining(pickle.Unpickler):
    arrays: list[Any]

    def persistent_load(self, position: int) -> Any:
        return self.arrays[position]


class _Hashing(pickle.Pickler):
    """Pickles into a hash."""

    def __init__(self) -> None:
        self.hasher = new_hash()
        super().__init__(self, 5, buffer_callback=self.write)

    def write(self, data: Any) -> None:
        self.hasher.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)

    def reducer_override(self, value: Any) -> Any:
        for adapter in libraries.of_type(type(value)):
            if (reduced := adapter.reduce_for_digest(value)) is not NotImplemented:
                return reduced
        return NotImplemented


def digest_of_pickle(value: Any) -> bytes | None:
    """None if it cannot be pickled."""
    # Without its memo a pickle does not depend on which equal texts happen to be one object. It
    # cannot hold a cycle then, so that takes a second try.
    for without_memo in (True, False):
        pickler = _Hashing()
        pickler.fast = without_memo
        try:
            pickler.dump(value)
        except Exception:
            continue
        return pickler.hasher.digest()
    return None


INSTANCE = Instance()
RANDOM_INSTANCE = RandomInstance()
IMMUTABLE_INSTANCE = ImmutableInstance()
MEMBER = Member()
OWN_MEMBER = OwnMember()
REDUCED = Reduced()
SEALED = Sealed()
CONSTANT = Constant()
BYTES = Bytes()
