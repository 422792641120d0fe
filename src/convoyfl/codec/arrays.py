"""Recipes for NumPy, SciPy and pandas objects, whose own ways back trust the bytes too far."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convoyfl.codec.grammar import Recipe

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def recipe_for(value: Any) -> Recipe | None:
    if isinstance(value, np.generic):
        return Recipe(make_scalar, (np.asarray(value),), holds_objects=value.dtype.hasobject)
    if isinstance(value, np.dtype):
        return Recipe(make_dtype, (_describe(value),))
    kind = type(value)
    if kind is np.ndarray:  # only those that hold objects get here
        parts = value.dtype, value.shape, value.reshape(-1).tolist()
        return Recipe(make_object_array, parts, holds_objects=True)
    if kind in (np.memmap, np.matrix, np.recarray):
        return Recipe(make_subclass, (np.asarray(value), kind.__name__), holds_objects=True)
    if kind.__module__.startswith("numpy.ma") and kind.__name__ == "MaskedArray":
        return Recipe(
            make_masked, (value.filled(), value.mask, value.fill_value), holds_objects=True
        )
    if kind.__module__.startswith("numpy.random"):
        return _random_recipe(value)
    if kind.__module__ == "scipy.sparse._dok":
        return Recipe(make_dictionary_of_keys, (value.tocoo(),), holds_objects=True)
    if kind.__module__.startswith("pandas"):
        return _pandas_recipe(value)
    return None


def own_fields_only(array: NDArray[Any]) -> NDArray[Any]:
    """Between a record's fields lie those not selected, or whatever memory held before."""
    if array.dtype.names is None:
        return array
    clean = np.zeros(array.shape, array.dtype)

    def copy(source: NDArray[Any], target: NDArray[Any]) -> None:
        for name in source.dtype.names or ():
            copy(source[name], target[name])
        if source.dtype.names is None:
            target[...] = source

    copy(array, clean)
    return clean


def _describe(dtype: np.dtype[Any]) -> object:
    if dtype.subdtype:
        return dtype.subdtype
    if dtype.fields is None:
        return "T" if dtype.kind == "T" else dtype.str
    return {
        "names": list(dtype.names or ()),
        "formats": [dtype.fields[name][0] for name in dtype.names or ()],
        "offsets": [dtype.fields[name][1] for name in dtype.names or ()],
        "titles": [(*dtype.fields[name], None)[2] for name in dtype.names or ()],
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
    }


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


def _pandas_recipe(value: Any) -> Recipe | None:
    pandas = sys.modules["pandas"]
    if isinstance(value, pandas.MultiIndex):
        # A slice of such an index still holds every label of the whole.
        value = value.remove_unused_levels()
        parts = list(value.levels), list(value.codes), list(value.names)
        return Recipe(make_multi_index, parts, holds_objects=True)
    if isinstance(value, pandas.arrays.ArrowExtensionArray):
        return Recipe(make_pandas_array, (value.tolist(), value.dtype), holds_objects=True)
    if isinstance(value, pandas.ArrowDtype):
        return Recipe(make_arrow_dtype, (str(value.pyarrow_dtype),))
    return None


def make_scalar(array: NDArray[Any]) -> Any:
    return np.ndarray.view(array)[()]


def make_dtype(description: Any) -> Any:
    return np.dtype(description)


def make_object_array(dtype: np.dtype[Any], shape: tuple[int, ...], items: list[Any]) -> Any:
    array = np.empty(len(items), dtype)
    for index, item in enumerate(items):
        array[index] = item
    return array.reshape(shape)


def make_subclass(array: NDArray[Any], name: str) -> Any:
    return np.ndarray.view(
        array, {"matrix": np.matrix, "recarray": np.recarray, "memmap": np.ndarray}[name]
    )


def make_masked(data: NDArray[Any], mask: Any, fill_value: Any) -> Any:
    return np.ma.masked_array(data, mask, fill_value=fill_value)


def make_dictionary_of_keys(matrix: Any) -> Any:
    return type(matrix).todok(matrix)


def make_seed_sequence(state: dict[str, Any]) -> Any:
    if state["pool_size"] > 1024:
        raise ValueError("a seed sequence is too large")
    return np.random.SeedSequence(**state)


def make_bit_generator(state: dict[str, Any], seeds: Any = None) -> Any:
    name = _BIT_GENERATORS[_BIT_GENERATORS.index(state["bit_generator"])]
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


def make_multi_index(levels: list[Any], codes: list[Any], names: list[Any]) -> Any:
    import pandas

    return pandas.MultiIndex(levels, codes, names=names)


def make_pandas_array(items: list[Any], dtype: Any) -> Any:
    import pandas

    return pandas.array(items, dtype=dtype)


def make_arrow_dtype(name: str) -> Any:
    import pandas

    return pandas.ArrowDtype(pandas.api.types.pandas_dtype(f"{name}[pyarrow]").pyarrow_dtype)
