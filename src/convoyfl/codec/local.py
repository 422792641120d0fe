"""The codec for copies that stay on their machine, and so may hold anything.

It also keeps what the wire drops: gradients, and memory that arrays or tensors share.
"""

import io
import operator
import pickle
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convoyfl.codec import grammar, libraries, names
from convoyfl.codec.blob_store import Bytes
from convoyfl.codec.classes import dotted
from convoyfl.codec.decoder import Decoder
from convoyfl.codec.encoder import Discard, Encoder
from convoyfl.codec.grammar import Recipe
from convoyfl.codec.refusal import Refused
from convoyfl.codec.vocabulary import Vocabulary

Key = tuple[str, int, str]  # a private attribute, a position in it, and the type found there


class LocalEncoder(Encoder):
    """Has no allow-list, and pickles by value what has no name.

    With `Discard` for its sink it serves to count objects as storage format 1 did, and so passes
    over the recipes that that format lacked.
    """

    refuses_added_attributes = False
    keeps_dtype_metadata = False  # storage format 1 counts objects with this encoder

    def array(self, value: NDArray[Any], depth: int) -> Any:
        base = value.base
        # A base of another dtype is only the buffer that the array was decoded from.
        if type(base) is np.ndarray and base.dtype == value.dtype != np.uint8 and base.flags.forc:
            offset = value.ctypes.data - base.ctypes.data
            recipe = Recipe(names.find("numpy.view"), (base, offset, value.shape, value.strides))
            return self.from_recipe(value, recipe, depth)
        return super().array(value, depth)

    def recipe(self, value: Any) -> Recipe | None:
        for adapter in libraries.of_type(type(value)):
            if recipe := adapter.local_recipe(value):
                return recipe
        recipe = super().recipe(value)
        if recipe and isinstance(self._sink, Discard) and not names.was_in_format_1(recipe.make):
            return None
        return recipe

    def function(self, value: FunctionType, depth: int) -> Any:
        return self.name(value, value.__qualname__)

    def reduce(self, value: Any) -> Any:
        reduced = super().reduce(value)
        for adapter in libraries.of_type(type(value)):
            reduced = adapter.local_reduced(value, reduced)
        return reduced

    def name(self, value: Any, name: str) -> Any:
        module = getattr(value, "__module__", None) or ""
        if _named(module, name) is value:
            self.remember(value)
            module, name = names.to_store(module, name)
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
    """Trusts the bytes. `rebuilt` finds the objects that storage format 1 saved only as a `Key`."""

    def __init__(
        self, buffer: Callable[[int], Bytes], vocabulary: Vocabulary, rebuilt: Callable[[Key], Any]
    ) -> None:
        super().__init__(buffer, vocabulary)
        self._rebuilt = rebuilt

    def find(self, module: str, name: str) -> Any:
        module = self.vocabulary.main if module == grammar.FLOW_MODULE else module
        return names.find_anything(module, name)

    def local(self, *parts: Any) -> Any:
        """The node holds either a `Key` or a pickle."""
        if len(parts) > 1:
            return self._rebuilt((parts[0], parts[1], parts[2]))
        return _Unpickler(io.BytesIO(parts[0])).load()

    def may_build(self, make: Any, tag: int) -> bool:
        return True

    def checked_state(self, value: Any, state: Any) -> Any:
        return state

    def may_fill(self, value: Any) -> bool:
        return True


class _Unpickler(pickle.Unpickler):
    """A pickled lambda or class may use names of ours, under the paths that format 1 had."""

    def find_class(self, module: str, name: str) -> Any:
        stable_id = names.id_of(module, name)
        return names.find(stable_id) if stable_id else super().find_class(module, name)


def _named(module: str, name: str) -> Any:
    try:
        return operator.attrgetter(name)(sys.modules[module])
    except (KeyError, AttributeError):
        return None
