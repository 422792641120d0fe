"""The bytes behind arrays and tensors, which any number of them may share.

An array is saved as a place in a region of memory, and a region is saved once. So views stay
views, also between NumPy and torch, and also where one lies in the first build and the other not.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class Buffer(NamedTuple):
    """Bytes to be saved that nothing else may share afterwards."""

    data: Bytes


class Span(NamedTuple):
    """The addresses that a NumPy array or a torch storage covers."""

    device: str
    start: int
    end: int
    owner: Any

    @classmethod
    def of(cls, owner: Any) -> "Span":
        if not isinstance(owner, np.ndarray):
            start = owner.data_ptr()
            return cls(str(owner.device), start, start + owner.nbytes(), owner)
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
        """A torch storage that is all of the region, if there is one."""
        for span in self.spans:
            if span.is_storage and span.end - span.start == self.size:
                return span.owner
        return None

    def is_intact(self) -> bool:
        """Whether its addresses may still be read: resizing an array in place moves it."""
        return all(Span.of(span.owner)[:3] == span[:3] for span in self.spans)

    def read(self) -> Bytes:
        """The bytes themselves, or on a GPU a copy of them."""
        if not self.size:
            return np.empty(0, np.uint8)
        if self.device != "cpu":
            copy: Bytes = as_tensor(self.spans[0].owner).cpu().numpy()
            return copy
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
            as_tensor(self.spans[0].owner).copy_(_torch().from_numpy(data))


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


def allocate(data: Bytes, device: str | None) -> Region:
    """A region with these bytes. With a `device` it is torch's own, which alone can be resized."""
    if device is None:
        return Region(Span.of(data))
    from convoyfl.codec.tensors import nearest_device

    storage = _torch().UntypedStorage(data.size, device=nearest_device(device))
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

    def storage(self) -> Any:
        if self.size == self.region.size and (whole := self.region.storage()) is not None:
            return whole
        return _torch().from_numpy(self.array()).untyped_storage()


def as_tensor(storage: Any) -> Any:
    torch = _torch()
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _torch() -> Any:
    import torch

    return torch
