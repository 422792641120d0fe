"""Where the elements of a series lie. polars tells that only through Arrow's C stream interface."""

import ctypes
import functools
from collections.abc import Iterator
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_int64, c_void_p
from typing import Any

from convoyfl.codec.adapter import Extent

# The size of an element's entry in a chunk's second buffer, by the name of its physical type. A
# text's entry is a view of it, and a list's is where it starts.
_BITS = {"Boolean": 1, "String": 128, "Binary": 128, "List": 64} | {
    f"{kind}{bits}": bits for kind in ("Int", "UInt", "Float") for bits in (8, 16, 32, 64, 128)
}


class _Chunk(ctypes.Structure):
    """The interface's `ArrowArray`."""

    _fields_ = [
        ("length", c_int64),
        ("null_count", c_int64),
        ("offset", c_int64),
        ("n_buffers", c_int64),
        ("n_children", c_int64),
        ("buffers", POINTER(c_void_p)),
        ("children", POINTER(c_void_p)),
        ("dictionary", c_void_p),
        ("release", CFUNCTYPE(None, c_void_p)),
        ("private_data", c_void_p),
    ]


class _Stream(ctypes.Structure):
    """The start of the interface's `ArrowArrayStream`."""

    _fields_ = [("get_schema", c_void_p), ("get_next", CFUNCTYPE(c_int, c_void_p, c_void_p))]


_address_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def extents(series: Any) -> Iterator[Extent]:
    """The entries of its elements, which only a slice or a clone of it shares."""
    return (extent for extent in _extents(series) if extent.start not in _shared_zeros())


@functools.cache
def _shared_zeros() -> set[int]:
    """Where the one buffer starts that polars uses for many unrelated columns of zeros."""
    import polars as pl

    one, other = (pl.repeat(False, 1, eager=True) for _ in range(2))
    return {each.start for each in set(_extents(one)) & set(_extents(other))}


def _extents(series: Any) -> Iterator[Extent]:
    # Other types are converted on their way out, which would give the address of a copy.
    series = series.to_physical()
    capsule = series.__arrow_c_stream__()  # it frees the stream, so it must outlive the loop
    address = _address_in(capsule, b"arrow_array_stream")
    stream = _Stream.from_address(address)
    chunk = _Chunk()
    while stream.get_next(address, byref(chunk)) == 0 and chunk.release:
        found = list(_extents_in(chunk, series.dtype))
        chunk.release(byref(chunk))
        yield from found


def _extents_in(chunk: _Chunk, dtype: Any) -> Iterator[Extent]:
    if chunk.null_count == chunk.length:  # it has no elements to give away
        return
    name = type(dtype).__name__
    if name in ("Struct", "Array"):
        inner = [field.dtype for field in dtype.fields] if name == "Struct" else [dtype.inner]
        for index, each in enumerate(inner):
            yield from _extents_in(_Chunk.from_address(chunk.children[index]), each)
    elif bits := _BITS.get(name):
        start = chunk.buffers[1] + chunk.offset * bits // 8
        yield Extent("cpu", start, start + max(chunk.length * bits // 8, 1))
