"""Random generators. All are saved after every task, so a build may seed them as it likes."""

import hashlib
import pickle
import random
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from convoyfl.codec.walk import has_base
from convoyfl.recovery.kinds.base import Kind, Label


def mixed(state: bytes, salt: bytes) -> int:
    """A seed that depends on both, so that equal generators stay equal and others stay apart."""
    return int.from_bytes(hashlib.sha256(salt + state).digest())


class Generator(Kind):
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


def _pickled(state: Any) -> bytes:
    return pickle.dumps(state, 5)


def _in_full(state: Any) -> bytes:
    """Equal for equal states, as pickles need not be."""
    if isinstance(state, dict):
        return b"".join(map(_in_full, state.values()))
    return repr(np.asarray(state).tolist()).encode()


class Python(Generator):
    name = "random.Random"

    def state(self, value: Any) -> bytes:
        return _pickled(_TWISTER.getstate(value))

    def set_state(self, value: Any, state: bytes) -> None:
        _TWISTER.setstate(value, pickle.loads(state))

    def reseed(self, value: Any, salt: bytes) -> None:
        _TWISTER.seed(value, mixed(_in_full(_TWISTER.getstate(value)), salt))
        value.gauss_next = None


class Bits(Generator):
    name = "numpy bit generator"

    def held(self, value: Any) -> Sequence[Any]:
        return [value.seed_seq]  # which counts the children that it has spawned

    def labels(self, value: Any, held: Sequence[Any]) -> Iterable[Label]:
        return ["seed_seq"]

    def state(self, value: Any) -> bytes:
        return _pickled(value.state)

    def set_state(self, value: Any, state: bytes) -> None:
        value.state = pickle.loads(state)

    def arguments(self, value: Any) -> Sequence[Any]:
        return [type(value), value.seed_seq or 0]

    def make(self, *arguments: Any) -> Any:
        return arguments[0](arguments[1])

    def reseed(self, value: Any, salt: bytes) -> None:
        value.state = type(value)(mixed(_in_full(value.state), salt)).state


class Seeds(Generator):
    name = "numpy.random.SeedSequence"

    def state(self, value: Any) -> bytes:
        return _pickled(value.state)

    def set_state(self, value: Any, state: bytes) -> None:
        value.__init__(**pickle.loads(state))  # its fields are read-only

    def make(self, *arguments: Any) -> Any:
        return np.random.SeedSequence(0)

    def reseed(self, value: Any, salt: bytes) -> None:
        value.__init__(**value.state | {"entropy": mixed(_in_full(value.entropy), salt)})


class Modern(Kind):
    """All its state lies in its bit generator."""

    name = "numpy.random.Generator"

    def held(self, value: Any) -> Sequence[Any]:
        return [value.bit_generator]

    def labels(self, value: Any, held: Sequence[Any]) -> Iterable[Label]:
        return ["bit_generator"]

    def arguments(self, value: Any) -> Sequence[Any]:
        return [type(value), *self.held(value)]

    def make(self, *arguments: Any) -> Any:
        return arguments[0](arguments[1])


class Legacy(Generator):
    name = "numpy.random.RandomState"

    def held(self, value: Any) -> Sequence[Any]:
        return [value._bit_generator]

    def state(self, value: Any) -> bytes:
        return _pickled(value.get_state(legacy=False))

    def set_state(self, value: Any, state: bytes) -> None:
        value.set_state(pickle.loads(state))

    def arguments(self, value: Any) -> Sequence[Any]:
        return [type(value), *self.held(value)]

    def make(self, *arguments: Any) -> Any:
        return arguments[0](arguments[1])

    def reseed(self, value: Any, salt: bytes) -> None:
        """Its bit generator is reseeded in its own right. This drops a number drawn ahead."""
        value.set_state(value.get_state(legacy=False) | {"has_gauss": 0, "gauss": 0.0})


class Torch(Generator):
    name = "torch.Generator"

    def state(self, value: Any) -> bytes:
        return bytes(value.get_state().numpy())

    def set_state(self, value: Any, state: bytes) -> None:
        import torch

        value.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def arguments(self, value: Any) -> Sequence[Any]:
        return [str(value.device)]

    def make(self, *arguments: Any) -> Any:
        import torch

        return torch.Generator(arguments[0])

    def reseed(self, value: Any, salt: bytes) -> None:
        value.manual_seed(mixed(self.state(value), salt) % 2**63)


def reseed_instance(value: Any, salt: bytes) -> None:
    """For the generators that are written in Python, around a counter or a key."""
    if isinstance(value, random.Random):
        PYTHON.reseed(value, salt)
    elif has_base(type(value), "keras.src.random.seed_generator.SeedGenerator"):
        seed, counter = value.state.numpy().tolist()
        value.state.assign([mixed(_in_full(seed), salt) % 2**30, counter])


def is_jax_key(value: Any) -> bool:
    """Typed keys, or the pairs of 32-bit words that `PRNGKey` and `split` return."""
    if not type(value).__module__.startswith("jax"):
        return False
    return hasattr(value, "_base_array") or (value.shape[-1:] == (2,) and value.dtype == np.uint32)


def reseed_jax_key(key: Any, salt: bytes) -> None:
    """In place, though JAX holds keys to be immutable, since anything may be holding this one."""
    import jax

    words = getattr(key, "_base_array", key)
    source = np.random.default_rng(mixed(np.asarray(words).tobytes(), salt))
    fresh = jax.numpy.asarray(source.integers(2**32, size=words.shape, dtype=np.uint32))
    if words is key:
        key._replace_with(fresh)
    else:
        key._base_array = fresh


def kind_for(kind: type) -> Kind | None:
    for base, found in _BY_BASE.items():
        if has_base(kind, base):
            return found
    return None


_TWISTER: Any = random.Random.__mro__[1]  # in C; a subclass may override anything above it

PYTHON = Python()
_BY_BASE = {
    "numpy.random.bit_generator.BitGenerator": Bits(),
    "numpy.random.bit_generator.SeedSequence": Seeds(),
    "numpy.random._generator.Generator": Modern(),
    "numpy.random.mtrand.RandomState": Legacy(),
    "torch._C.Generator": Torch(),
}
