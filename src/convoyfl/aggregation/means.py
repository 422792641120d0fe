"""Feeds arrays to `WeightedSum` in pieces that suit their size and the way in which they come.

    arrays                  piece                       why
    small, all at hand      all of them, as a matrix    a call costs more than its arithmetic
    large, all at hand      a span for each thread      memory does not grow with the inputs
    one input at a time     a block                     a frozen block never needs a wide sum

What is the same in all inputs is copied and not computed, so it keeps its bits.
"""

import itertools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from convoyfl.aggregation.blame import BadModel
from convoyfl.aggregation.sums import WeightedSum, wide_dtype
from convoyfl.aggregation.trees import Leaf
from convoyfl.codec import mapped
from convoyfl.codec.adapter import Array, Bits

# All are numbers of elements.
_BLOCK = 1 << 15  # its wide sum stays in the processor's cache
_SPAN = 1 << 18  # a thread's work at a time
_SMALL = 1024  # arrays are small if they have no more than this on average
_MATRIX = 1 << 21  # the most that all inputs together may have, to be stacked

_MOST_THREADS = 4


def _quietly() -> np.errstate:
    """NaN and overflow are found in the mean, and raised with the input's name."""
    return np.errstate(invalid="ignore", over="ignore")


class Mean:
    """Averages arrays that are all at hand. `shares` are their weights, and sum to at most one.

    Close it afterwards: no thread may outlive an average, since the next step may fork.
    """

    def __init__(self, shares: list[float]) -> None:
        self._shares = np.array(shares)
        self._whole = self._shares.sum()
        self._are_equal = min(shares) == max(shares)
        self._threads: ThreadPoolExecutor | None = None

    def close(self) -> None:
        if self._threads:
            self._threads.shutdown(cancel_futures=True)

    def of(self, leaf: Leaf) -> Array:
        """Raises `BadModel` for an input with NaN or infinity."""
        arrays = leaf.arrays()
        if not leaf.bits and (means := self.of_small(arrays)):
            return means[0]
        flats = [array.reshape(-1) for array in arrays]
        is_frozen = _are_identical(flats)
        mean = np.empty(arrays[0].shape, arrays[0].dtype)
        flat_mean = mean.reshape(-1)

        def fill(start: int) -> None:
            span = slice(start, start + _SPAN)
            if is_frozen:
                flat_mean[span] = flats[0][span]
                _require_finite(flat_mean[span], leaf.bits, leaf.path, 0)
                _release_around(flats[0], span)
            else:
                self._write_span(leaf, flats, span, flat_mean[span])

        starts = range(0, mean.size, _SPAN)
        if len(starts) > 1:
            count = min(os.cpu_count() or 1, _MOST_THREADS)
            self._threads = self._threads or ThreadPoolExecutor(count)
            list(self._threads.map(fill, starts))
        elif starts:
            fill(0)
        return mean

    def of_small(self, arrays: Sequence[Array]) -> list[Array] | None:
        """The means of alike inputs, whose arrays follow each other, if all are small floats.

        None leaves other arrays, and an input's fault, to be dealt with one leaf at a time.
        """
        firsts = arrays[: len(arrays) // len(self._shares)]
        dtype = firsts[0].dtype
        sizes = [first.size for first in firsts]
        size = sum(sizes)
        if size > _SMALL * len(firsts) or size * len(self._shares) > _MATRIX:
            return None
        if dtype.char not in "efd" or not dtype.isnative:
            return None
        if [first.dtype for first in firsts].count(dtype) < len(firsts):
            return None
        rows = np.concatenate(arrays, axis=None).reshape(len(self._shares), size)
        total = WeightedSum(rows[0], keeps_agreed=True)
        means = np.empty(size, dtype)
        with _quietly():
            total.add(rows, self._shares[:, None])
            if not total.write_mean(self._whole, means):
                return None
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [
            means[start:end].reshape(first.shape).copy()
            for (start, end), first in zip(bounds, firsts, strict=True)
        ]

    def _write_span(self, leaf: Leaf, flats: list[Array], span: slice, out: Array) -> None:
        first = flats[0][span]
        if first.dtype.kind in "biu":
            first = first.copy()  # the sum reads it again and again, which would keep it mapped
        room = np.empty(out.size, wide_dtype(out))
        # Equal weights need no multiplying, except for doubles, whose sum could overflow.
        is_unweighted = self._are_equal and out.dtype != room.dtype
        total = WeightedSum(first, leaf.bits)
        with _quietly():
            for flat, share in zip(flats, self._shares, strict=True):
                total.add(flat[span], None if is_unweighted else share, room)
                _release_around(flat, span)
            is_finite = total.write_mean(len(flats) if is_unweighted else self._whole, out)
        if not is_finite:
            for position, flat in enumerate(flats):
                _require_finite(flat[span], leaf.bits, leaf.path, position)
            raise _overflow(leaf.path)


class RunningMean:
    """Averages the arrays at one leaf as they come, one input at a time, starting with `first`."""

    def __init__(self, first: Array, path: str, bits: Bits | None) -> None:
        self._shape = first.shape
        self._path = path
        self._bits = bits
        self._first = first.flatten()  # a copy: a generator may fill one model again and again
        self._sums: dict[int, WeightedSum] = {}  # for the blocks that differ, by their start
        self._weight = 0.0

    def add(self, array: Array, weight: float, position: int) -> None:
        """Raises `BadModel` if the array has NaN or infinity."""
        flat = array.reshape(-1)
        for start in range(0, flat.size, _BLOCK):
            block = flat[start : start + _BLOCK]
            _require_finite(block, self._bits, self._path, position)
            if start not in self._sums:
                first = self._first[start : start + _BLOCK]
                if block.tobytes() == first.tobytes():
                    continue
                # All inputs so far had the first one's block, so it has all their weight.
                self._sums[start] = WeightedSum(first, self._bits)
                self._sums[start].add(first, self._weight)
            self._sums[start].add(block, weight)
        self._weight += weight
        mapped.release(flat)

    def finish(self) -> Array:
        with _quietly():
            for start, total in self._sums.items():
                if not total.write_mean(self._weight, self._first[start : start + _BLOCK]):
                    raise _overflow(self._path)
        return self._first.reshape(self._shape)


def _release_around(flat: Array, span: slice) -> None:
    """Give back the pages of a mapped input. Reading one may have mapped up to 2 MiB around it."""
    margin = (2 << 20) // flat.itemsize
    mapped.release(flat[max(span.start - margin, 0) : span.stop + margin])


def _are_identical(flats: list[Array]) -> bool:
    """Trained arrays differ at once, and frozen ones mostly come from one file. Both are quick."""
    first = flats[0]
    head = first[:16].tobytes()
    if any(flat[:16].tobytes() != head for flat in flats):
        return False
    origin = mapped.origin(first)
    blocks = [slice(start, start + _BLOCK) for start in range(0, first.size, _BLOCK)]
    for flat in flats[1:]:
        if origin and mapped.origin(flat) == origin:
            continue
        is_same = all(flat[block].tobytes() == first[block].tobytes() for block in blocks)
        mapped.release(flat)
        if not is_same:
            return False
    return True


def _require_finite(block: Array, bits: Bits | None, path: str, position: int) -> None:
    numbers = bits.widen(block) if bits else block
    if not np.isfinite(numbers).all():
        what = "NaN" if np.isnan(numbers).any() else "infinity"
        raise BadModel(f"{path} holds {what} in ", position, ", so it cannot be averaged.")


def _overflow(path: str) -> ValueError:
    return ValueError(f"The average of {path} overflows.")
