"""JAX."""

from typing import Any

import numpy as np

from convoyfl.codec.adapter import Adapter
from convoyfl.codec.classes import has_base
from convoyfl.recovery.kinds import objects
from convoyfl.recovery.kinds.base import Kind
from convoyfl.recovery.kinds.generators import mixed

_ARRAYS = ("jaxlib._jax.ArrayImpl", "jaxlib.xla_extension.ArrayImpl", "jax.Array")


def _is_key(array: Any) -> bool:
    """Typed keys, or the pairs of 32-bit words that `PRNGKey` and `split` return."""
    return hasattr(array, "_base_array") or (array.shape[-1:] == (2,) and array.dtype == np.uint32)


def _choose_for_array(array: Any) -> Kind:
    """Arrays never change, but `reseed` changes keys."""
    return objects.SEALED if _is_key(array) else objects.CONSTANT


class Jax(Adapter):
    kinds = dict.fromkeys(_ARRAYS, _choose_for_array)

    def reseed(self, value: Any, salt: bytes) -> None:
        """In place, though JAX holds keys to be immutable, since anything may hold this one."""
        if not (has_base(type(value), *_ARRAYS) and _is_key(value)):
            return
        import jax

        words = getattr(value, "_base_array", value)
        source = np.random.default_rng(mixed(np.asarray(words).tobytes(), salt))
        fresh = jax.numpy.asarray(source.integers(2**32, size=words.shape, dtype=np.uint32))
        if words is value:
            value._replace_with(fresh)
        else:
            value._base_array = fresh


ADAPTER = Jax()
