"""Numbers that ml_dtypes adds to NumPy, such as bfloat16, float8 and int4. JAX and Keras use them.

NumPy cannot tell what kind of number they are, so they are averaged as `Bits`.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from convoyfl.codec.adapter import Array, Bits


@lru_cache(256)
def bits_of(dtype: np.dtype[Any]) -> Bits | None:
    """How to read `as_bits` of an array with this dtype. None unless it is one of those."""
    if dtype.type.__module__ != "ml_dtypes" or "complex" in dtype.name:
        return None

    def widen(block: Array) -> Array:
        return block.view(dtype).astype(np.float64)

    def narrow(block: Array) -> Array:
        return as_bits((np.rint(block) if "int" in dtype.name else block).astype(dtype))

    return Bits(widen, narrow)


def as_bits(array: Array) -> Array:
    """The same memory, as unsigned integers."""
    return array.view(f"u{array.itemsize}")
