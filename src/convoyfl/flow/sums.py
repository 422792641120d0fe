"""Weighted sums of arrays in double precision, a block at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convoyfl.codec import mapped

_BLOCK = 1 << 15  # elements summed at a time: the wide sum then stays in the processor's cache
_TINY = 256
_BATCH_BYTES = 16 << 20  # of inputs in memory at once, so the number of inputs does not matter

Array = NDArray[Any]


class Bits(NamedTuple):
    """Converts an array that holds the bits of a float type that NumPy lacks."""

    widen: Callable[[Array], Array]
    narrow: Callable[[Array], Array]


def blend(shares: Array, arrays: list[Array], path: str, bits: Bits | None) -> Array:
    """The average of arrays that are all at hand. `shares` sum to at most one."""
    first = arrays[0]
    is_tiny = not bits and first.dtype.kind == "f" and 0 < first.size < _TINY
    if is_tiny and (average := _blend_tiny(shares, arrays)) is not None:
        return average
    flats = [array.reshape(-1) for array in arrays]
    wide = np.result_type(first.dtype, np.float64)
    result = np.empty(first.size, first.dtype)
    identical = _identical(flats)
    shares = np.ones(1) if identical else shares
    whole = shares.sum()
    span = max(_BATCH_BYTES // (len(flats) * first.itemsize) // _BLOCK, 1) * _BLOCK
    for start in range(0, first.size, _BLOCK):
        stop = start + _BLOCK
        blocks = [flat[start:stop] for flat in flats[: len(shares)]]
        numbers = [bits.widen(block) for block in blocks] if bits else blocks
        total = _weighted_sum(numbers, shares, wide)
        total /= whole
        if not np.isfinite(total).all():
            for index, block in enumerate(numbers):
                _require_finite(block, path, index)
            raise ValueError(f"The average of {path} overflows.")
        if identical:
            total = blocks[0]
        elif bits:
            total = bits.narrow(total)
        elif first.dtype.kind in "biu":
            total = _rounded(total, blocks[0], (np.array(blocks) == blocks[0]).all(axis=0))
        result[start:stop] = total
        if stop % span == 0 or stop >= first.size:
            for flat in flats:
                mapped.release(flat[(stop - 1) // span * span : stop])
    return result.reshape(first.shape)


def _blend_tiny(shares: Array, arrays: list[Array]) -> Array | None:
    """Here the calls cost more than the sums. None leaves an input's fault to be named."""
    first, same = arrays[0], arrays[0].tobytes()
    terms = np.array(arrays, np.promote_types(first.dtype, np.float64)).reshape(len(arrays), -1)
    if not np.isfinite(terms).all():
        return None
    if all(array.tobytes() == same for array in arrays):
        return first.copy()
    terms *= shares[:, None]
    total: Array = terms.sum(axis=0) / shares.sum()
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


def _weighted_sum(blocks: list[Array], shares: Array, wide: Any) -> Array:
    """Sums in input order without BLAS, so the bits do not depend on the machine."""
    with np.errstate(invalid="ignore", over="ignore"):
        total = np.zeros(len(blocks[0]), wide)
        rows = max(_BLOCK // max(len(total), 1), 1)
        if rows < 4:
            term = np.empty_like(total)
            for block, share in zip(blocks, shares, strict=True):
                term[:] = block
                term *= share
                total += term
            return total
        for start in range(0, len(blocks), rows):
            terms = np.array(blocks[start : start + rows], wide)
            terms *= shares[start : start + rows, None]
            total += terms.sum(axis=0)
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
