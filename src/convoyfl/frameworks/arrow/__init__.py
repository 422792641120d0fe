"""Apache Arrow. `streams` turns its values into bytes, and `memory` knows what slices share."""

from collections.abc import Iterator
from typing import Any

from convoyfl.codec.adapter import Adapter, Extent, Parts
from convoyfl.codec.classes import has_base
from convoyfl.codec.grammar import Recipe
from convoyfl.frameworks import common
from convoyfl.frameworks.arrow import memory, streams
from convoyfl.recovery.kinds import objects, stores

_COLUMNS = ("pyarrow.lib.Array", "pyarrow.lib.ChunkedArray")
_TABLES = ("pyarrow.lib.RecordBatch", "pyarrow.lib.Table")
_OTHERS = ("Buffer", "Scalar", "DataType", "Field", "Schema")


def _table_parts(table: Any) -> Parts | None:
    columns = dict(zip(table.schema.names, table.columns, strict=True))
    if len(columns) < table.num_columns:  # some share a name, so they cannot be lined up
        return None
    make = type(table).from_arrays
    return Parts(columns, lambda means: make(list(means.values()), schema=table.schema))


def _column_parts(column: Any) -> Parts:
    """One that holds no numbers must be the same in every model."""
    import pyarrow as pa

    if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        return Parts({"values": repr(column.to_pylist())}, lambda means: column)
    if column.null_count:
        raise common.cannot_average_gaps("fill_null()")

    def put_together(means: Any) -> Any:
        array = pa.array(means["values"], column.type)
        return array if isinstance(column, pa.Array) else pa.chunked_array([array])

    return Parts({"values": column.to_numpy()}, put_together)


class Arrow(Adapter):
    tables = _COLUMNS + _TABLES
    how_to_copy = "copy.deepcopy() of it"

    constructors = {"arrow.value": streams.make_value}

    kinds = {
        **dict.fromkeys(tables, objects.CONSTANT),
        **{f"pyarrow.lib.{name}": objects.CONSTANT for name in _OTHERS},
        "pyarrow.parquet.core.ParquetFile": stores.Source(
            lambda file: objects.digest_of_pickle(file.metadata.to_dict())
        ),
    }

    def recipe(self, value: Any) -> Recipe | None:
        written = streams.write(value)
        return written and Recipe(streams.make_value, written)

    def objection(self, value: Any) -> str | None:
        if streams.form_of(value) is None:
            return None
        return (
            "has an Arrow type that would not arrive as it is. Register an extension type with "
            "pyarrow.register_extension_type() on every node, or cast it to a plainer type."
        )

    def local_recipe(self, value: Any) -> Recipe | None:
        return common.as_pickled(value) if streams.form_of(value) else None

    def extents(self, value: Any) -> Iterator[Extent]:
        for column in value.columns if has_base(type(value), *_TABLES) else [value]:
            for chunk in getattr(column, "chunks", [column]):
                yield from memory.extents(chunk)

    def take_apart(self, value: Any) -> Parts | None:
        if has_base(type(value), *_TABLES):
            return _table_parts(value)
        return _column_parts(value) if has_base(type(value), *_COLUMNS) else None


ADAPTER = Arrow()
