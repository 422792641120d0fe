"""pandas."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from convoyfl.codec.adapter import Adapter, AllowList, Extent
from convoyfl.codec.grammar import Recipe
from convoyfl.codec.views import extents_of
from convoyfl.protocol.messages import new_hash
from convoyfl.recovery.kinds import objects

_FRAME = "pandas.core.generic.NDFrame"

# They hold caches and C parts that only their own way of pickling can tell from data.
_SEALED = (
    "pandas.core.indexes.base.Index",
    "pandas.Index",
    "pandas.core.arrays.",
    "pandas.arrays.",
    "pandas.core.dtypes.",
    "pandas._libs.tslibs.",
    "pandas.api.extensions.",
)


def make_multi_index(levels: list[Any], codes: list[Any], names: list[Any]) -> Any:
    import pandas

    return pandas.MultiIndex(levels, codes, names=names)


def make_array(items: list[Any], dtype: Any) -> Any:
    import pandas

    return pandas.array(items, dtype=dtype)


def make_arrow_dtype(name: str) -> Any:
    import pandas

    return pandas.ArrowDtype(pandas.api.types.pandas_dtype(f"{name}[pyarrow]").pyarrow_dtype)


class Frame(objects.Sealed):
    """A data frame or a series."""

    def fingerprint(self, value: Any) -> object:
        """By its values: one that is read back from a cache has its blocks laid out otherwise."""
        import pandas

        with suppress(TypeError):  # it holds what pandas cannot hash
            rows = pandas.util.hash_pandas_object(value).to_numpy()
            columns = repr(list(getattr(value, "columns", ())))
            return new_hash(rows).digest(), columns
        return self.signature(value)


def _is_pandas_own(kind: type) -> bool:
    """A user's subclass is not: it may have attributes that pandas knows nothing of."""
    return kind.__module__.partition(".")[0] == "pandas"


class Pandas(Adapter):
    tables = (_FRAME,)

    allowed = AllowList(
        classes=(
            r"pandas\.(core\.(frame|series|flags|indexes|arrays|dtypes|internals)|_libs)\b[\w.]*"
            r"|pandas\.(arrays\.\w+|api\.typing\.NA\w*|DataFrame|Series|Categorical|DateOffset)"
            r"|pandas\.(\w*Index|\w+Dtype|Time\w+|Period|Interval)"
        ),
        callables=(
            r"pandas\.(core\.indexes|_libs)[\w.]*\.(_new_\w*Index|_unpickle_\w+|_\w+_unpickle)"
            r"|pandas\._libs[\w.]*\.(__pyx_unpickle_\w+|newObj)"
        ),
        values=r"pandas(\._libs\.[\w.]+)?\.(NA|NaT)",
        modules=r"pandas|pandas\.(arrays|core|_libs)(\.\w+)*",
    )
    constructors = {
        "pandas.multi_index": make_multi_index,
        "pandas.array": make_array,
        "pandas.arrow_dtype": make_arrow_dtype,
    }

    kinds = {_FRAME: Frame(), **dict.fromkeys(_SEALED, objects.SEALED)}

    def recipe(self, value: Any) -> Recipe | None:
        import pandas

        if not _is_pandas_own(type(value)):
            return None
        if isinstance(value, pandas.MultiIndex):
            # A slice of such an index still holds every label of the whole.
            value = value.remove_unused_levels()
            parts = list(value.levels), list(value.codes), list(value.names)
            return Recipe(make_multi_index, parts, holds_objects=True)
        if isinstance(value, pandas.arrays.ArrowExtensionArray):
            return Recipe(make_array, (value.tolist(), value.dtype), holds_objects=True)
        if isinstance(value, pandas.ArrowDtype):
            return Recipe(make_arrow_dtype, (str(value.pyarrow_dtype),))
        return None

    def is_leaf(self, kind: type) -> bool:
        """Frames derived from one another share immutable inner parts, such as their index."""
        return _is_pandas_own(kind)

    def extents(self, value: Any) -> Iterator[Extent]:
        """Those of a frame's columns. Its index is shared by all that is computed from it."""
        for block in value._mgr.blocks:
            # Even a copy of Arrow-backed text shares its memory. But only views share `refs`,
            # pandas' record of a block's views, so that object stands in for the memory.
            if hasattr(block.values, "_pa_array") and getattr(block, "refs", None) is not None:
                yield Extent("pandas", id(block.refs), id(block.refs) + 1)
            yield from extents_of(_array_behind(block.values))


def _array_behind(values: Any) -> Any:
    """Dates, categories and nullable numbers wrap a NumPy array."""
    for name in ("_ndarray", "_data"):
        if (array := getattr(values, name, None)) is not None:
            return array
    return values


ADAPTER = Pandas()
