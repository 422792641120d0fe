"""The one kernel of averaging: a weighted sum in double precision, and the mean that it gives.

Terms are added in the order of the inputs and without BLAS, so the result's bits depend neither on
the machine nor on its number of cores. `means` decides what to feed it, and in what pieces.
"""

import numpy as np

from convoyfl.codec.adapter import Array, Bits


def wide_dtype(array: Array) -> np.dtype[np.generic]:
    """Double precision, or more if the array has more. Complex numbers stay complex."""
    return np.result_type(array.dtype, np.float64)


class WeightedSum:
    """A sum of flat blocks of one length and dtype. `first` is the first input's block.

    An integer that all blocks agree on is copied into the mean, because a double cannot hold every
    one of 64 bits. With `keeps_agreed`, so is a float, which rounding might change.

    NumPy may warn of NaN or overflow on the way, so use it under `np.errstate`.
    """

    def __init__(self, first: Array, bits: Bits | None = None, keeps_agreed: bool = False) -> None:
        self._dtype = first.dtype
        self._wide = wide_dtype(first)
        self._bits = bits
        self._is_integer = first.dtype.kind in "biu" and not bits
        self._total: Array | None = None
        self._first = first
        self._agreed = np.ones(first.size, bool) if self._is_integer or keeps_agreed else None

    def add(self, blocks: Array, weights: float | Array | None, room: Array | None = None) -> None:
        """Add a block times its weight, or the rows of a matrix times a column of weights.

        None stands for a weight of one. `room` is a wide array of the block's length that may be
        written over, which saves allocating one for each input.
        """
        is_first = self._total is None
        terms = np.empty(blocks.shape, self._wide) if room is None or is_first else room
        terms[...] = self._bits.widen(blocks) if self._bits else blocks
        if weights is not None:
            terms *= weights
        if terms.ndim > 1:
            terms = np.add.reduce(terms)
        if self._total is None:
            self._total = terms
        else:
            self._total += terms
        if self._agreed is not None:
            is_same = self._exactly(blocks) == self._exactly(self._first)
            self._agreed &= is_same.all(axis=0) if blocks.ndim > 1 else is_same

    def write_mean(self, weight: float, out: Array) -> bool:
        """Divide by the whole weight, and write that to `out` in the inputs' own dtype.

        Returns False, and writes nothing, if an input held NaN or infinity or the sum overflowed.
        Either way the sum is used up.
        """
        mean = self._total
        assert mean is not None
        mean /= weight
        if not np.isfinite(mean).all():
            return False
        if self._bits:
            mean = self._bits.narrow(mean)
        elif self._is_integer:
            mean = self._rounded(mean)
        if self._agreed is not None:
            mean = np.where(self._agreed, self._first, mean.astype(self._dtype, copy=False))
        out[...] = mean
        return True

    def _exactly(self, blocks: Array) -> Array:
        """Floats are compared by their bits, or 0.0 would pass for -0.0."""
        return blocks if self._is_integer else blocks.view(f"u{blocks.itemsize}")

    def _rounded(self, mean: Array) -> Array:
        if self._dtype.itemsize == 8:
            # The largest such integers round up to a double that would wrap around.
            largest = np.iinfo(self._dtype).max
            mean = np.minimum(mean, np.nextafter(float(largest), 0))
        rounded: Array = np.rint(mean)
        return rounded
