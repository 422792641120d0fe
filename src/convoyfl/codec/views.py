"""Tells whether an array or tensor looks into the memory of private data.

A slice is another object than its array, but sending it sends the array's own rows. A model's
weights are the exception: `state_dict()` gives views of them, and handing those on is the point.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from convoyfl.codec import libraries
from convoyfl.codec.adapter import Adapter, Extent
from convoyfl.codec.classes import has_base, per_type
from convoyfl.codec.walk import walk


def extents_of(value: Any) -> Iterable[Extent]:
    """The memory that an array's, a tensor's or a table's own elements lie in."""
    if isinstance(value, np.ndarray):
        return [Extent("cpu", *byte_bounds(value))] if value.size else []
    adapter = _memory_adapter(type(value))
    return adapter.extents(value) if adapter else []


@per_type
def _memory_adapter(kind: type) -> Adapter | None:
    adapters = libraries.of_type(kind)
    return next((each for each in adapters if has_base(kind, *each.tensors, *each.tables)), None)


def how_to_copy(value: Any, usual: str = "its copy() or clone()") -> str:
    """Names a copy of the value that has memory of its own."""
    adapter = _memory_adapter(type(value))
    return (adapter and adapter.how_to_copy) or usual


@per_type
def has_memory(kind: type) -> bool:
    return issubclass(kind, np.ndarray) or _memory_adapter(kind) is not None


def _weights_adapters(kind: type) -> list[Adapter]:
    adapters = libraries.of_type(kind)
    return [each for each in adapters if has_base(kind, *each.models, *each.optimizers)]


@per_type
def has_weights(kind: type) -> bool:
    return kind is OrderedDict or bool(_weights_adapters(kind))


def weights_of(model: Any) -> Iterable[Any]:
    """Every object in what a model or an optimizer has learnt."""
    if type(model) is OrderedDict:  # a `state_dict()`, perhaps of a model that is not private
        return model.values() if hasattr(model, "_metadata") else ()
    adapters = _weights_adapters(type(model))
    return walk([each for adapter in adapters for each in adapter.weights(model)])


class Extents:
    """Some private memory, sorted for look-up."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._sorted = sorted(extent for value in values for extent in extents_of(value))
        # For each position, the furthest end so far, so that a search knows when to stop.
        self._reach = list(accumulate(((each.device, each.end) for each in self._sorted), max))

    def overlapping(self, extent: Extent) -> Iterator[Extent]:
        """Those that share an address with this one."""
        at = bisect_left(self._sorted, (extent.device, extent.end)) - 1
        while at >= 0 and self._reach[at] > (extent.device, extent.start):
            if self._sorted[at].end > extent.start:
                yield self._sorted[at]
            at -= 1


class PrivateMemory:
    """The memory of a node's private attributes, as it is at one hand-over.

    `models` are the private objects that may have weights. Those may be viewed, unless they lie in
    a data set.
    """

    def __init__(self) -> None:
        self.models: list[Any] = []
        self._loose: list[tuple[str, Extents]] = []
        self._in_data_sets: list[tuple[str, Extents]] = []
        self._weights: Extents | None = None

    def __bool__(self) -> bool:
        return bool(self._loose or self._in_data_sets)

    def add(self, name: str, extents: Extents, is_data_set: bool) -> None:
        (self._in_data_sets if is_data_set else self._loose).append((name, extents))

    def owner(self, value: Any) -> str | None:
        """The private attribute whose data this is a view of, if any."""
        for extent in extents_of(value):
            for name, extents in self._in_data_sets:
                if any(extents.overlapping(extent)):
                    return name
            for name, extents in self._loose:
                if not all(map(self._is_weights, extents.overlapping(extent))):
                    return name
        return None

    def _is_weights(self, private: Extent) -> bool:
        if self._weights is None:  # found late, since most hand-overs have no view at all
            self._weights = Extents(each for model in self.models for each in weights_of(model))
        return any(map(private.lies_in, self._weights.overlapping(private)))
