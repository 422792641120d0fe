"""The random generators that a whole process shares: Python's, NumPy's, and libraries' own.

States are a dict of plain data and arrays. A library's entry starts with the library's name.
"""

import random
import struct
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from convoyfl.codec import libraries

_WORDS = struct.Struct("625I")  # of Python's generator, with its position


def capture() -> dict[str, Any]:
    """The states of all that have been imported."""
    return python_state() | numpy_state() | library_states()


def python_state() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    return {"python": [version, _WORDS.pack(*words), gauss]}


def numpy_state() -> dict[str, Any]:
    if "numpy.random" not in sys.modules:
        return {}
    return {"numpy": np.random.get_state(legacy=False)}


def library_states() -> dict[str, Any]:
    states: dict[str, Any] = {}
    for adapter in libraries.in_use():
        states |= adapter.generator_states()
    return states


def restore(states: Mapping[str, Any]) -> None:
    """Put back what `capture` returned. A library that has an entry is imported if need be."""
    version, words, gauss = states["python"]
    random.setstate((version, _WORDS.unpack(words), gauss))
    if "numpy" in states:
        np.random.set_state(states["numpy"])
    for library in _libraries_in(states):
        libraries.adapter(library).restore_generators(states)


def seed_libraries(seed: int, restored: Mapping[str, Any]) -> None:
    """Seed each imported library's own generators, unless the states `restored` have them."""
    known = _libraries_in(restored)
    for library in libraries.imported():
        if library not in known:
            libraries.adapter(library).seed_generators(seed)


def advance() -> None:
    """Draw once from each, so that seeds derived from their states differ the next time."""
    random.random()
    np.random.random()
    for adapter in libraries.in_use():
        adapter.advance_generators()


def _libraries_in(states: Mapping[str, Any]) -> list[str]:
    return sorted(set(filter(None, map(libraries.library_in, states))))
