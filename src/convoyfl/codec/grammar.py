"""The skeleton's grammar, shared by the encoder and the decoder.

A node is a MessagePack atom, or a list that starts with one of these tags. Every tagged node but
REF gets the next number as soon as its object exists, which is how REF finds it again.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

REF = 0  # number
LIST = 1  # items
TUPLE = 2  # items
SET = 3  # items
FROZENSET = 4  # items
DICT = 5  # keys, values
ORDERED = 6  # keys, values: an OrderedDict with no attributes
BYTES = 7  # bytes, or a buffer's number
INT = 8  # bytes: beyond 64 bits
TEXT = 9  # bytes: a string with lone surrogates
ARRAY = 10  # dtype, shape, is in Fortran order, bytes or a buffer's number
NAME = 11  # module, qualified name
NEW = 12  # class, arguments, keywords, then the filling: items, keys, values, state
CALL = 13  # callable, arguments, keywords, then the filling
LOCAL = 14  # anything; only in a node's own state
FUNCTION = 15  # a `closures.Reference`, variables, their cells, those imported, contents, settings
CELL = 16  # nothing: the first FUNCTION that has it fills it

FLOW_MODULE = "__flow__"  # stands for the flow's module, so that renaming it keeps a run resumable
SCRIPT_MODULE = "__script__"  # stands for the user's `__main__`, where that is another module


@contextmanager
def without_collector() -> Iterator[None]:
    """A million new nodes would set off the cycle collector again and again, for nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Recipe(NamedTuple):
    """How to rebuild a library's object with one of our own constructors.

    The decoder calls `make(*arguments)`, and gives the result its `state` if there is one. `make`
    must be among an adapter's constructors, which gives it the id under which it is stored.
    """

    make: Callable[..., Any]
    arguments: tuple[Any, ...]
    state: object = None
    holds_objects: bool = False  # whether data policies look into `arguments`
