"""pandas."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from convoyfl.codec.adapter import Adapter, AllowList, Extent, Parts, Switch
from convoyfl.codec.classes import has_base
from convoyfl.codec.grammar import Recipe
from convoyfl.codec.views import extents_of
from convoyfl.frameworks import common
from convoyfl.frameworks.arrow import streams
from convoyfl.protocol.messages import new_hash
from convoyfl.recovery.kinds import objects
from convoyfl.recovery.kinds.base import ATOMS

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


def make_multi_index(
    levels: list[Any], codes: list[Any], names: list[Any], sortorder: int | None = None
) -> Any:
    import pandas

    return pandas.MultiIndex(levels, codes, sortorder, names)


def make_array(items: list[Any], dtype: Any) -> Any:
    import pandas

    return pandas.array(items, dtype=dtype)


def make_arrow_array(form: str, stream: bytes) -> Any:
    import pandas

    return pandas.arrays.ArrowExtensionArray(streams.make_value(form, stream))


def make_arrow_dtype(stored: bytes | str) -> Any:
    """Storage format 1 has the type's name, and later ones a stream."""
    import pandas

    if isinstance(stored, bytes):
        return pandas.ArrowDtype(streams.make_value("DataType", stored))
    if stored == "string":  # with "[pyarrow]" this name stands for another dtype
        stored = "utf8"
    return pandas.ArrowDtype(pandas.api.types.pandas_dtype(f"{stored}[pyarrow]").pyarrow_dtype)


def make_text_dtype(storage: str, is_missing_nan: bool) -> Any:
    """pandas keeps texts in Arrow's arrays wherever it can, and else in Python's strings."""
    import pandas

    missing = {"na_value": np.nan} if is_missing_nan else {}
    try:
        return pandas.StringDtype(storage, **missing)
    except ImportError:
        return pandas.StringDtype("python", **missing)


def make_repeated_time(first: Any) -> Any:
    """The later of two moments that a clock shows alike, when it is put back."""
    import pandas

    return pandas.Timestamp.replace(first, fold=1)


def _is_repeated_time(value: Any) -> bool:
    """With a time zone, pandas works that out again. Without one, its pickle forgets it."""
    import pandas

    return type(value) is pandas.Timestamp and value.fold == 1 and value.tz is None


def _item_by_item(array: Any) -> Recipe:
    return Recipe(make_array, (array.tolist(), array.dtype), holds_objects=True)


def _frame_parts(frame: Any) -> Parts | None:
    if not frame.columns.is_unique:
        return None

    def put_together(means: Any) -> Any:
        averaged = frame.copy()
        for position, column in enumerate(means.values()):
            averaged.isetitem(position, column.array)
        return averaged

    return Parts(dict(frame.items()), put_together)


def _series_parts(series: Any) -> Parts:
    """Its labels must be the same in every model, and so must values that are no numbers."""
    labels = {"index": repr(series.index.tolist())}
    if series.dtype.kind not in "iufc":
        return Parts(labels | {"values": repr(series.tolist())}, lambda means: series.copy())
    if not isinstance(series.dtype, np.dtype) and series.hasnans:
        raise common.cannot_average_gaps("fillna()")

    def put_together(means: Any) -> Any:
        averaged = series.copy()
        averaged.iloc[:] = means["values"]
        return averaged

    numbers = series.to_numpy(getattr(series.dtype, "numpy_dtype", None))
    return Parts(labels | {"values": numbers}, put_together)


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

    def shareable(self, value: Any) -> list[Any]:
        return [array for array, is_copied in _writable_blocks(value) if not is_copied]

    def copied(self, value: Any) -> list[Any]:
        return [array for array, is_copied in _writable_blocks(value) if is_copied]


def _writable_blocks(frame: Any) -> Iterator[tuple[Any, bool]]:
    """Each array, and whether it comes back as a copy.

    pandas pickles a copy of one with gaps, and one that two frames have must part when written.
    """
    for block in frame._mgr.blocks:
        array = _array_behind(block.values)
        if type(array) is np.ndarray and array.flags.writeable and not array.dtype.hasobject:
            yield array, block.refs.has_reference() or not array.flags.forc


def _read_options(pandas: Any) -> dict[str, Any]:
    """Those that are plain data, by their full names."""
    groups = [("", pandas._config.config._global_config)]
    found = {}
    for prefix, group in groups:
        for name, value in group.items():
            if type(value) is dict:
                groups.append((f"{prefix}{name}.", value))
            elif type(value) in ATOMS:
                found[prefix + name] = value
    return found


def _write_options(pandas: Any, saved: dict[str, Any]) -> None:
    present = _read_options(pandas)
    for name in saved.keys() & present.keys():
        if saved[name] != present[name]:
            pandas.set_option(name, saved[name])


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
        "pandas.arrow_array": make_arrow_array,
        "pandas.text_dtype": make_text_dtype,
        "pandas.repeated_time": make_repeated_time,
    }

    kinds = {_FRAME: Frame(), **dict.fromkeys(_SEALED, objects.SEALED)}
    switches = {"pandas options": Switch("pandas", _read_options, _write_options)}

    def recipe(self, value: Any) -> Recipe | None:
        import pandas

        if not _is_pandas_own(type(value)):
            return None
        if isinstance(value, pandas.MultiIndex):
            # A slice of such an index still holds every label of the whole.
            used = value.remove_unused_levels()
            parts = list(used.levels), list(used.codes), list(used.names), value.sortorder
            return Recipe(make_multi_index, parts, holds_objects=True)
        if isinstance(value, pandas.arrays.ArrowExtensionArray):
            if isinstance(value.dtype, pandas.StringDtype):  # the receiver may have no pyarrow
                return _item_by_item(value)
            written = streams.write(value.__arrow_array__())
            return written and Recipe(make_arrow_array, written)
        if isinstance(value, pandas.ArrowDtype):
            written = streams.write(value.pyarrow_dtype)
            return written and Recipe(make_arrow_dtype, written[1:])
        if isinstance(value, pandas.StringDtype):
            return Recipe(make_text_dtype, (value.storage, value.na_value is not pandas.NA))
        if _is_repeated_time(value):
            return Recipe(make_repeated_time, (value.replace(fold=0),))
        return None

    def local_recipe(self, value: Any) -> Recipe | None:
        """Those that storage format 1 counted with."""
        import pandas

        if not _is_pandas_own(type(value)):
            return None
        if isinstance(value, pandas.arrays.ArrowExtensionArray):
            return _item_by_item(value)
        if isinstance(value, pandas.StringDtype) or _is_repeated_time(value):
            return common.as_pickled(value)
        return None

    def take_apart(self, value: Any) -> Parts | None:
        if not has_base(type(value), _FRAME):
            return None
        return _frame_parts(value) if value.ndim == 2 else _series_parts(value)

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
