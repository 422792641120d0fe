"""Weighted sums of arrays in double precision, a block at a time."""

import itertools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convoyfl.aggregation.blame import BadModel
from convoyfl.codec import mapped

_BLOCK = 1 << 15  # elements summed at a time: the wide sum then stays in the processor's cache
_SMALL = 1024  # elements in an array, on average
_MANY = 1 << 21  # elements of all inputs together
_SPAN = 1 << 18  # elements for a thread at a time

Array = NDArray[Any]


class Bits(NamedTuple):
    """Converts an array that holds the bits of a float type that NumPy lacks."""

    widen: Callable[[Array], Array]
    narrow: Callable[[Array], Array]


class Blender:
    """Averages arrays that are all at hand. `shares` sum to at most one."""

    def __init__(self, shares: list[float]) -> None:
        self._shares = np.array(shares)
        self._whole = self._shares.sum()
        self._are_equal = min(shares) == max(shares)
        self._threads: ThreadPoolExecutor | None = None

    def close(self) -> None:
        """No thread outlives an average, since the next step may fork."""
        if self._threads:
            self._threads.shutdown(cancel_futures=True)

    def __call__(self, arrays: list[Array], path: str, bits: Bits | None) -> Array:
        first = arrays[0]
        if not bits and (small := self.many(arrays, [first.shape])):
            return small[0]
        flats = [array.reshape(-1) for array in arrays]
        average, identical = np.empty(first.shape, first.dtype), _identical(flats)
        result = average.reshape(-1)

        def fill(start: int) -> None:
            part = slice(start, start + _SPAN)
            if identical:
                result[part] = block = flats[0][part]
                _require_finite(bits.widen(block) if bits else block, path, 0)
                _release_around(flats[0], part)
            else:
                result[part] = self._span(flats, part, path, bits)

        starts = range(0, first.size, _SPAN)
        if len(starts) > 1:
            self._threads = self._threads or ThreadPoolExecutor(min(os.cpu_count() or 1, 4))
            list(self._threads.map(fill, starts))
        elif starts:
            fill(0)
        return average

    def _span(self, flats: list[Array], part: slice, path: str, bits: Bits | None) -> Array:
        """Sums in input order without BLAS, so the bits do not depend on the machine."""
        first = flats[0][part]
        wide = np.result_type(first.dtype, np.float64)
        # Doubles need their shares even so, or their sum could overflow.
        plain = self._are_equal and first.dtype != wide
        agreed = np.ones(first.size, bool) if first.dtype.kind in "biu" and not bits else None
        first = first if agreed is None else first.copy()
        total = term = np.empty(first.size, wide)
        with np.errstate(invalid="ignore", over="ignore"):
            for index, flat in enumerate(flats):
                term[:] = bits.widen(flat[part]) if bits else flat[part]
                if not plain:
                    term *= self._shares[index]
                if index:
                    total += term
                else:
                    term = np.empty_like(total)
                if agreed is not None:
                    agreed &= flat[part] == first
                _release_around(flat, part)
            total /= len(flats) if plain else self._whole
        if not np.isfinite(total).all():
            for index, flat in enumerate(flats):
                _require_finite(bits.widen(flat[part]) if bits else flat[part], path, index)
            raise ValueError(f"The average of {path} overflows.")
        if bits:
            return bits.narrow(total)
        return total if agreed is None else _rounded(total, first, agreed)

    def many(self, arrays: list[Array], shapes: list[tuple[int, ...]]) -> list[Array] | None:
        """The averages of small float arrays, in one go. `arrays` has `shapes` for each input.

        None leaves other arrays, and an input's fault, to be dealt with one array at a time.
        """
        dtype, sizes = arrays[0].dtype, list(map(math.prod, shapes))
        if dtype.char not in "efd" or not dtype.isnative or sum(sizes) > _SMALL * len(sizes):
            return None
        if sum(sizes) * len(self._shares) > _MANY or any(each.dtype != dtype for each in arrays):
            return None
        rows = np.concatenate(arrays, axis=None).reshape(len(self._shares), sum(sizes))
        if not np.isfinite(rows).all():
            return None
        total = (np.add.reduce(rows * self._shares[:, None]) / self._whole).astype(dtype)
        bits = rows.view(f"u{dtype.itemsize}")
        np.copyto(total, rows[0], where=(bits == bits[0]).all(axis=0))
        ends = list(itertools.accumulate(sizes, initial=0))
        return [
            total[a:b].reshape(shape).copy()
            for a, b, shape in zip(ends, ends[1:], shapes, strict=False)
        ]


class RunningSum:
    """The average of arrays that come one at a time. A frozen tensor never gets a wide sum."""

    def __init__(self, first: Array, path: str, bits: Bits | None) -> None:
        self._shape, self._path, self._bits = first.shape, path, bits
        self._first = first.flatten()  # a copy: a generator may fill one model again and again
        self._wide = np.result_type(first.dtype, np.float64)
        self._totals: dict[int, Array] = {}
        self._agreed = np.ones(first.size, bool) if first.dtype.kind in "biu" and not bits else None
        self._weight = 0.0

    def add(self, array: Array, weight: float, index: int) -> None:
        flat = array.reshape(-1)
        for start in range(0, flat.size, _BLOCK):
            block, first = flat[start : start + _BLOCK], self._first[start : start + _BLOCK]
            _require_finite(numbers := self._widen(block), self._path, index)
            if start not in self._totals:
                if block.tobytes() == first.tobytes():
                    continue
                self._totals[start] = self._widen(first) * self._weight
            self._totals[start] += numbers * weight
            if self._agreed is not None:
                self._agreed[start : start + _BLOCK] &= block == first
        self._weight += weight
        mapped.release(flat)

    def finish(self) -> Array:
        for start, total in self._totals.items():
            part = slice(start, start + _BLOCK)
            total /= self._weight
            if not np.isfinite(total).all():
                raise ValueError(f"The average of {self._path} overflows.")
            if self._agreed is not None:
                total = _rounded(total, self._first[part], self._agreed[part])
            self._first[part] = self._bits.narrow(total) if self._bits else total
        return self._first.reshape(self._shape)

    def _widen(self, block: Array) -> Array:
        return self._bits.widen(block) if self._bits else block.astype(self._wide)


def _rounded(total: Array, first: Array, agreed: Array) -> Array:
    """A double cannot hold every 64-bit integer, so what all inputs agree on is copied."""
    if first.itemsize == 8:  # the largest of them rounds up to a double that would wrap around
        total = np.minimum(total, np.nextafter(float(np.iinfo(first.dtype).max), 0))
    return np.where(agreed, first, np.rint(np.where(agreed, 0, total)).astype(first.dtype))


def _release_around(flat: Array, part: slice) -> None:
    """So memory does not grow with the inputs. One touch may map up to 2 MiB of a file."""
    margin = (2 << 20) // flat.itemsize
    mapped.release(flat[max(part.start - margin, 0) : part.stop + margin])


def _identical(flats: list[Array]) -> bool:
    first = flats[0]
    head = first[:16].tobytes()
    if any(flat[:16].tobytes() != head for flat in flats):
        return False
    source = mapped.origin(first)
    for flat in flats[1:]:
        if source and mapped.origin(flat) == source:
            continue
        steps = range(0, first.size, _BLOCK)
        same = all(flat[i : i + _BLOCK].tobytes() == first[i : i + _BLOCK].tobytes() for i in steps)
        mapped.release(flat)
        if not same:
            return False
    return True


def _require_finite(block: Array, path: str, index: int) -> None:
    if not np.isfinite(block).all():
        what = "NaN" if np.isnan(block).any() else "infinity"
        raise BadModel(f"{path} holds {what} in ", index, ", so it cannot be averaged.")
