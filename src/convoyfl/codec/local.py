"""The codec for copies that stay on their machine, and so may hold anything.

It also keeps what the wire drops: gradients, and memory that arrays or tensors share.
"""

import importlib
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convoyfl.codec import arrays, grammar
from convoyfl.codec.blob_store import Bytes
from convoyfl.codec.decoder import Decoder
from convoyfl.codec.encoder import Encoder
from convoyfl.codec.grammar import Recipe
from convoyfl.codec.refusal import Refused
from convoyfl.codec.vocabulary import Vocabulary, dotted
from convoyfl.codec.walk import is_optimizer_type

Key = tuple[str, int, str]  # a private attribute, a position in it, and the type found there


class LocalEncoder(Encoder):
    def array(self, value: NDArray[Any], depth: int) -> Any:
        base = value.base
        # A base of another dtype is only the buffer that the array was decoded from.
        if type(base) is np.ndarray and base.dtype == value.dtype != np.uint8 and base.flags.forc:
            offset = value.ctypes.data - base.ctypes.data
            recipe = Recipe(make_view, (base, offset, value.shape, value.strides))
            return self.from_recipe(value, recipe, depth)
        return super().array(value, depth)

    def recipe(self, value: Any) -> Recipe | None:
        if type(value).__module__.startswith("torch"):
            from convoyfl.codec import local_tensors

            if recipe := local_tensors.recipe_for(value):
                return recipe
        if type(value).__name__ == "MaskedArray":  # here with the values under its mask
            return Recipe(arrays.make_masked, (value.data, value.mask, value.fill_value))
        return super().recipe(value)

    def reduce(self, value: Any) -> Any:
        reduced = super().reduce(value)
        if not is_optimizer_type(type(value)):
            return reduced
        # torch leaves out a subclass's own attributes. `step` is a scheduler's wrapper.
        attributes = {name: each for name, each in vars(value).items() if name != "step"}
        return (*reduced[:2], attributes)

    def name(self, value: Any, name: str) -> Any:
        module = getattr(value, "__module__", None) or ""
        if _named(module, name) is value:
            self.remember(value)
            return [grammar.NAME, self.vocabulary.spell(module), name]
        import cloudpickle

        try:
            pickled = cloudpickle.dumps(value)  # a lambda, or a class made inside a function
        except Exception:
            raise Refused(value, f"is a {dotted(type(value))} that cannot be saved.") from None
        self.remember(value)
        return [grammar.LOCAL, pickled]

    def may_build(self, make: Any, tag: int) -> bool:
        return True


class LocalDecoder(Decoder):
    def __init__(
        self, buffer: Callable[[int], Bytes], vocabulary: Vocabulary, rebuilt: Callable[[Key], Any]
    ) -> None:
        super().__init__(buffer, vocabulary)
        self._rebuilt = rebuilt

    def find(self, module: str, name: str) -> Any:
        module = self.vocabulary.main if module == grammar.FLOW_MODULE else module
        return operator.attrgetter(name)(importlib.import_module(module))

    def local(self, *parts: Any) -> Any:
        if len(parts) > 1:
            return self._rebuilt((parts[0], parts[1], parts[2]))
        import cloudpickle

        return cloudpickle.loads(parts[0])

    def may_build(self, make: Any, tag: int) -> bool:
        return True

    def may_fill(self, value: Any) -> bool:
        return True


def _named(module: str, name: str) -> Any:
    try:
        return operator.attrgetter(name)(sys.modules[module])
    except (KeyError, AttributeError):
        return None


def make_view(base: NDArray[Any], offset: int, shape: Any, strides: Any) -> NDArray[Any]:
    return np.ndarray(shape, base.dtype, base.ravel("K").view(np.uint8), offset, strides)
