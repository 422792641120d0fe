"""Objects on their way between the user's process and an actor. Both ends run the user's code."""

import io
import marshal
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from convoyfl.codec import libraries
from convoyfl.codec.blob_store import aligned_memory
from convoyfl.codec.classes import dotted
from convoyfl.codec.refusal import Refused
from convoyfl.flow.spec import Runtime, RuntimeView

_LARGE = 1 << 15  # bytes from which a buffer stays outside the pickle

# Classes that cannot be imported are defined once a run, and then go by number. Sent by value
# each time, they would come back and overwrite the user's own methods with copies.
Classes = Mapping[int, type]


@dataclass
class Parcel:
    """Ray keeps the buffers in shared memory, and hands them out without a copy."""

    skeleton: bytes
    buffers: list[NDArray[np.uint8]]

    def open(self, classes: Classes) -> Any:
        """New, writable objects each time."""
        unpickler = _Unpickler(io.BytesIO(self.skeleton), buffers=map(_writable, self.buffers))
        unpickler.classes = classes
        return unpickler.load()


def _writable(buffer: NDArray[np.uint8]) -> Any:
    aligned = aligned_memory(buffer.size)
    aligned[:] = buffer
    return aligned


def numbered_class(number: int) -> type:
    """Only a name in the pickle: `_Unpickler` puts the look-up in its place."""
    raise pickle.UnpicklingError("Only Parcel.open knows the classes' numbers.")


class _Unpickler(pickle.Unpickler):
    classes: Classes

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name == numbered_class.__name__:
            return self.classes.__getitem__
        return super().find_class(module, name)


class Wrapper(cloudpickle.Pickler):  # type: ignore[misc]
    """Makes one parcel. `numbers` gives the classes that the other end has, by id."""

    def __init__(self, numbers: Mapping[int, int]) -> None:
        file = io.BytesIO()
        buffers: list[NDArray[np.uint8]] = []

        # Not a method: that would make a cycle, which keeps the buffers until it is collected.
        def is_inline(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if raw.nbytes >= _LARGE:
                buffers.append(np.frombuffer(raw, np.uint8))
            return raw.nbytes < _LARGE

        super().__init__(file, 5, is_inline)
        self._file = file
        self._buffers = buffers
        self._numbers = numbers

    def wrap(self, value: Any) -> Parcel:
        self.dump(value)
        return Parcel(self._file.getvalue(), self._buffers)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            return NotImplemented
        if id(value) in self._numbers:
            return numbered_class, (self._numbers[id(value)],)
        if kind is CodeType:  # cloudpickle would drop the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        for adapter in libraries.of_type(kind):
            if recipe := adapter.pickling_recipe(value):
                return recipe.make, recipe.arguments, recipe.state
        if Runtime in kind.__mro__:  # the real one holds every site's private attributes
            return RuntimeView, (value.collaborators, value.aggregator, "ray")
        return super().reducer_override(value)


def name_the_unpicklable(attributes: Mapping[str, Any], numbers: Mapping[int, int]) -> None:
    """After pickling has failed, raises `Refused` for the attribute that caused it."""
    for name, value in attributes.items():
        try:
            Wrapper(numbers).wrap(value)
        except Exception as error:
            refused = Refused(
                value,
                f"is a {dotted(type(value))} that cannot be sent to another process ({error}). "
                "Build it in a private_attributes_callable, or keep it where it is made, under a "
                "name with a leading underscore.",
            )
            refused.within(None, [(name, value)], ".{}")
            raise refused from None
