"""Random generators. All are saved after every task, so a build may seed them as it likes."""

import hashlib
import pickle
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from convoyfl.recovery.kinds.base import Kind


def mixed(state: bytes, salt: bytes) -> int:
    """A seed that depends on both, so that equal generators stay equal and others stay apart."""
    return int.from_bytes(hashlib.sha256(salt + state).digest())


class Generator(Kind):
    """One that can show its whole state as bytes."""

    is_generator = True
    is_patchable = True
    is_always_saved = True

    def state(self, value: Any) -> bytes:
        raise NotImplementedError

    def set_state(self, value: Any, state: bytes) -> None:
        raise NotImplementedError

    def filling(self, value: Any) -> Sequence[Any]:
        return [self.state(value)]

    def fill(self, value: Any, filling: list[Any]) -> None:
        self.set_state(value, filling[0])


def pickled(state: Any) -> bytes:
    return pickle.dumps(state, 5)


def in_full(state: Any) -> bytes:
    """Equal for equal states, as pickles need not be."""
    if isinstance(state, dict):
        return b"".join(map(in_full, state.values()))
    return repr(np.asarray(state).tolist()).encode()


class Python(Generator):
    name = "random.Random"

    def state(self, value: Any) -> bytes:
        return pickled(_TWISTER.getstate(value))

    def set_state(self, value: Any, state: bytes) -> None:
        _TWISTER.setstate(value, pickle.loads(state))

    def reseed(self, value: Any, salt: bytes) -> None:
        _TWISTER.seed(value, mixed(in_full(_TWISTER.getstate(value)), salt))
        value.gauss_next = None


_TWISTER: Any = random.Random.__mro__[1]  # in C; a subclass may override anything above it

PYTHON = Python()
