"""polars. Frames and series travel in Arrow's file format, which needs no pyarrow.

A lazy frame or an expression does not travel: it is a program, which may read files or call any
function. `memory` finds where a series lies.
"""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from convoyfl.codec.adapter import Adapter, AllowList, Extent, Parts
from convoyfl.codec.classes import dotted, has_base
from convoyfl.codec.grammar import Recipe
from convoyfl.frameworks import common
from convoyfl.frameworks.polars import memory
from convoyfl.recovery.kinds import objects

_FRAME = "polars.dataframe.frame.DataFrame"
_SERIES = "polars.series.series.Series"


def make_frame(data: bytes) -> Any:
    import polars as pl

    try:
        # A column of objects is stored as their addresses, which must never be followed.
        if any(map(_holds_objects, pl.read_ipc_schema(io.BytesIO(data)).values())):
            raise ValueError("a polars frame holds Python objects")
        return pl.read_ipc(io.BytesIO(data))
    except pl.exceptions.PanicException as panic:  # which is no `Exception`
        raise ValueError(str(panic)) from None


def make_series(data: bytes) -> Any:
    return make_frame(data).to_series()


def _holds_objects(dtype: Any) -> bool:
    if hasattr(dtype, "fields"):
        return any(_holds_objects(field.dtype) for field in dtype.fields)
    return _holds_objects(dtype.inner) if hasattr(dtype, "inner") else bool(dtype.is_object())


def _written(frame: Any) -> bytes:
    import polars as pl

    if frame.width:
        frame = pl.DataFrame(list(map(_without_hidden_values, frame)))
    # In the newer layouts, texts come with the whole buffer that they were sliced from.
    data: bytes = frame.write_ipc(None, compat_level=pl.CompatLevel.oldest()).getvalue()
    return data


def _without_hidden_values(series: Any) -> Any:
    """A value that was made missing, as by `when().then()`, is still there behind a flag."""
    import polars as pl

    is_present = series.is_not_null()
    if not is_present.any():
        return series.clear(len(series))
    if series.dtype == pl.Struct and series.struct.fields:
        fields = list(map(_without_hidden_values, series.struct.unnest()))
        series = pl.DataFrame(fields).to_struct(series.name)
    if is_present.all():
        return series
    places = pl.select(pl.when(is_present).then(is_present.cum_sum() - 1)).to_series()
    return series.filter(is_present).gather(places)


def _series_parts(series: Any) -> Parts:
    """One that holds no numbers must be the same in every model."""
    import polars as pl

    if not (series.dtype.is_integer() or series.dtype.is_float()):
        return Parts({"values": repr(series.to_list())}, lambda means: series)
    if series.has_nulls():
        raise common.cannot_average_gaps("fill_null()")
    numbers = {"values": np.asarray(series)}
    return Parts(numbers, lambda means: pl.Series(series.name, means["values"], series.dtype))


class Polars(Adapter):
    tables = (_FRAME, _SERIES)
    how_to_copy = "x[numpy.arange(len(x))], since polars' clones share their memory"

    allowed = AllowList(
        classes=r"polars\.(datatypes\.classes\.(?!Object|Categories)\w+|schema\.Schema)",
        modules=r"polars\.(datatypes\.classes|schema)",
    )
    constructors = {"polars.frame": make_frame, "polars.series": make_series}

    kinds = {"polars.": objects.SEALED}

    def recipe(self, value: Any) -> Recipe | None:
        kind = dotted(type(value))
        if kind not in self.tables:
            return None
        frame = value if kind == _FRAME else value.to_frame()
        if any(map(_holds_objects, frame.dtypes)):
            return None
        return Recipe(make_frame if kind == _FRAME else make_series, (_written(frame),))

    def objection(self, value: Any) -> str | None:
        if has_base(type(value), "polars.lazyframe.frame.LazyFrame", "polars.expr.expr.Expr"):
            return (
                "is a polars query, which may read files or call functions where it is run. Hand "
                "on its result, such as a lazy frame's collect(), or write the query in the step."
            )
        return None

    def local_recipe(self, value: Any) -> Recipe | None:
        return common.as_pickled(value) if dotted(type(value)) in self.tables else None

    def extents(self, value: Any) -> Iterator[Extent]:
        for series in value.get_columns() if has_base(type(value), _FRAME) else [value]:
            if not _holds_objects(series.dtype):
                yield from memory.extents(series)

    def take_apart(self, value: Any) -> Parts | None:
        if has_base(type(value), _FRAME):
            return Parts(value.to_dict(), type(value))
        return _series_parts(value) if has_base(type(value), _SERIES) else None


ADAPTER = Polars()
