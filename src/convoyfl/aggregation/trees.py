"""The one walk over models: it lines up their arrays, and builds a new model around the results.

A model is a tree. Its branches are mappings, sequences and whatever an adapter can take apart, and
its leaves are arrays, tensors and numbers. Any way of combining models is then only arithmetic:

    tree = Tree(models)
    medians = (np.median(leaf.arrays(), axis=0) for leaf in tree.distinct_leaves())
    model = tree.rebuild(medians)

Each result must have its leaf's shape and dtype. Where `leaf.bits` is set, the arrays hold the bits
of a float type that NumPy lacks, so they must be widened first, and the result narrowed.
"""

import copy
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from numbers import Real
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from convoyfl.aggregation.blame import BadModel
from convoyfl.aggregation.narrow import as_bits, bits_of
from convoyfl.codec import libraries
from convoyfl.codec.adapter import Adapter, Array, Bits, Parts
from convoyfl.codec.classes import per_type
from convoyfl.codec.walk import tensor_adapter

_NUMBERS = "biufc"  # the kinds of dtype that can be combined

_shape_of = attrgetter("shape")
_dtype_of = attrgetter("dtype")


class Leaf:
    """The values that lie at one place, one from each model."""

    bits: Bits | None = None

    def __init__(self, path: str, values: Sequence[Any]) -> None:
        self.path = path
        self.values = values

    def identity(self, value: Any) -> Hashable:
        """Equal for two of one model's values if they are the same memory."""
        return id(value)

    def array(self, index: int) -> Array:
        """One model's value, which is not to be written to. From a GPU it is a copy."""
        return np.asarray(self.values[index])

    def arrays(self) -> Sequence[Array]:
        """All models' values, which have one shape and dtype."""
        return [self.array(index) for index in range(len(self.values))]

    def like_the_inputs(self, result: Array) -> Any:
        return result[()] if isinstance(self.values[0], np.generic) else result


class _PlainLeaf(Leaf):
    """NumPy's plain arrays, which need no converting."""

    def like_the_inputs(self, result: Array) -> Any:
        return result

    def arrays(self) -> Sequence[Array]:
        return self.values


class _NarrowLeaf(Leaf):
    """NumPy arrays of bfloat16 and the like."""

    def __init__(self, path: str, values: Sequence[Any]) -> None:
        super().__init__(path, values)
        self.bits = bits_of(values[0].dtype)

    def array(self, index: int) -> Array:
        return as_bits(super().array(index))

    def like_the_inputs(self, result: Array) -> Any:
        return super().like_the_inputs(result.view(self.values[0].dtype))


class _NumberLeaf(Leaf):
    """Python's numbers. They are not rounded: coefficients may well start as whole numbers."""

    def identity(self, value: Any) -> Hashable:
        return id(self)  # Python shares equal numbers, which ties nothing

    def array(self, index: int) -> Array:
        return np.array(self.values[index], np.float64)

    def like_the_inputs(self, result: Array) -> Any:
        number = result.item()
        return self.values[0] if number == self.values[0] else number


class _TensorLeaf(Leaf):
    """A library's tensors."""

    def __init__(self, path: str, values: Sequence[Any], adapter: Adapter) -> None:
        super().__init__(path, values)
        self.bits = adapter.bits(values[0])
        self._adapter = adapter

    def identity(self, value: Any) -> Hashable:
        return self._adapter.identity(value)

    def array(self, index: int) -> Array:
        return self._adapter.to_array(self.values[index])

    def arrays(self) -> Sequence[Array]:
        return list(map(self._adapter.to_array, self.values))

    def like_the_inputs(self, result: Array) -> Any:
        return self._adapter.from_array(result, self.values[0])


# Makes one part of the new model, from the finished value for each of `Tree.leaves`.
_Build = Callable[[list[Any]], Any]


class Tree:
    """Models of one structure, walked side by side.

    Raises `BadModel` if they differ in types, keys, lengths, shapes or dtypes, and TypeError for a
    part that is no number. `positions` are the models' numbers in such a message.
    """

    def __init__(self, models: Sequence[Any], positions: Sequence[int] | None = None) -> None:
        self.leaves: list[Leaf] = []
        self._positions = positions or range(len(models))
        self._build = self._walk(models, "model")
        # For each leaf, the index of the first that is the same memory as it in every model.
        self.ties = self._find_ties()

    def distinct_leaves(self) -> list[Leaf]:
        """One of each set of tied leaves, so that those are combined once and stay tied."""
        return [self.leaves[index] for index in dict.fromkeys(self.ties)]

    def rebuild(self, results: Iterable[Array]) -> Any:
        """A new model like the first, with one result for each of `distinct_leaves()`."""
        finished = {
            index: self.leaves[index].like_the_inputs(result)
            for index, result in zip(dict.fromkeys(self.ties), results, strict=True)
        }
        return self._build([finished[index] for index in self.ties])

    def _find_ties(self) -> list[int]:
        in_first = {leaf.identity(leaf.values[0]) for leaf in self.leaves}
        if len(in_first) == len(self.leaves):  # as usual, so the others need not be looked at
            return list(range(len(self.leaves)))
        return first_indexes(tuple(map(leaf.identity, leaf.values)) for leaf in self.leaves)

    # Each check first looks at all models in one call, since there may be thousands. Only after a
    # fault does it go through them to find the odd one.

    def _walk(self, values: Sequence[Any], path: str) -> _Build:
        family = _family(type(values[0]))
        if len(set(map(type, values))) > 1:
            self._check_families(values, path)
        if family == "array":
            return self._add(self._array_leaf(values, path))
        if isinstance(family, Adapter):
            self._check_shapes(values, path)
            return self._add(_TensorLeaf(path, values, family))
        if family == "number":
            return self._add(_NumberLeaf(path, values))
        if family == "mapping" and not _is_librarys_mapping(values):
            return self._mapping(values, path)
        if family == "sequence":
            return self._sequence(values, path)
        if values[0] is None or isinstance(values[0], str | bytes):
            return self._constant(values, path)
        return self._composite(values, path)

    def _children(self, rows: Sequence[Iterable[Any]], paths: list[str]) -> list[_Build]:
        """Walk the items of a container. `rows` has them for each model, in one order."""
        width = len(paths)
        items = list(itertools.chain.from_iterable(rows))
        columns = [items[index::width] for index in range(width)]
        if not are_plain_and_alike(items, width):
            return list(map(self._walk, columns, paths))
        # The usual case, which for small arrays must cost less than a visit to each.
        start = len(self.leaves)
        self.leaves += map(_PlainLeaf, paths, columns)
        return list(map(itemgetter, range(start, start + width)))

    def _add(self, leaf: Leaf) -> _Build:
        self.leaves.append(leaf)
        return itemgetter(len(self.leaves) - 1)

    def _array_leaf(self, arrays: Sequence[Any], path: str) -> Leaf:
        self._check_shapes(arrays, path)
        if bits_of(arrays[0].dtype):
            return _NarrowLeaf(path, arrays)
        if arrays[0].dtype.kind not in _NUMBERS:
            raise TypeError(f"fedavg cannot average {path}, whose dtype is {arrays[0].dtype}.")
        if set(map(type, arrays)) == {np.ndarray}:
            return _PlainLeaf(path, arrays)
        if any(hasattr(array, "mask") and array.mask.any() for array in arrays):
            raise ValueError(f"{path} has masked values. Choose what they count as, with filled().")
        return Leaf(path, arrays)

    def _mapping(self, mappings: Sequence[Mapping[Any, Any]], path: str) -> _Build:
        first = mappings[0]
        keys = list(first)
        rows = []
        for position, mapping in zip(self._positions, mappings, strict=True):
            if list(mapping) == keys:
                rows.append(mapping.values())
            elif mapping.keys() == first.keys():
                rows.append({key: mapping[key] for key in keys}.values())
            else:
                odd = next(key for key in (*first, *mapping) if (key in first) != (key in mapping))
                verb = "lacks" if odd in first else "has"
                raise BadModel(position, f" {verb} {path}[{odd!r}], unlike ", 0, ".")
        builds = self._children(rows, [f"{path}[{key!r}]" for key in keys])

        def build(finished: list[Any]) -> Any:
            # A copy keeps a subclass's attributes, such as a state_dict's version numbers.
            result: Any = copy.copy(first) if isinstance(first, dict) else {}
            for key, build_item in zip(keys, builds, strict=True):
                result[key] = build_item(finished)
            return result

        return build

    def _sequence(self, sequences: Sequence[Sequence[Any]], path: str) -> _Build:
        first = sequences[0]
        if len(set(map(len, sequences))) > 1:
            position, odd = self._first_unlike(sequences, len)
            raise _unlike(f"{path} has {len(odd)} items", position, str(len(first)))
        builds = self._children(sequences, [f"{path}[{index}]" for index in range(len(first))])
        kind: Any = type(first)
        make = getattr(kind, "_make", kind)  # a named tuple's constructor takes no list
        return lambda finished: make([build_item(finished) for build_item in builds])

    def _constant(self, values: Sequence[Any], path: str) -> _Build:
        first = values[0]
        for position, value in zip(self._positions, values, strict=True):
            if value != first:
                raise BadModel(f"{path} is no number, and differs in ", 0, " and ", position, ".")
        return lambda finished: first

    def _composite(self, models: Sequence[Any], path: str) -> _Build:
        """A library's own kind of model, such as a module with its parameters and buffers."""
        if (found := _taken_apart(models[0])) is None:
            raise TypeError(
                f"fedavg cannot average {path}, a {type(models[0]).__name__}. Give it arrays, "
                "tensors, models of torch, Flax or Keras, or lists or dicts of those."
            )
        adapter, parts = found
        named = [parts.named]
        for position, model in zip(self._positions[1:], models[1:], strict=True):
            if (others := adapter.take_apart(model)) is None:
                raise _unlike_in_type(path, model, position, models[0])
            named.append(others.named)
        build_parts = self._mapping(named, path)
        return lambda finished: parts.put_together(build_parts(finished))

    def _check_families(self, values: Sequence[Any], path: str) -> None:
        if len({_family(type(value)) for value in values}) > 1:
            position, odd = self._first_unlike(values, lambda value: _family(type(value)))
            raise _unlike_in_type(path, odd, position, values[0])

    def _check_shapes(self, values: Sequence[Any], path: str) -> None:
        first = values[0]
        same_shapes = list(map(_shape_of, values)).count(first.shape)
        same_dtypes = list(map(_dtype_of, values)).count(first.dtype)
        if not same_shapes == same_dtypes == len(values):
            position, odd = self._first_unlike(values, attrgetter("shape", "dtype"))
            found = f"{path} has shape {tuple(odd.shape)} and dtype {odd.dtype}"
            raise _unlike(found, position, f"{tuple(first.shape)} and {first.dtype}")

    def _first_unlike(
        self, values: Sequence[Any], trait: Callable[[Any], object]
    ) -> tuple[int, Any]:
        numbered = zip(self._positions, values, strict=True)
        return next(each for each in numbered if trait(each[1]) != trait(values[0]))


def first_indexes(keys: Iterable[Hashable]) -> list[int]:
    """For each key, the index at which it first occurs."""
    first: dict[Hashable, int] = {}
    return [first.setdefault(key, index) for index, key in enumerate(keys)]


def are_plain_and_alike(items: list[Any], width: int) -> bool:
    """Whether all are NumPy arrays of numbers, whose shapes and dtypes repeat after `width`."""
    if set(map(type, items)) != {np.ndarray}:
        return False
    shapes = list(map(_shape_of, items))
    dtypes = list(map(_dtype_of, items))
    are_alike = shapes[width:] == shapes[:-width] and dtypes[width:] == dtypes[:-width]
    return are_alike and all(map(_is_plain_number, set(dtypes[:width])))


def _is_plain_number(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in _NUMBERS and not bits_of(dtype)


@per_type
def _family(kind: type) -> str | Adapter:
    """Values can be combined only within a family. Each library's tensors are one."""
    if issubclass(kind, np.ndarray | np.generic):
        return "array"
    if adapter := tensor_adapter(kind):
        return adapter
    if issubclass(kind, Mapping):
        return "mapping"
    if issubclass(kind, list | tuple):
        return "sequence"
    return "number" if issubclass(kind, Real) else "other"


def _is_librarys_mapping(mappings: Sequence[Any]) -> bool:
    """Whether an adapter can build one of their class, such as Flax's `FrozenDict`."""
    first = mappings[0]
    if isinstance(first, dict) or len(set(map(type, mappings))) > 1:
        return False
    return _taken_apart(first) is not None


def _taken_apart(model: Any) -> tuple[Adapter, Parts] | None:
    # Every library is asked, since one may know a class that derives from none of its own.
    for adapter in (*libraries.of_type(type(model)), *libraries.in_use()):
        if parts := adapter.take_apart(model):
            return adapter, parts
    return None


def _unlike(odd: str, position: int, usual: str) -> BadModel:
    return BadModel(f"{odd} in ", position, f", but {usual} in ", 0, ".")


def _unlike_in_type(path: str, odd: Any, position: int, usual: Any) -> BadModel:
    return _unlike(f"{path} is a {type(odd).__name__}", position, f"a {type(usual).__name__}")
