"""Reads a node's own state as storage format 1 laid it out. The next task saves it anew.

That format holds copies of the changed private attributes. It names an object that the callable
rebuilds by its position in a survey of an attribute, so the survey here must never change. That is
also why it keeps its own few facts about torch, which no change to an adapter may touch.
"""

import enum
import io
import random
from collections.abc import Iterator
from contextlib import suppress
from types import BuiltinMethodType, FunctionType
from typing import Any

import numpy as np

from convoyfl.codec import generators, grammar, libraries, names
from convoyfl.codec.blob_store import BlobStore
from convoyfl.codec.buffers import unpack
from convoyfl.codec.classes import has_base, per_type
from convoyfl.codec.encoder import Discard
from convoyfl.codec.local import Key, LocalDecoder, LocalEncoder
from convoyfl.codec.refusal import Refused
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.codec.walk import is_data_set, is_mutable_type, parts_of
from convoyfl.errors import StorageError
from convoyfl.protocol.messages import OwnState

# The graph's parts. Each refers only to those before it, so they must be read in this order.
_BIRTH, _PRIVATE, _FLOW, _RANDOM = range(4)


class SavedState:
    def __init__(self, saved: OwnState, blob_store: BlobStore, vocabulary: Vocabulary) -> None:
        self._tree, buffer = unpack(saved.graph, blob_store)
        self._decoder = LocalDecoder(buffer, vocabulary, self._find)
        self._vocabulary = vocabulary
        self._rebuilt: _Rebuilt | None = None
        self.birth = self._read(_BIRTH)  # the generators' states when the callable first ran

    def export(self) -> dict[str, Any]:
        return self._read(_PRIVATE)

    def restore(self, private: dict[str, Any], attributes: dict[str, Any]) -> list[str]:
        """Lay it over what the callable has just made. Returns the hidden private attributes."""
        rebuilt = self._rebuilt = _Rebuilt(private, self._vocabulary)
        private |= self._read(_PRIVATE)
        attributes |= self._read(_FLOW)
        chance = self._read(_RANDOM)
        for loader, started in zip(rebuilt.loaders, chance["started"], strict=False):
            if started:  # only a persistent loader's first pass draws a seed for its workers
                iter(loader)
        for generator, state in zip(rebuilt.generators, chance["own"], strict=False):
            _copy_into(generator, state)
        generators.restore(chance["process"])
        return list(chance["hidden"])

    def _read(self, part: int) -> dict[str, Any]:
        try:
            return self._decoder.attributes(self._tree[part])
        except Refused as refused:
            raise StorageError(
                f"This node's saved self.{refused.attribute} no longer loads. If its class was "
                "renamed or removed, put it back."
            ) from refused

    def _find(self, key: Key) -> Any:
        if self._rebuilt is None:
            return None  # an export has no data sets, loaders or handles
        name, position, kind = key
        found = self._rebuilt.objects.get((name, position))
        if type(found).__name__ != kind:
            raise StorageError(
                f"The private attribute self.{name} is not built as it was earlier in this run, "
                "so the saved state no longer fits it. Restore the earlier configuration."
            )
        return found


class StepMarker:
    """`aggregator` or `collaborator` as that format stored it: an object that knows its name."""

    _place: str

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return names.find(self._place)(*arguments, **keywords)


class _Survey(LocalEncoder):
    """Numbers one attribute's objects, without looking inside what is not walked."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(Discard(), vocabulary)
        self.unwalked: list[Any] = []

    def node(self, value: Any, depth: int) -> Any:
        if id(value) not in self._numbers and _is_unwalked(value):
            return self._skip(value)
        return super().node(value, depth)

    def other(self, value: Any, depth: int) -> Any:
        if isinstance(value, type | FunctionType):
            return self._skip(value)
        if _had_no_recipe(type(value)):
            return self._reduced(value, self.reduce(value), depth)
        return super().other(value, depth)

    def name(self, value: Any, name: str) -> Any:
        return self._skip(value)

    def _reduced(self, value: Any, reduced: Any, depth: int) -> Any:
        return self._skip(value) if reduced is None else super()._reduced(value, reduced, depth)

    def reduce(self, value: Any) -> Any:
        try:
            return super().reduce(value)
        except Refused:
            return None  # a handle

    def _skip(self, value: Any) -> Any:
        self.remember(value)
        self.unwalked.append(value)
        return [grammar.LOCAL, id(value)]


@per_type
def _had_no_recipe(kind: type) -> bool:
    """Format 1 counted these libraries' objects by what they tell pickle."""
    homes = {libraries.library_of(str(base.__module__)) for base in kind.__mro__}
    return not homes.isdisjoint({"flax", "jax", "keras", "optax"})


def _is_counted(kind: type) -> bool:
    if _had_no_recipe(kind) and not issubclass(kind, (enum.Enum, np.dtype, type)):
        return kind.__hash__ in (None, object.__hash__)
    return is_mutable_type(kind) or kind is FunctionType


def _is_unwalked(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return not value.flags.writeable
    is_file = isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO)
    return is_file or is_data_set(value) or _is_generator(value) or _is_scripted(type(value))


@per_type
def _is_scripted(kind: type) -> bool:
    return has_base(kind, "torch.jit._script.ScriptModule")


class _Rebuilt:
    """What the callable has made, in the order in which format 1 counts it."""

    def __init__(self, private: dict[str, Any], vocabulary: Vocabulary) -> None:
        self.objects: dict[tuple[str, int], Any] = {}
        self.generators: list[Any] = []
        self.loaders: list[Any] = []
        self._vocabulary = vocabulary
        unwalked = [
            (name, each) for name, value in private.items() for each in self._add(name, value)
        ]
        walked = set(map(id, self.objects.values())) - {id(each) for _, each in unwalked}
        for number, (name, holder) in enumerate(unwalked):
            if held := _held_by(holder, walked):
                self._add(f"{name} holds {number}", held)

    def _add(self, name: str, value: Any) -> list[Any]:
        survey = self._survey(value)
        shared = (each for each in survey.objects if _is_counted(type(each)))
        self.objects |= {(name, position): each for position, each in enumerate(shared)}
        for each in survey.unwalked:
            self.generators += filter(_is_generator, _near(each, depth=4))
            if is_data_set(each) and getattr(each, "persistent_workers", False):
                self.loaders.append(each)
        return survey.unwalked

    def _survey(self, value: Any) -> _Survey:
        survey = _Survey(self._vocabulary)
        with suppress(Refused, RecursionError):
            survey.attributes({"": value})
        return survey


def _held_by(holder: Any, walked: set[int]) -> list[Any]:
    if isinstance(holder, FunctionType):
        held = []
        for cell in holder.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                held.append(cell.cell_contents)
        return held
    if isinstance(holder, BuiltinMethodType):
        return [holder.__self__] if is_mutable_type(type(holder.__self__)) else []
    if isinstance(holder, np.ndarray):
        return [holder.base] if id(holder.base) in walked else []
    if is_data_set(holder):
        return [each for each in _near(holder, depth=4) if id(each) in walked]
    if isinstance(holder, type | Iterator):
        return []
    # No mere handle, if it has weights: a parametrized or scripted module refuses to be copied.
    if has_base(type(holder), "torch.nn.modules.module.Module"):
        return list(holder.state_dict(keep_vars=True).values())
    parts = _near(holder, depth=4)
    return [each for each in parts if has_base(type(each), "numpy.ndarray", "torch.Tensor")]


def _near(value: Any, depth: int) -> Iterator[Any]:
    """An object and its parts, though not those of anything large enough to be data."""
    yield value
    is_data = isinstance(value, np.ndarray) or (
        isinstance(value, list | tuple | dict | set) and len(value) > 100
    )
    if depth and not is_data:
        for part in parts_of(value):
            yield from _near(part, depth - 1)


def _is_generator(value: Any) -> bool:
    kind = type(value)
    if kind.__module__.startswith("numpy.random"):
        return isinstance(value, np.random.RandomState | np.random.Generator)
    return kind is random.Random or (kind.__module__, kind.__name__) == ("torch._C", "Generator")


def _copy_into(generator: Any, saved: Any) -> None:
    """In place, since a loader or a sampler holds on to this very object."""
    if isinstance(generator, random.Random):
        generator.setstate(saved.getstate())
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = saved.bit_generator.state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(saved.get_state(legacy=False))
    else:
        generator.set_state(saved.get_state())
