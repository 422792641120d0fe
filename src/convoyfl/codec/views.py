"""Tells whether an array or tensor looks into the memory of private data.

A slice is another object than its array, but sending it sends the array's own rows. A model's
weights are the exception: `state_dict()` gives views of them, and handing those on is the point.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from convoyfl.codec.walk import has_base, is_optimizer_type, is_tensor_type, per_type, walk


class Extent(NamedTuple):
    device: str
    start: int
    end: int

    def lies_in(self, other: "Extent") -> bool:
        return self.device == other.device and other.start <= self.start and self.end <= other.end


def extents_of(value: Any) -> Iterator[Extent]:
    """The memory that an array's, a tensor's or a data frame's own elements lie in."""
    if isinstance(value, np.ndarray):
        if value.size:
            yield Extent("cpu", *byte_bounds(value))
    elif is_tensor_type(type(value)):
        yield from _tensor_extent(value)
    elif _is_frame(type(value)):  # without its index, which all that is computed from it shares
        for block in value._mgr.blocks:
            # Arrow's copies share memory too, so for text this record of a block's views tells.
            if hasattr(block.values, "_pa_array") and getattr(block, "refs", None) is not None:
                yield Extent("pandas", id(block.refs), id(block.refs) + 1)
            holders = (getattr(block.values, name, None) for name in ("_ndarray", "_data"))
            yield from extents_of(next((h for h in holders if h is not None), block.values))


def _tensor_extent(tensor: Any) -> Iterator[Extent]:
    try:
        start, sizes, strides = tensor.data_ptr(), tensor.size(), tensor.stride()
    except (RuntimeError, ValueError):  # sparse, or not made yet
        return
    if start and all(sizes):
        last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        yield Extent(str(tensor.device), start, start + (last + 1) * tensor.element_size())


@per_type
def _is_frame(kind: type) -> bool:
    return has_base(kind, "pandas.core.generic.NDFrame")


@per_type
def has_memory(kind: type) -> bool:
    return issubclass(kind, np.ndarray) or is_tensor_type(kind) or _is_frame(kind)


@per_type
def has_weights(kind: type) -> bool:
    models = "torch.nn.modules.module.Module", "sklearn.base.BaseEstimator"
    is_model = has_base(kind, *models, "torch.nn.parameter.Parameter")
    return is_model or is_optimizer_type(kind) or kind is OrderedDict


def _weights_of(model: Any) -> Iterable[Any]:
    if is_tensor_type(type(model)):
        return [model]
    if is_optimizer_type(type(model)):
        return walk(list(model.state.values()))
    if type(model) is OrderedDict:  # a `state_dict()`, perhaps of a model that is not private
        return model.values() if hasattr(model, "_metadata") else ()
    # Not all that an estimator keeps: some keep their training rows.
    names = ("_parameters", "_buffers", "coef", "intercept", "cluster_centers", "components")
    return walk([value for name, value in vars(model).items() if name.startswith(names)])


class Extents:
    """Some private memory, sorted for look-up."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._sorted = sorted(extent for value in values for extent in extents_of(value))
        # For each position, the furthest end so far, so that a search knows when to stop.
        self._reach = list(accumulate(((each.device, each.end) for each in self._sorted), max))

    def overlapping(self, extent: Extent) -> Iterator[Extent]:
        at = bisect_left(self._sorted, (extent.device, extent.end)) - 1
        while at >= 0 and self._reach[at] > (extent.device, extent.start):
            if self._sorted[at].end > extent.start:
                yield self._sorted[at]
            at -= 1


class PrivateMemory:
    """That of one hand-over. `models` are the private objects that may have weights."""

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
        if self._weights is None:  # only now, since most hand-overs have no view at all
            self._weights = Extents(each for model in self.models for each in _weights_of(model))
        return any(map(private.lies_in, self._weights.overlapping(private)))
