"""The random generators of a process, and those inside its private attributes."""

import random
import struct
import sys
from typing import Any

import numpy as np

_WORDS = struct.Struct("625I")  # of Python's generator, with its position


def capture() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    states: dict[str, Any] = {"python": [version, _WORDS.pack(*words), gauss]}
    if "numpy.random" in sys.modules:
        states["numpy"] = np.random.get_state(legacy=False)
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().numpy()
        if torch.cuda.is_initialized():  # asking sooner would claim a GPU
            states["cuda"] = [state.numpy() for state in torch.cuda.get_rng_state_all()]
    return states


def restore(states: dict[str, Any]) -> None:
    version, words, gauss = states["python"]
    random.setstate((version, _WORDS.unpack(words), gauss))
    if "numpy" in states:
        np.random.set_state(states["numpy"])
    if "torch" in states or "torch_seed" in states:
        import torch

        if "torch" in states:
            torch.set_rng_state(torch.from_numpy(states["torch"].copy()))
            # Not used yet, so all that they had was the seed.
            if "cuda" not in states and torch.backends.cuda.is_built():
                torch.cuda.manual_seed_all(torch.initial_seed())
        else:
            torch.manual_seed(states["torch_seed"])
        for device, state in enumerate(states.get("cuda", [])[: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(torch.from_numpy(state.copy()), device)


def before_callable() -> dict[str, Any]:
    np.random.get_state()  # loads NumPy's generator, in case the callable is the first to use it
    return capture()


def after_callable(birth: dict[str, Any]) -> None:
    """If the callable itself imported torch, its seed stands in for the state that it saw."""
    if "torch" not in birth and "torch" in sys.modules:
        birth.setdefault("torch_seed", sys.modules["torch"].initial_seed())


def is_generator(value: Any) -> bool:
    kind = type(value)
    if kind.__module__.startswith("numpy.random"):
        return isinstance(value, np.random.RandomState | np.random.Generator)
    return kind is random.Random or (kind.__module__, kind.__name__) == ("torch._C", "Generator")


def copy_into(generator: Any, saved: Any) -> None:
    """In place, since a loader or a sampler holds on to this very object."""
    if isinstance(generator, random.Random):
        generator.setstate(saved.getstate())
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = saved.bit_generator.state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(saved.get_state(legacy=False))
    else:
        generator.set_state(saved.get_state())
