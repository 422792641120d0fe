"""JAX, and the dtypes that ml_dtypes adds to NumPy for it.

`arrays` converts its arrays and keys, `pytrees` takes models apart, and `functions` sends the
functions that they hold. Flax and optax build on the last two.
"""

import sys
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import numpy as np

from convoyfl.aggregation.narrow import bits_of
from convoyfl.codec.adapter import Adapter, AllowList, Array, Bits, Extent, Parts, Switch
from convoyfl.codec.classes import has_base
from convoyfl.codec.grammar import Recipe
from convoyfl.codec.refusal import Refused
from convoyfl.frameworks.jax import arrays, functions, pytrees
from convoyfl.frameworks.jax.arrays import ARRAYS, KEYS
from convoyfl.recovery.kinds import code, objects
from convoyfl.recovery.kinds.base import Kind
from convoyfl.recovery.kinds.generators import mixed

# What `jax.jit` and other decorators make of a function.
_WRAPPERS = (
    *("jaxlib._jax.PjitFunction", "jaxlib.xla_extension.PjitFunction"),
    *("jax._src.custom_derivatives.custom_jvp", "jax._src.custom_derivatives.custom_vjp"),
    "jax._src.numpy.ufunc_api.ufunc",
)
_STRUCTURES = ("jaxlib._jax.pytree.PyTreeDef", "jaxlib.xla_extension.pytree.PyTreeDef")


class _WholeArray(objects.Constant):
    """Comes back with all its bits, though only a step or a `with` block turned 64-bit mode on."""

    name = "jax array"

    def make(self, *arguments: Any) -> Any:
        with arrays.keeping_64_bits():
            return super().make(*arguments)


_WHOLE_ARRAY = _WholeArray()


def _is_raw_key(array: Any) -> bool:
    """The pairs of 32-bit words that `PRNGKey` and `split` return."""
    return bool(array.shape[-1:] == (2,) and array.dtype == np.uint32)


def _choose_for_array(array: Any) -> Kind:
    """Arrays never change, but `reseed` changes keys."""
    return objects.SEALED if _is_raw_key(array) else _WHOLE_ARRAY


def _choose_for_wrapper(wrapper: Any) -> Kind:
    """One of JAX's own must come back as that very object, or it could not be sent by name."""
    name = ADAPTER.name_of(wrapper)
    if name and wrapper.__module__.startswith("jax."):
        return code.Named(wrapper.__module__, name)
    return objects.REDUCED if objects.is_native(type(wrapper)) else objects.INSTANCE


class Jax(Adapter):
    tensors = ARRAYS
    tables = KEYS

    # Sending

    allowed = AllowList(
        values=r"jax\.numpy\.(bool_?|b?float\d\w*|u?int\d+|complex\d+|mean|sum|max|min)",
        modules=r"jax\.(nn|numpy|_src\.nn\.functions)|ml_dtypes",
    )
    constructors = {
        "jax.array": arrays.make_array,
        "jax.key": arrays.make_key,
        "jax.narrow_dtype": arrays.make_narrow_dtype,
        "jax.narrow_scalar": arrays.make_narrow_scalar,
        "jax.structure": pytrees.make_structure,
        "jax.function": functions.make_function,
        "jax.closure": functions.make_closure,
    }

    def recipe(self, value: Any) -> Recipe | None:
        kind = type(value)
        if has_base(kind, *ARRAYS):
            return arrays.recipe_for_array(value)
        if has_base(kind, *KEYS):
            return arrays.recipe_for_key(value)
        if has_base(kind, *_STRUCTURES):
            return pytrees.recipe_for_structure(value)
        if has_base(kind, *_WRAPPERS):
            raise Refused(
                value,
                "is a jitted function with no name that other nodes can find it by. Define it "
                "with `@jax.jit` and `def` at the top level of the flow's source.",
            )
        if isinstance(value, np.dtype):
            return Recipe(arrays.make_narrow_dtype, (value.name,))
        if isinstance(value, np.generic):
            return Recipe(arrays.make_narrow_scalar, (np.asarray(value),))
        return None

    def function_recipe(self, function: FunctionType) -> Recipe | None:
        return functions.recipe_for(function)

    def name_of(self, value: Any) -> str | None:
        if not has_base(type(value), *_WRAPPERS):
            return None
        name = getattr(value, "__name__", "")
        return name if getattr(sys.modules.get(value.__module__), name, None) is value else None

    def admits(self, value: Any) -> bool:
        return has_base(type(value), *_WRAPPERS)

    # Copying

    def prepare_copy(self, value: Any, memo: dict[int, Any], gradients: bool) -> None:
        """deepcopy would compile a program for each shape, and narrow 64 bits."""
        if has_base(type(value), *ARRAYS):
            memo[id(value)] = arrays.like(value, np.array(value))
        elif has_base(type(value), *_WRAPPERS):
            memo[id(value)] = value

    # Walking and guarding

    def is_leaf(self, kind: type) -> bool:
        return has_base(kind, *ARRAYS, *_WRAPPERS)

    def is_mutable(self, kind: type) -> bool | None:
        """A private model's activation is every other model's too."""
        return False if has_base(kind, *_WRAPPERS) else None

    def extents(self, value: Any) -> Iterable[Extent]:
        return arrays.extents(getattr(value, "_base_array", value))

    # Averaging

    def to_array(self, tensor: Any) -> Array:
        return arrays.to_numpy(tensor)

    def from_array(self, array: Array, like: Any) -> Any:
        return arrays.like(like, array)

    def bits(self, tensor: Any) -> Bits | None:
        return bits_of(tensor.dtype)

    def take_apart(self, value: Any) -> Parts | None:
        if has_base(type(value), *KEYS):  # there is no mean of keys, so the first is kept
            return Parts({}, lambda results: value)
        return pytrees.take_apart(value) if "jax" in sys.modules else None

    # Restoring

    kinds = dict.fromkeys(ARRAYS, _choose_for_array) | dict.fromkeys(_WRAPPERS, _choose_for_wrapper)
    switches = {
        "jax 64 bits": Switch(
            "jax",
            lambda jax: jax.config.jax_enable_x64,
            lambda jax, is_on: jax.config.update("jax_enable_x64", is_on),
        )
    }

    def reseed(self, value: Any, salt: bytes) -> None:
        """In place, though JAX holds keys to be immutable, since anything may hold this one."""
        if not (has_base(type(value), *ARRAYS) and _is_raw_key(value)):
            return
        import jax

        source = np.random.default_rng(mixed(np.asarray(value).tobytes(), salt))
        fresh = source.integers(2**32, size=value.shape, dtype=np.uint32)
        value._replace_with(jax.numpy.asarray(fresh))


ADAPTER = Jax()
