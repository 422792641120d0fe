"""Weighted sums of arrays in double precision, a block at a time."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convoyfl.codec import mapped

_BLOCK = 1 << 15  # elements summed at a time: the wide sum then stays in the processor's cache
_TINY = 256
_BATCH_BYTES = 4 << 20  # of inputs in memory for a thread, so the number of inputs does not matter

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
        is_tiny = not bits and first.dtype.kind == "f" and 0 < first.size < _TINY
        if is_tiny and (average := self._tiny(arrays)) is not None:
            return average
        flats = [array.reshape(-1) for array in arrays]
        result, identical = np.empty(first.size, first.dtype), _identical(flats)
        blocks = max(_BATCH_BYTES // (len(flats) * first.itemsize * _BLOCK), 1)
        span, step = blocks * _BLOCK, min(blocks, 4) * _BLOCK

        def fill(start: int) -> None:
            stop = min(start + span, first.size)
            for at in range(start, stop, step):
                part = slice(at, min(at + step, stop))
                if identical:
                    result[part] = block = flats[0][part]
                    _require_finite(bits.widen(block) if bits else block, path, 0)
                else:
                    result[part] = self._block([flat[part] for flat in flats], path, bits)
            for flat in flats:
                mapped.release(flat[start:stop])

        starts = range(0, first.size, span)
        if len(starts) > 1:
            self._threads = self._threads or ThreadPoolExecutor(min(os.cpu_count() or 1, 4))
            list(self._threads.map(fill, starts))
        else:
            fill(0)
        return result.reshape(first.shape)

    def _block(self, blocks: list[Array], path: str, bits: Bits | None) -> Array:
        numbers = [bits.widen(block) for block in blocks] if bits else blocks
        wide = np.result_type(blocks[0].dtype, np.float64)
        # Doubles need their shares even so, or their sum could overflow.
        plain = self._are_equal and blocks[0].dtype != wide
        with np.errstate(invalid="ignore", over="ignore"):
            total = _sum(numbers, None if plain else self._shares, wide)
            total /= len(blocks) if plain else self._whole
        if not np.isfinite(total).all():
            for index, block in enumerate(numbers):
                _require_finite(block, path, index)
            raise ValueError(f"The average of {path} overflows.")
        if bits:
            return bits.narrow(total)
        if blocks[0].dtype.kind in "biu":
            return _rounded(total, blocks[0], (np.array(blocks) == blocks[0]).all(axis=0))
        return total

    def _tiny(self, arrays: list[Array]) -> Array | None:
        """Here the calls cost more than the sums. None leaves an input's fault to be named."""
        first, same = arrays[0], arrays[0].tobytes()
        terms = np.array(arrays, np.promote_types(first.dtype, np.float64))
        if np.count_nonzero(np.isfinite(terms)) < terms.size:
            return None
        if all(array.tobytes() == same for array in arrays):
            return first.copy()
        terms = terms.reshape(len(arrays), -1) * self._shares[:, None]
        total: Array = np.add.reduce(terms) / self._whole
        return total.astype(first.dtype).reshape(first.shape)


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
    return np.where(agreed, first, np.rint(np.where(agreed, 0, total)).astype(first.dtype))


def _sum(blocks: list[Array], shares: Array | None, wide: Any) -> Array:
    """Sums in input order without BLAS, so the bits do not depend on the machine."""
    rows = _BLOCK // len(blocks[0])  # short blocks are stacked, to spare calls
    total = None
    for start in range(0, len(blocks), rows if rows >= 4 else 1):
        if rows >= 4:
            terms = np.array(blocks[start : start + rows], wide)
            if shares is not None:
                terms *= shares[start : start + rows, None]
            term = terms.sum(axis=0)
        else:
            term = blocks[start].astype(wide)
            if shares is not None:
                term *= shares[start]
        total = term if total is None else np.add(total, term, out=total)
    assert total is not None
    return total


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
        raise ValueError(f"{path} holds {what} in input {index}, so it cannot be averaged.")
