"""The bytes behind arrays and tensors, which any number of them may share.

An array is saved as a place in a region of memory, and a region is saved once. So views stay
views, also across libraries, and also where one lies in the first build and the other not.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from convoyfl.codec import libraries
from convoyfl.codec.adapter import Adapter

Bytes = NDArray[np.uint8]


class Buffer(NamedTuple):
    """Bytes to be saved that nothing else may share afterwards."""

    data: Bytes


class Span(NamedTuple):
    """The addresses that a NumPy array or the storage behind a library's tensors covers."""

    device: str
    start: int
    end: int
    owner: Any

    @classmethod
    def of(cls, owner: Any) -> "Span":
        if not isinstance(owner, np.ndarray):
            return cls(*_adapter_of(owner).storage_extent(owner), owner)
        if owner.flags.forc:
            start = address_of(owner)
            return cls("cpu", start, start + owner.nbytes, owner)
        return cls("cpu", *byte_bounds(owner), owner)

    @property
    def is_storage(self) -> bool:
        return not isinstance(self.owner, np.ndarray)


def address_of(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


class _Exposed:
    """Shows NumPy some addresses as bytes, and keeps their owner alive meanwhile."""

    def __init__(self, start: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "data": (start, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }


class Region:
    """Spans that overlap, and so lie in one allocation."""

    def __init__(self, span: Span) -> None:
        self.device = span.device
        self.start = span.start
        self.end = span.end
        self.spans = [span]
        self._bytes: Bytes | None = None

    @property
    def size(self) -> int:
        return self.end - self.start

    def contains(self, span: Span) -> bool:
        return self.device == span.device and self.start <= span.start < span.end <= self.end

    def storage(self) -> Any:
        """A library's storage that is all of the region, if there is one."""
        for span in self.spans:
            if span.is_storage and span.end - span.start == self.size:
                return span.owner
        return None

    def storage_place(self) -> str | None:
        """The library and device of that storage, such as "torch cuda:0"."""
        storage = self.storage()
        if storage is None:
            return None
        return f"{libraries.library_of(type(storage).__module__)} {self.device}"

    def is_intact(self) -> bool:
        """Whether its addresses may still be read: resizing an array in place moves it."""
        return all(Span.of(span.owner)[:3] == span[:3] for span in self.spans)

    def read(self) -> Bytes:
        """The bytes themselves, or on a GPU a copy of them."""
        if not self.size:
            return np.empty(0, np.uint8)
        if self.device != "cpu":
            storage = self.spans[0].owner
            return _adapter_of(storage).read_storage(storage)
        if self._bytes is None:
            self._bytes = np.asarray(_Exposed(self.start, self.size, self.spans))
        return self._bytes

    def let_go(self) -> None:
        self.spans = []
        self._bytes = None

    def write(self, data: Bytes) -> None:
        if data.size != self.size:
            raise ValueError("it has another size")
        if self.device == "cpu":
            self.read()[:] = data
        else:
            storage = self.spans[0].owner
            _adapter_of(storage).write_storage(storage, data)


def merge(spans: Iterable[Span]) -> list[Region]:
    """The regions that these spans make up, in the order of their addresses."""
    regions: list[Region] = []
    for span in sorted(spans, key=lambda span: (span.device, span.start, -span.end)):
        last = regions[-1] if regions else None
        if last and last.device == span.device and span.start < last.end:
            last.end = max(last.end, span.end)
            last.spans.append(span)
        else:
            regions.append(Region(span))
    return regions


def allocate(data: Bytes, storage_place: str | None) -> Region:
    """A region with these bytes. A storage is made anew, since only then can it be resized."""
    if storage_place is None:
        return Region(Span.of(data))
    library, device = storage_place.split()
    storage = libraries.adapter(library).new_storage(data.size, device)
    region = Region(Span.of(storage))
    region.write(data)
    return region


class Location(NamedTuple):
    """What a saved `Span` or `Buffer` becomes when it is read back."""

    region: Region
    offset: int
    size: int

    def array(self) -> Bytes:
        return self.region.read()[self.offset : self.offset + self.size]


def _adapter_of(storage: Any) -> Adapter:
    return libraries.of_type(type(storage))[0]
