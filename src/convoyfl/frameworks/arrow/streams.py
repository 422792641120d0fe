"""Arrow's values in its own stream format. Each is written as a table, and read out of one."""

from collections.abc import Callable
from typing import Any, NamedTuple

from convoyfl.codec.classes import has_base
from convoyfl.frameworks.arrow import memory


class _Form(NamedTuple):
    """`wrap` gets `pyarrow` and a value, and gives a table. `unwrap` gets that table."""

    wrap: Callable[[Any, Any], Any]
    unwrap: Callable[[Any], Any]


def _without_rows(pa: Any, schema: Any) -> Any:
    return pa.Table.from_batches([], schema)


def _only_batch(table: Any) -> Any:
    import pyarrow as pa

    columns = [column.combine_chunks() for column in table.columns]
    return pa.RecordBatch.from_arrays(columns, schema=table.schema)


# By the name of the class, which is stored.
_FORMS = {
    "Table": _Form(lambda pa, table: table, lambda table: table),
    "RecordBatch": _Form(lambda pa, batch: pa.Table.from_batches([batch]), _only_batch),
    "ChunkedArray": _Form(lambda pa, column: pa.table({"": column}), lambda table: table[0]),
    "Array": _Form(
        lambda pa, array: pa.table({"": array}), lambda table: table[0].combine_chunks()
    ),
    "Scalar": _Form(lambda pa, item: pa.table({"": pa.repeat(item, 1)}), lambda table: table[0][0]),
    "Schema": _Form(_without_rows, lambda table: table.schema),
    "Field": _Form(
        lambda pa, field: _without_rows(pa, pa.schema([field])), lambda table: table.field(0)
    ),
    "DataType": _Form(
        lambda pa, kind: _without_rows(pa, pa.schema({"": kind})), lambda table: table[0].type
    ),
}


def form_of(value: Any) -> str | None:
    return next((name for name in _FORMS if has_base(type(value), f"pyarrow.lib.{name}")), None)


def write(value: Any) -> tuple[str, bytes] | None:
    """The arguments of `make_value`. None for what would not be read back as it is."""
    import pyarrow as pa

    form = form_of(value)
    if form is None:
        return None
    sink = pa.BufferOutputStream()
    try:
        table = _FORMS[form].wrap(pa, value)
        with pa.ipc.new_stream(sink, table.schema) as writer:
            for batch in table.to_batches():
                if columns := list(map(memory.own_elements, batch.columns)):
                    batch = pa.RecordBatch.from_arrays(columns, schema=table.schema)
                writer.write_batch(batch)
    except pa.ArrowException:
        return None
    stream = sink.getvalue().to_pybytes()
    # An extension type that was never registered is read back as the type that stores it.
    return (form, stream) if pa.ipc.open_stream(stream).schema == table.schema else None


def make_value(form: str, stream: bytes) -> Any:
    import pyarrow as pa

    table = pa.ipc.open_stream(pa.py_buffer(bytes(memoryview(stream)))).read_all()
    table.validate(full=True)  # the reader does not check that offsets stay within their buffers
    return _FORMS[form].unwrap(table)
