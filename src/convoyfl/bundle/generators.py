"""Random generators, and their states as plain data."""

import random
import sys
from typing import Any

import numpy as np

# Those behind `random.random`, `np.random.rand` and `torch.rand`, as "module:name".
PYTHON = "random:_inst"
NUMPY = "numpy.random.mtrand:_rand"
TORCH = "torch:default_generator"
SHARED = (PYTHON, NUMPY, TORCH)


def is_generator(value: object) -> bool:
    kinds = [random.Random, np.random.RandomState, np.random.Generator]
    if "torch" in sys.modules:
        kinds.append(sys.modules["torch"].Generator)
    kind = type(value)
    return issubclass(kind, tuple(kinds)) and not issubclass(kind, random.SystemRandom)


def state_of(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state().numpy()


def set_state(generator: Any, state: Any) -> None:
    """The reverse of `state_of`."""
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.set_state(sys.modules["torch"].from_numpy(state))
