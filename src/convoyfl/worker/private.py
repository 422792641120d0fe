"""Tells which private attributes the steps have changed since the callable made them.

Only those are saved. Everything else, and any data set, loader or handle inside a changed one, is
saved as a `Key` that finds the same object in what the callable makes after a restart.
"""

import inspect
import io
from collections.abc import Iterator
from contextlib import suppress
from types import BuiltinMethodType, FunctionType, GeneratorType
from typing import Any

import numpy as np

from convoyfl.codec import nodes
from convoyfl.codec.encoder import UNFIT_ATOM
from convoyfl.codec.generators import is_generator
from convoyfl.codec.guard import is_data_set
from convoyfl.codec.local import Key, LocalEncoder
from convoyfl.codec.refusal import Refused
from convoyfl.codec.shelf import Shelf
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.codec.walk import has_base, is_mutable_type, is_tensor_type, parts_of, per_type
from convoyfl.errors import StorageError
from convoyfl.messages import encode, new_hash


class _Hashes:
    def __init__(self, shelf: Shelf) -> None:
        self.add = shelf.digest


class _Survey(LocalEncoder):
    """Encodes one attribute to its hash, without looking inside what is not walked."""

    def __init__(self, shelf: Shelf, vocabulary: Vocabulary, careful: bool) -> None:
        sink: Any = _Hashes(shelf)
        super().__init__(sink, vocabulary, {}, careful)
        self.unwalked: list[Any] = []

    def node(self, value: Any, depth: int) -> Any:
        if id(value) not in self._numbers and _is_unwalked(value):
            return self._skip(value)
        return super().node(value, depth)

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
        return [nodes.LOCAL, id(value)]


def _is_unwalked(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return not value.flags.writeable
    is_file = isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO)
    return is_file or is_data_set(value) or is_generator(value) or _is_scripted(type(value))


@per_type
def _is_scripted(kind: type) -> bool:
    return has_base(kind, "torch.jit._script.ScriptModule")


class Baseline:
    """The private attributes as the callable made them."""

    def __init__(self, private: dict[str, Any], shelf: Shelf, vocabulary: Vocabulary) -> None:
        self.changed: set[str] = set()
        self.rebuilt: dict[int, Key] = {}
        self.generators: list[Any] = []
        self.loaders: list[Any] = []
        self._shelf = shelf
        self._vocabulary = vocabulary
        self._objects: dict[tuple[str, int], Any] = {}
        self._original: dict[str, tuple[Any, str]] = {}
        self._unwalked: set[int] = set()
        self._iterators: list[tuple[str, Any, object]] = []
        self._holders: dict[str, tuple[str, Any]] = {}
        unwalked = [
            (name, each) for name, value in private.items() for each in self._add(name, value)
        ]
        walked = {id(each) for each in self._objects.values()} - self._unwalked
        # What a closure or a loader holds is watched too, under a name of its own: the callable
        # would rebuild the holder around the old object, not around a restored one.
        for number, (name, holder) in enumerate(unwalked):
            if held := _held_by(holder, walked):
                self._holders[f"{name} holds {number}"] = name, holder
                self._add(f"{name} holds {number}", held)
        self._walked = walked
        self._index()

    def _add(self, name: str, value: Any) -> list[Any]:
        digest, survey = self._survey(value)
        self._original[name] = value, digest
        self._unwalked |= set(map(id, survey.unwalked))
        shared = (
            each
            for each in survey.objects
            if is_mutable_type(type(each)) or type(each) is FunctionType
        )
        self._objects |= {(name, position): each for position, each in enumerate(shared)}
        for each in survey.unwalked:
            self.generators += filter(is_generator, _near(each, depth=4))
            if is_data_set(each) and getattr(each, "persistent_workers", False):
                self.loaders.append(each)
            if isinstance(each, Iterator) and not isinstance(each, io.IOBase):
                self._iterators.append((name, each, _progress(each)))
        return survey.unwalked

    def update(self, private: dict[str, Any]) -> None:
        """Hash the attributes that were still unchanged. One that has changed stays so."""
        changed = []
        for name, (value, digest) in self._original.items():
            if name in self._holders:
                value = _held_by(self._holders[name][1], self._walked)
            if private.get(name, value) is not value or self._survey(value)[0] != digest:
                changed.append(name)
        self.mark_changed(changed)

    def mark_changed(self, names: list[str]) -> None:
        if names:
            self.changed.update(names)
            for name in names:
                self._original.pop(name, None)
            self._objects = {
                place: each
                for place, each in self._objects.items()
                if place[0] not in self.changed or id(each) in self._unwalked
            }
            self._index()

    def beyond_saving(self) -> dict[str, str]:
        """The attributes that a restart could not bring back, each with why."""
        holders = {
            name: "holds changed state inside something that cannot be saved."
            for key, (name, _) in self._holders.items()
            if key in self.changed
        }
        return holders | {
            name: "holds an iterator that has been advanced, which cannot be saved."
            for name, iterator, start in self._iterators
            if start is None or _progress(iterator) != start
        }

    def find(self, key: Key) -> Any:
        name, position, kind = key
        found = self._objects.get((name, position))
        if type(found).__name__ != kind:
            raise StorageError(
                f"The private attribute self.{name} is not built as it was earlier in this run, "
                "so the saved state no longer fits it. Restore the earlier configuration."
            )
        return found

    def _index(self) -> None:
        places = reversed(self._objects.items())
        self.rebuilt = {id(each): (*place, type(each).__name__) for place, each in places}

    def _survey(self, value: Any, careful: bool = False) -> tuple[str, _Survey]:
        survey = _Survey(self._shelf, self._vocabulary, careful)
        try:
            return new_hash(encode(survey.attributes({"": value}))).hexdigest(), survey
        except UNFIT_ATOM:
            return self._survey(value, careful=True)
        except (Refused, RecursionError):
            return "beyond hashing", survey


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
    return [each for each in parts if isinstance(each, np.ndarray) or is_tensor_type(type(each))]


def _progress(iterator: Any) -> object:
    """How far an iterator that cannot be saved has got. None if there is no telling."""
    if isinstance(iterator, GeneratorType):
        return "new" if inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED else None
    return getattr(iterator, "_num_yielded", getattr(iterator, "line_num", None))


def _near(value: Any, depth: int) -> Iterator[Any]:
    """An object and its parts, though not those of anything large enough to be data."""
    yield value
    is_data = isinstance(value, np.ndarray) or (
        isinstance(value, list | tuple | dict | set) and len(value) > 100
    )
    if depth and not is_data:
        for part in parts_of(value):
            yield from _near(part, depth - 1)
