"""Gives each piece of memory that a `Script` names its place, and stores each region once."""

from bisect import bisect_right
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convoyfl.codec.buffers import IN_SKELETON, Packer
from convoyfl.recovery.first_build import Area
from convoyfl.recovery.memory import Buffer, Bytes, Region, Span, merge

Piece = Span | Buffer | NDArray[Any]  # an array stands for its own span


class Regions:
    """A piece lies in an area of the first build, in a region with other new ones, or alone."""

    def __init__(self, areas: list[Area], pieces: list[Piece], packer: Packer) -> None:
        self.table: list[Any] = []
        self._packer = packer
        self._areas = [area for area in areas if not area.is_gone and area.region.size]
        self._numbers: dict[int, int] = {}
        self._homes: dict[int, tuple[Area | Region, Span]] = {}  # by the piece's id
        # Arrays that own their memory cannot overlap one another.
        shareable = [each for each in pieces if not isinstance(each, Buffer)]
        if self._areas or any(isinstance(p, Span) or p.base is not None for p in shareable):
            self._find_homes(shareable)

    def place(self, pieces: list[Piece], is_whole: bool) -> list[tuple[int, int, int]]:
        """With `is_whole`, unchanged memory of the first build is stored too."""
        places = []
        for piece in pieces:
            if id(piece) in self._homes:
                home, span = self._homes[id(piece)]
                start = (home.region if isinstance(home, Area) else home).start
                number = self._number(home, is_whole)
                places.append((number, span.start - start, span.end - span.start))
            else:
                data: Any = piece.data if isinstance(piece, Buffer) else piece
                places.append((len(self.table), 0, data.nbytes))
                self.table.append((None, None, self._store(data), None))
        return places

    def add_changed(self) -> None:
        for area in self._areas:
            if area.is_changed:
                self._number(area, is_whole=False)

    def _find_homes(self, pieces: list[Any]) -> None:
        self._areas.sort(key=lambda area: (area.region.device, area.region.start))
        starts = [(area.region.device, area.region.start) for area in self._areas]
        new: dict[int, Any] = {}
        spans = []
        for piece in pieces:
            span = piece if isinstance(piece, Span) else Span.of(piece)
            at = bisect_right(starts, (span.device, span.start)) - 1
            if at >= 0 and self._areas[at].region.contains(span):
                self._homes[id(piece)] = self._areas[at], span
            else:
                new[id(span)] = piece
                spans.append(span)
        for region in merge(spans):
            for span in region.spans:
                if len(region.spans) > 1 or new[id(span)] is span:
                    self._homes[id(new[id(span)])] = region, span

    def _number(self, home: Area | Region, is_whole: bool) -> int:
        if id(home) not in self._numbers:
            self._numbers[id(home)] = len(self.table)
            key = None
            root = None
            is_needed = True
            region = home.region if isinstance(home, Area) else home
            if isinstance(home, Area):
                key = home.key
                root = home.root if home.is_changed else None
                is_needed = home.is_changed or (is_whole and not home.is_frozen)
            data = self._store(region.read()) if is_needed else None
            self.table.append((key, root, data, region.storage_place()))
        return self._numbers[id(home)]

    def _store(self, data: NDArray[Any]) -> bytes | int:
        if data.nbytes < IN_SKELETON:
            return data.tobytes()
        raw: Bytes = data.reshape(-1).view(np.uint8)
        return self._packer.add(raw)
