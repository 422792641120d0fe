"""What an Arrow array shares with others, and how to part it from them.

A slice keeps the buffers of the whole array. Even a filtered array keeps the whole's dictionary
and long texts, and a missing value may hide the one that it replaced.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from convoyfl.codec.adapter import Extent


def extents(array: Any) -> Iterator[Extent]:
    """The buffer that has an entry for each element. Only a slice of the array shares that."""
    import pyarrow as pa

    kind = array.type
    if array.null_count == len(array):
        return
    if isinstance(kind, pa.BaseExtensionType):
        yield from extents(array.storage)
    elif pa.types.is_struct(kind):
        for index in range(kind.num_fields):
            yield from extents(array.field(index))
    elif pa.types.is_fixed_size_list(kind) or pa.types.is_run_end_encoded(kind):
        yield from extents(array.values)
    elif (buffer := array.buffers()[1]) is not None:  # the first says which are missing
        yield Extent("cpu", buffer.address, buffer.address + buffer.size)


def own_elements(array: Any) -> Any:
    """An array of the same values, whose buffers hold nothing else."""
    import pyarrow as pa
    import pyarrow.compute as pc

    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, own_elements(array.storage))
    if pa.types.is_dictionary(kind):
        return _own_dictionary(array)
    if pa.types.is_struct(kind) and kind.num_fields:
        fields = list(map(own_elements, array.flatten()))
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=array.is_null())
    if pa.types.is_run_end_encoded(kind):
        return pc.run_end_encode(own_elements(pc.run_end_decode(array)), kind.run_end_type)
    if type(array) in (pa.ListArray, pa.LargeListArray, pa.ListViewArray, pa.LargeListViewArray):
        return _own_lists(array)
    taken = _take(array, np.arange(len(array)))
    if not kind.num_fields:
        return taken
    is_union = pa.types.is_union(kind)
    children = map(taken.field, range(kind.num_fields)) if is_union else [taken.values]
    buffers = taken.buffers()[: kind.num_buffers]
    return pa.Array.from_buffers(kind, len(taken), buffers, children=[*map(own_elements, children)])


def _take(array: Any, places: Any) -> Any:
    """Views of texts are turned into texts on the way, so that they point into a new buffer."""
    import pyarrow as pa

    if pa.types.is_string_view(array.type) or pa.types.is_binary_view(array.type):
        return array.cast(pa.large_binary()).take(places).cast(array.type)
    return array.take(places)


def _own_lists(array: Any) -> Any:
    sizes = array.value_lengths().fill_null(0).to_numpy()
    starts = np.insert(np.cumsum(sizes, dtype=sizes.dtype), 0, 0)
    layout = (starts[:-1], sizes) if hasattr(array, "sizes") else (starts,)
    values = own_elements(array.flatten())
    return type(array).from_arrays(*layout, values, array.type, mask=array.is_null())


def _own_dictionary(array: Any) -> Any:
    """An ordered dictionary is a scale, so it keeps the entries that are not used."""
    import pyarrow as pa
    import pyarrow.compute as pc

    indices = array.indices
    entries = array.dictionary
    if not array.type.ordered:
        used = indices.unique().drop_null().sort()
        indices = pc.index_in(indices, used).cast(indices.type)
        entries = _take(entries, used)
    return pa.DictionaryArray.from_arrays(
        own_elements(indices), own_elements(entries), ordered=array.type.ordered
    )
