"""NumPy, whose own ways back from a pickle trust the bytes too far.

Plain arrays are not here. They are what every other library's values are turned into, so the codec,
the averaging and recovery know them themselves, as they do NumPy's process-wide generator.
"""

import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convoyfl.codec.adapter import Adapter, AllowList, Switch
from convoyfl.codec.grammar import Recipe
from convoyfl.codec.walk import ATOMS
from convoyfl.recovery.kinds import objects
from convoyfl.recovery.kinds.base import Kind, Label
from convoyfl.recovery.kinds.generators import Generator, in_full, mixed, pickled

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_TEXT_OPTIONS = ("na_object", "coerce")


# Recipes


def _recipe(value: Any) -> Recipe | None:
    if isinstance(value, np.str_ | np.bytes_):
        return Recipe(make_scalar, (np.asarray(value), len(value)))
    if isinstance(value, np.generic):
        return Recipe(make_scalar, (np.asarray(value),), holds_objects=value.dtype.hasobject)
    if isinstance(value, np.dtype):
        return Recipe(make_dtype, (_describe(value), *_extras(value)))
    kind = type(value)
    if kind is np.ndarray:  # only those that hold objects get here
        parts = value.dtype, value.shape, value.reshape(-1).tolist(), value.flags.fnc
        return Recipe(make_object_array, parts, holds_objects=True)
    if kind in (np.memmap, np.matrix, np.recarray):
        return Recipe(make_subclass, (np.asarray(value), kind.__name__), holds_objects=True)
    if kind.__module__.startswith("numpy.ma") and kind.__name__ == "MaskedArray":
        return Recipe(make_masked, (value.filled(), *_masking(value)), holds_objects=True)
    if kind.__module__.startswith("numpy.random"):
        return _random_recipe(value)
    return None


def _describe(dtype: np.dtype[Any]) -> object:
    """What `np.dtype` makes an equal one from."""
    if dtype.subdtype:
        return dtype.subdtype
    if dtype.fields is None:
        return "T" if dtype.kind == "T" else dtype.str
    fields: list[Any] = [dtype.fields[name] for name in dtype.names or ()]
    return {
        "names": list(dtype.names or ()),
        "formats": [field[0] for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [field[2] if len(field) > 2 else None for field in fields],
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
    }


def _extras(dtype: np.dtype[Any]) -> list[tuple[str, Any]]:
    """What `_describe` leaves out. They are pairs, as storage format 1 would count a dict."""
    extras: list[tuple[str, Any]] = []
    if dtype.type is np.record:
        extras.append(("record", True))
    if dtype.kind == "T":
        extras += [(name, getattr(dtype, name)) for name in _TEXT_OPTIONS if hasattr(dtype, name)]
    if dtype.metadata:
        extras.append(("metadata", dict(dtype.metadata)))
    return extras


def _masking(array: Any) -> tuple[Any, Any, bool]:
    return array.mask, array.fill_value, bool(array.hardmask)


def _random_recipe(value: Any) -> Recipe | None:
    if isinstance(value, np.random.RandomState):
        return Recipe(make_random_state, (value.get_state(legacy=False),))
    if isinstance(value, np.random.Generator):
        return Recipe(make_generator, (value.bit_generator,))
    if isinstance(value, np.random.SeedSequence):
        return Recipe(make_seed_sequence, (value.state,))
    if type(value).__name__ in _BIT_GENERATORS:
        seeds = value.seed_seq if isinstance(value.seed_seq, np.random.SeedSequence) else None
        return Recipe(make_bit_generator, (value.state, seeds))
    return None


def make_scalar(array: NDArray[Any], length: int = 0) -> Any:
    """`length` is that of a text, whose trailing nulls an array takes for padding."""
    # Through the class, which refuses anything but an array.
    scalar: Any = np.ndarray.view(array)[()]
    if not length:
        return scalar
    null = "\0" if isinstance(scalar, str) else b"\0"
    return type(scalar)(scalar.ljust(min(length, array.itemsize), null))


def make_dtype(description: Any, *extras: tuple[str, Any]) -> Any:
    options = dict(extras)
    dtype = np.dtype(description)
    if dtype.kind == "T":
        return np.dtypes.StringDType(**options)
    if "record" in options:
        dtype = np.dtype((np.record, dtype))
    return np.dtype(dtype, metadata=options["metadata"]) if "metadata" in options else dtype


def make_object_array(
    dtype: np.dtype[Any], shape: tuple[int, ...], items: list[Any], fortran: bool = False
) -> Any:
    array = np.empty(len(items), dtype)
    for index, item in enumerate(items):
        array[index] = item
    array = array.reshape(shape)
    return np.asfortranarray(array) if fortran else array


def make_subclass(array: NDArray[Any], name: str) -> Any:
    return np.ndarray.view(
        array, {"matrix": np.matrix, "recarray": np.recarray, "memmap": np.ndarray}[name]
    )


def make_masked(data: NDArray[Any], mask: Any, fill_value: Any, is_hard: bool = False) -> Any:
    array = np.ma.masked_array(data, mask, hard_mask=is_hard)
    # A default fill value need not fit the dtype, and setting it would cut it down to size.
    if repr(array.fill_value) != repr(fill_value):
        array.fill_value = fill_value
    return array


def make_seed_sequence(state: dict[str, Any]) -> Any:
    if state["pool_size"] > 1024:
        raise ValueError("a seed sequence is too large")
    return np.random.SeedSequence(**state)


def make_bit_generator(state: dict[str, Any], seeds: Any = None) -> Any:
    name = state["bit_generator"]
    if type(name) is not str or name not in _BIT_GENERATORS:
        raise ValueError("a bit generator is of an unknown kind")
    if name == "MT19937" and not 0 <= state["state"]["pos"] <= 624:
        raise ValueError("a generator's position is out of range")
    generator = getattr(np.random, name)(seeds)
    generator.state = state
    return generator


def make_generator(bit_generator: Any) -> Any:
    return np.random.Generator(bit_generator)


def make_random_state(state: Any) -> Any:
    generator = np.random.RandomState(make_bit_generator(state))
    generator.set_state(state)
    return generator


def make_view(base: NDArray[Any], offset: int, shape: Any, strides: Any) -> NDArray[Any]:
    return np.ndarray(shape, base.dtype, base.ravel("K").view(np.uint8), offset, strides)


# Recovery's kinds


class BitGenerator(Generator):
    name = "numpy bit generator"

    def held(self, value: Any) -> Sequence[Any]:
        return [value.seed_seq]  # which counts the children that it has spawned

    def labels(self, value: Any, held: Sequence[Any]) -> Iterable[Label]:
        return ["seed_seq"]

    def state(self, value: Any) -> bytes:
        return pickled(value.state)

    def set_state(self, value: Any, state: bytes) -> None:
        value.state = pickle.loads(state)

    def arguments(self, value: Any) -> Sequence[Any]:
        return [type(value), value.seed_seq or 0]

    def make(self, *arguments: Any) -> Any:
        return arguments[0](arguments[1])

    def reseed(self, value: Any, salt: bytes) -> None:
        value.state = type(value)(mixed(in_full(value.state), salt)).state


class Seeds(Generator):
    name = "numpy.random.SeedSequence"

    def state(self, value: Any) -> bytes:
        return pickled(value.state)

    def set_state(self, value: Any, state: bytes) -> None:
        value.__init__(**pickle.loads(state))  # its fields are read-only

    def make(self, *arguments: Any) -> Any:
        return np.random.SeedSequence(0)

    def reseed(self, value: Any, salt: bytes) -> None:
        value.__init__(**value.state | {"entropy": mixed(in_full(value.entropy), salt)})


class Modern(Kind):
    """All its state lies in its bit generator."""

    name = "numpy.random.Generator"
    is_generator = True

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
        return pickled(value.get_state(legacy=False))

    def set_state(self, value: Any, state: bytes) -> None:
        value.set_state(pickle.loads(state))

    def arguments(self, value: Any) -> Sequence[Any]:
        return [type(value), *self.held(value)]

    def make(self, *arguments: Any) -> Any:
        return arguments[0](arguments[1])

    def reseed(self, value: Any, salt: bytes) -> None:
        """Its bit generator is reseeded in its own right. This drops a number drawn ahead."""
        value.set_state(value.get_state(legacy=False) | {"has_gauss": 0, "gauss": 0.0})


class NumPy(Adapter):
    allowed = AllowList(
        classes=r"numpy\.polynomial\.\w+\.(Polynomial|Chebyshev|Legendre|Laguerre|HermiteE?)",
        values=r"numpy\.(mean|median|max|min|sum|std|ma\.core\.masked)",
        modules=r"numpy\.(ma\.core|polynomial\.\w+)",
    )
    constructors = {
        "numpy.scalar": make_scalar,
        "numpy.dtype": make_dtype,
        "numpy.object_array": make_object_array,
        "numpy.subclass": make_subclass,
        "numpy.masked": make_masked,
        "numpy.seed_sequence": make_seed_sequence,
        "numpy.bit_generator": make_bit_generator,
        "numpy.generator": make_generator,
        "numpy.random_state": make_random_state,
    }
    local_constructors = {"numpy.view": make_view}

    kinds = {
        "numpy.generic": objects.CONSTANT,
        "numpy.dtype": objects.CONSTANT,
        "numpy.ufunc": objects.CONSTANT,
        "numpy.random.bit_generator.BitGenerator": BitGenerator(),
        "numpy.random.bit_generator.SeedSequence": Seeds(),
        "numpy.random._generator.Generator": Modern(),
        "numpy.random.mtrand.RandomState": Legacy(),
    }
    switches = {
        "numpy errors": Switch(
            "numpy", lambda numpy: numpy.geterr(), lambda numpy, saved: numpy.seterr(**saved)
        )
    }
    may_hold_generators = False

    def recipe(self, value: Any) -> Recipe | None:
        """Only for NumPy's own classes, since it would lose what a subclass adds."""
        return _recipe(value) if type(value).__module__.partition(".")[0] == "numpy" else None

    def name_of(self, value: Any) -> str | None:
        return "masked" if type(value).__name__ == "MaskedConstant" else None

    def admits(self, value: Any) -> bool:
        return isinstance(value, np.ufunc)

    def local_recipe(self, value: Any) -> Recipe | None:
        if type(value).__name__ == "MaskedArray":  # here with the values under its mask
            return Recipe(make_masked, (value.data, *_masking(value)))
        if isinstance(value, np.dtype) and type(value).__module__.startswith("numpy"):
            # Storage format 1 had no extras, so its count must find no object in them.
            extras = (each for each in _extras(value) if type(each[1]) in ATOMS)
            return Recipe(make_dtype, (_describe(value), *extras))
        return None


ADAPTER = NumPy()
