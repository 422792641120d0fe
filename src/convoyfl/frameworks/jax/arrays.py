"""JAX's arrays and random keys, to NumPy and back.

Unless its 64-bit mode is on, JAX narrows every 64-bit array that it is given, and says nothing. So
an array is always made whole here, and a node that could only narrow it refuses it.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from convoyfl.aggregation.narrow import as_bits, bits_of
from convoyfl.codec.adapter import Array, Extent
from convoyfl.codec.grammar import Recipe
from convoyfl.codec.refusal import Refused

ARRAYS = ("jaxlib._jax.ArrayImpl", "jaxlib.xla_extension.ArrayImpl")
KEYS = ("jax._src.random.prng.PRNGKeyArray", "jax._src.prng.PRNGKeyArray")


def recipe_for_array(array: Any) -> Recipe:
    if array.is_deleted():
        raise Refused(
            array,
            "is a JAX array that has been deleted, as one is when it is donated to a jitted "
            "function. Keep what that function returns in its place.",
        )
    return Recipe(make_array, (to_numpy(array), array.dtype.name, array.weak_type))


def recipe_for_key(key: Any) -> Recipe:
    import jax

    return Recipe(make_key, (jax.random.key_data(key), str(jax.random.key_impl(key))))


def make_array(elements: Array, dtype_name: str, is_weak: bool) -> Any:
    import jax

    dtype = np.dtype(dtype_name)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise Refused(
            None,
            f"is a JAX array of {dtype}, which JAX would narrow here. Set JAX_ENABLE_X64=1 in the "
            "environment of every node and of your own program, or send it with 32 bits.",
        )
    return from_numpy(np.ndarray.view(elements, dtype), is_weak)


def make_key(words: Any, algorithm: str) -> Any:
    import jax

    return jax.random.wrap_key_data(words, impl=str(algorithm))


def make_narrow_dtype(name: str) -> np.dtype[Any]:
    import ml_dtypes

    kind = vars(ml_dtypes)[name]
    if not issubclass(kind, np.generic):
        raise TypeError("it names no dtype")
    dtype: np.dtype[Any] = np.dtype(kind)
    return dtype


def make_narrow_scalar(array: Array) -> Any:
    return np.ndarray.view(array)[()]


def to_numpy(array: Any) -> Array:
    """Its elements, or their bits if NumPy itself has no such numbers."""
    elements = np.asarray(array)
    return as_bits(elements) if bits_of(elements.dtype) else elements


def from_numpy(elements: Array, is_weak: bool, sharding: Any = None) -> Any:
    """An array that may share their memory. A weak one takes the dtype of what it meets."""
    import jax

    with keeping_64_bits():
        array = jax.device_put(elements, sharding)
    if is_weak:
        array.aval = array.aval.update(weak_type=True)
    return array


def like(original: Any, elements: Array) -> Any:
    """An array of what `to_numpy` gives, with the original's dtype, weakness and devices."""
    sharding = original.sharding if original.committed else None
    return from_numpy(elements.view(original.dtype), original.weak_type, sharding)


def keeping_64_bits() -> Any:
    """A context in which JAX narrows nothing."""
    from jax._src.config import enable_x64  # whose public name depends on the version

    return enable_x64(True)


def extents(array: Any) -> Iterator[Extent]:
    if array.is_deleted() or not array.size:
        return
    for index in range(len(array.sharding.addressable_devices)):
        shard = array.addressable_data(index)
        (device,) = shard.devices()
        start = shard.unsafe_buffer_pointer()
        place = "cpu" if device.platform == "cpu" else f"cuda:{device.id}"
        yield Extent(place, start, start + shard.nbytes)
