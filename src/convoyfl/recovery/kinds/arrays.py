"""NumPy's arrays, on which recovery's picture of memory is built."""

import mmap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from convoyfl.recovery.kinds import objects
from convoyfl.recovery.kinds.base import Kind, Label
from convoyfl.recovery.kinds.files import is_lasting
from convoyfl.recovery.memory import Span, address_of


class OverMemory(Kind):
    """Says how to read some memory. The bytes are watched and saved by region, not here."""

    has_signature = True

    def span(self, value: Any) -> Span:
        raise NotImplementedError

    def elements(self, value: Any) -> bytes:
        """Its own elements in order, wherever they lie in that memory."""
        raise NotImplementedError


class Array(OverMemory):
    name = "numpy.ndarray"

    def span(self, value: Any) -> Span:
        return Span.of(value)

    def elements(self, value: Any) -> bytes:
        return bytes(value.tobytes())

    def held(self, value: Any) -> Sequence[Any]:
        # A subclass has attributes, such as a masked array's mask. A memmap's only name its file.
        return () if type(value) in (np.ndarray, np.memmap) else [vars(value)]

    def labels(self, value: Any, held: Sequence[Any]) -> Iterable[Label]:
        return ["__dict__"] * len(held)

    def signature(self, value: Any) -> object:
        return value.shape, value.strides, value.dtype, value.flags.writeable

    def fingerprint(self, value: Any) -> object:
        return value.shape, str(value.dtype)

    def arguments(self, value: Any) -> Sequence[Any]:
        span = Span.of(value)
        kind = None if type(value) in (np.ndarray, np.memmap) else type(value)
        dtype = value.dtype.str if value.dtype.isbuiltin == 1 else value.dtype
        offset = 0 if value.flags.forc else address_of(value) - span.start
        return [span, kind, dtype, offset, value.flags.writeable, *value.shape, *value.strides]

    def filling(self, value: Any) -> Sequence[Any] | None:
        return self.held(value) or None

    def make(self, *arguments: Any) -> Any:
        place, kind, dtype, offset, is_writeable, *sizes = arguments
        shape = sizes[: len(sizes) // 2]
        strides = sizes[len(sizes) // 2 :]
        layout = (place.array(), offset, strides) if place.size else ()
        array = np.ndarray.__new__(kind or np.ndarray, shape, dtype, *layout)
        array.flags.writeable = is_writeable
        return array

    def fill(self, value: Any, filling: list[Any]) -> None:
        value.__dict__ = filling[0]


class MappedFile(Array):
    """A whole `np.memmap`. One that is written is saved too, so that it goes back with the rest."""

    name = "numpy.memmap"

    def arguments(self, value: Any) -> Sequence[Any]:
        is_read_only = value.mode == "r"
        content = None if is_read_only else Span.of(value)
        order = "C" if value.flags.c_contiguous else "F"
        return [content, str(value.filename), value.dtype, value.offset, value.shape, order]

    def make(self, *arguments: Any) -> Any:
        content, path, dtype, offset, shape, order = arguments
        array = np.memmap(path, dtype, "r+" if content else "r", offset, shape, order)
        if content:
            array.reshape(-1, order=order).view(np.uint8)[:] = content.array()
        return array


class PlainArray(Kind):
    """A shorter form for one that `is_plain`. Its arguments are its memory, dtype and shape."""

    name = "plain array"

    def make(self, *arguments: Any) -> Any:
        place, dtype, *shape = arguments
        return np.ndarray(shape, dtype, place.array())


def is_plain(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "fiubc" and value.flags.carray


class ObjectArray(Kind):
    name = "array of objects"
    is_patchable = True

    def held(self, value: Any) -> Sequence[Any]:
        return list(value.flat)

    def labels(self, value: Any, held: Sequence[Any]) -> Iterable[Label]:
        return range(len(held))

    def arguments(self, value: Any) -> Sequence[Any]:
        return value.shape  # type: ignore[no-any-return]

    def make(self, *arguments: Any) -> Any:
        return np.empty(arguments, object)

    def fill(self, value: Any, filling: list[Any]) -> None:
        value[...] = np.fromiter(filling, object, len(filling)).reshape(value.shape)


def choose(value: Any) -> Kind:
    if type(value) is np.memmap and isinstance(value.base, mmap.mmap) and value.mode != "c":
        return MAPPED_FILE if value.filename and is_lasting(Path(value.filename)) else ARRAY
    if not value.dtype.hasobject:
        return ARRAY
    return OBJECT_ARRAY if type(value) is np.ndarray and value.dtype == object else objects.SEALED


ARRAY = Array()
MAPPED_FILE = MappedFile()
PLAIN_ARRAY = PlainArray()
OBJECT_ARRAY = ObjectArray()
