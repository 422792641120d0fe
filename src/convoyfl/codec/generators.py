"""The random generators that a whole process shares."""

import random
import struct
import sys
from collections.abc import Container
from typing import Any

import numpy as np

_WORDS = struct.Struct("625I")  # of Python's generator, with its position


def capture(which: Container[str] = ("python", "numpy", "torch")) -> dict[str, Any]:
    states: dict[str, Any] = {}
    if "python" in which:
        version, words, gauss = random.getstate()
        states["python"] = [version, _WORDS.pack(*words), gauss]
    if "numpy" in which and "numpy.random" in sys.modules:
        states["numpy"] = np.random.get_state(legacy=False)
    if "torch" in which and (torch := sys.modules.get("torch")):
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
