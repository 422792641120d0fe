"""Random generators, and their states as plain data."""

import random
from typing import Any

import numpy as np

from convoyfl.codec import libraries
from convoyfl.codec.adapter import Adapter
from convoyfl.codec.classes import has_base


def is_generator(value: object) -> bool:
    kind = type(value)
    if issubclass(kind, random.Random | np.random.RandomState | np.random.Generator):
        return not issubclass(kind, random.SystemRandom)
    return bool(_adapters_of(kind))


def _adapters_of(kind: type) -> list[Adapter]:
    return [each for each in libraries.of_type(kind) if has_base(kind, *each.generators)]


def state_of(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return _adapters_of(type(generator))[0].position_of(generator)


def set_state(generator: Any, state: Any) -> None:
    """The reverse of `state_of`."""
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        _adapters_of(type(generator))[0].move_to(generator, state)
