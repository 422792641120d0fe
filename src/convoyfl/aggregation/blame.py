"""Names the site behind a model that `fedavg` cannot average.

`fedavg` knows its models only by position, which says nothing once a site is absent or the list is
sorted. So after a fault, and only then, a model is traced to the one item of the running join's
`inputs` that holds its numbers. A model that cannot be traced for certain keeps its position.
"""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from convoyfl.aggregation.narrow import bits_of
from convoyfl.codec.adapter import Array
from convoyfl.codec.views import extents_of
from convoyfl.codec.walk import is_mutable_type, parts_of, tensor_adapter, walk

# The results that the running join was given. `flow.sides` sets it around each step.
join_inputs: ContextVar[Sequence[Any]] = ContextVar("join_inputs", default=())


class BadModel(ValueError):
    """A fault in one of `fedavg`'s inputs. Each whole number among the pieces is a position."""

    def __init__(self, *pieces: str | int) -> None:
        self.pieces = pieces
        super().__init__(self.worded({}))

    @property
    def positions(self) -> list[int]:
        return [piece for piece in self.pieces if isinstance(piece, int)]

    def worded(self, sites: Mapping[int, str]) -> str:
        """The message, with each position that is in `sites` replaced by its site's name."""

        def name(position: int) -> str:
            return f"site {sites[position]!r}" if position in sites else f"input {position}"

        text = "".join(name(each) if isinstance(each, int) else each for each in self.pieces)
        return text[0].upper() + text[1:] if isinstance(self.pieces[0], int) else text


def with_site_names(
    fault: BadModel, models: Mapping[int, Any], weights: Sequence[Any] = ()
) -> ValueError:
    """The error to raise. `models` has those that are still at hand, by position."""
    results = list(join_inputs.get())
    sites = {}
    for position in fault.positions:
        site = None
        if position in models:
            site = _owner(models[position], results) or _copied_from(models[position], results)
        for column in models, dict(enumerate(weights)):
            site = site or _by_attribute(column, position, results)
        if site:
            sites[position] = site
    return ValueError(fault.worded(sites))


def is_same_memory(first: Any, second: Any) -> bool:
    """Whether two models are one set of arrays, as when a generator fills it again and again."""
    return set(map(_address, _numbers_in(first))) == set(map(_address, _numbers_in(second)))


def _owner(model: Any, results: list[Any]) -> str | None:
    """The one site from which all of a model's numbers that can be traced have come."""
    leaves = list(_numbers_in(model))
    owners: set[str] = set()
    # First by address, which is certain. What that leaves may be a copy.
    for mark in _address, _contents:
        if not leaves or not results:
            break
        holders = _holders(results, mark)
        found = [(leaf, holders.get(mark(leaf), set())) for leaf in leaves]
        owners |= {site for _, sites in found if len(sites) == 1 for site in sites}
        leaves = [leaf for leaf, sites in found if not sites]
    # A NaN that no site holds was made in the join, whoever the rest came from.
    if any(not np.isfinite(_as_array(leaf)).all() for leaf in leaves):
        return None
    if not owners and is_mutable_type(type(model)):
        # It has no numbers to go by, but may itself be an object that a site sent.
        owners = {each.input for each in results if any(model is part for part in walk(vars(each)))}
    return owners.pop() if len(owners) == 1 else None


def _copied_from(model: Any, results: list[Any]) -> str | None:
    """For a copy of a diverged model, whose arrays of NaN say nothing one by one.

    It is traced to the one site that holds the equal of every array in it. A lone array is not,
    since the join may have made a NaN that looks like some site's.
    """
    digests = [_digest(leaf) for leaf in _numbers_in(model)]
    if len(digests) < 2:
        return None
    holders = _holders(results, _digest)
    owners = set.intersection(*(holders.get(each, set()) for each in digests))
    return owners.pop() if len(owners) == 1 else None


def _by_attribute(column: Mapping[int, Any], position: int, results: list[Any]) -> str | None:
    """For numbers that Python shares, such as -1: the list must be one attribute of every site."""
    if position not in column or len(column) != len(results):
        return None
    missing = object()
    for name in vars(results[0]):
        if all(vars(results[n]).get(name, missing) is value for n, value in column.items()):
            return str(results[position].input)
    return None


def _holders(results: list[Any], mark: Callable[[Any], Hashable]) -> dict[Hashable, set[str]]:
    """For each mark that some number has, the sites whose results hold such a number."""
    holders: dict[Hashable, set[str]] = {}
    for result in results:
        for leaf in _numbers_in(vars(result)):
            holders.setdefault(mark(leaf), set()).add(result.input)
    holders.pop(None, None)
    return holders


def _numbers_in(root: Any) -> Iterator[Any]:
    """The arrays, tensors and floats under an object."""
    for value in walk([root]):
        if isinstance(value, np.ndarray | np.number):
            if value.dtype.kind in "biufc" or bits_of(value.dtype):
                yield value
        elif adapter := tensor_adapter(type(value)):
            if adapter.is_dense(value):
                yield value
        else:
            yield from (part for part in parts_of(value) if type(part) is float)


def _address(leaf: Any) -> Hashable:
    """The same for a tensor, its `state_dict()` entry and its `numpy()`."""
    if isinstance(leaf, np.ndarray):
        return leaf.__array_interface__["data"][0] if leaf.size else None
    if tensor_adapter(type(leaf)):
        return next((extent.start for extent in extents_of(leaf)), None)
    is_everyones = any(leaf is each for each in (math.nan, math.inf, np.nan, np.inf))
    return None if is_everyones else ("object", id(leaf))


def _contents(leaf: Any) -> Hashable:
    """The same for a copy. None for numbers so plain that they may be equal by chance."""
    array = _as_array(leaf)
    finite = array[np.isfinite(array)]
    return _digest(array) if finite.size and (finite != finite[0]).any() else None


def _digest(leaf: Any) -> Hashable:
    """The same for equal numbers in an equal shape."""
    array = _as_array(leaf)
    canonical = np.where(np.isnan(array), np.nan, array)  # a NaN has many bit patterns
    return array.shape, hashlib.sha256(canonical.tobytes()).digest()


def _as_array(leaf: Any) -> Array:
    """In double precision, so that a copy in another dtype or library looks the same."""
    if adapter := tensor_adapter(type(leaf)):
        bits = adapter.bits(leaf)
        leaf = bits.widen(adapter.to_array(leaf)) if bits else adapter.to_array(leaf)
    array = np.atleast_1d(leaf)
    return array.astype(np.result_type(array.dtype, np.float64))
