"""The state of one reading of a join: where it is, what it doubts, and who the sites are."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from convoyfl.codec.walk import is_tensor_type
from convoyfl.flow.joins.values import OUTSIDE, Axis, Doubt, Loop, Suspicion, Value


@dataclass(frozen=True)
class Attendance:
    """Who was asked and who is missing. All three are empty for a reading before the run."""

    everyone: Collection[str] = ()
    asked: Collection[str] = ()
    absent: Collection[str] = ()


class Reading:
    """What the reader has found so far. The join may run if no doubt is left at the end."""

    def __init__(self, attendance: Attendance) -> None:
        self.attendance = attendance
        self.where = ""
        self.node = 0  # the identity of the expression being read
        self.loops: list[Loop] = []
        self.reads_absent = False
        self.is_later_round = False  # one that is taken to have every site
        self.checks_presence = False  # the code has asked whether some site is there
        self.doubts: dict[Doubt, bool] = {}  # each with whether it may yet be withdrawn
        self._everyone = set(attendance.everyone)
        # The numbers that may stand for all the sites. 0 and 1 occur too often by chance.
        self._sizes = {len(attendance.everyone), len(attendance.asked)} - {0, 1}

    # Doubts

    def doubt(self, problem: str, *, certain: bool = False) -> None:
        """Raise a doubt at the current line, which nothing can withdraw."""
        self.doubts[Doubt(self.where, problem, certain)] = False

    def suspect(self, total: Value, factor: Doubt) -> Value:
        """Doubt a scaled total for now. Dividing it by another total will withdraw the doubt."""
        doubt = replace(factor, raised_at=self.node)
        # Weights that were divided by the wrong thing are better told of at the division.
        if factor.suspicion >= Suspicion.WEIGHT:
            self.withdraw([each for each in total.doubts if each.suspicion is Suspicion.WEIGHT])
        self.doubts.setdefault(doubt, True)
        return total.but(factor=None, doubts=total.doubts | {doubt})

    def withdraw(self, doubts: Collection[Doubt]) -> None:
        """Drop those of these doubts that `suspect` raised and nothing has confirmed."""
        for doubt in doubts:
            if self.doubts.get(doubt):
                del self.doubts[doubt]

    def confirm(self, doubts: Collection[Doubt]) -> None:
        """A false average has been kept, so no later use of it can make it right."""
        for doubt in doubts:
            if doubt in self.doubts and doubt.suspicion is Suspicion.SITE_COUNT:
                self.doubts[doubt] = False

    def fills_in(self) -> None:
        """Note that a search of `inputs` gives a filler when made for an absent site."""
        if self.loops and self.loops[-1].axis is Axis.ALL:
            self.loops[-1].axis = Axis.PADDED

    # What live values say about the sites

    def describe(self, live: Any) -> Value:
        """The description of an object that exists before the join runs."""
        value = Value(known=live, stored=True, is_list=type(live) in (list, tuple))
        if not self._lists_sites(live):
            return value
        name = Value(name_of=Axis.ALL)
        if isinstance(live, dict):
            return value.but(axis=Axis.ALL, key=name, item=self.item_of(live))
        return value.but(axis=Axis.ALL, item=name)

    def item_of(self, live: Any) -> Value:
        """Any one item of a live collection."""
        if length_of(live) not in self._sizes or not _is_plain_collection(live):
            return Value(stored=True)
        items = list(live.values() if isinstance(live, Mapping) else live)
        if not all(isinstance(each, Real) for each in items) or set(items) == {1}:
            return Value(stored=True)
        is_whole = any(math.isclose(sum(items), whole, rel_tol=0.02) for whole in (1, len(items)))
        return Value(stored=True, shares=int(is_whole))

    def is_site_count(self, value: Value) -> bool:
        """Whether this is, or by its value may be, the number of all the sites."""
        return value.from_all or value.number in self._sizes

    def is_equal_share(self, number: float) -> bool:
        """Whether this is one site's part of 1, or of 100%. People write a third as 0.33."""
        shares = [whole / size for size in self._sizes for whole in (1, 100)]
        return any(math.isclose(abs(number), share, rel_tol=0.03) for share in shares)

    def has_item_for_all(self, value: Value) -> bool:
        """Whether this is, or by its length may be, a list over all the sites."""
        if value.axis:
            return not value.is_partial
        length = len(value.parts) if value.is_list and value.parts else length_of(value.known)
        return value.key is None and not isinstance(value.known, Mapping) and length in self._sizes

    def has_number_for_all(self, value: Value) -> bool:
        """Like `has_item_for_all`, but only for a live list or vector of plain numbers."""
        is_listed = self.has_item_for_all(value) and _is_plain_collection(value.known)
        return is_listed and all(isinstance(each, Real) for each in value.known)

    def exceeds_site_count(self, number: float) -> bool:
        return number > max(self._sizes, default=0)

    def all_sites(self) -> Value:
        """The description of `self.runtime.collaborators`."""
        names = list(self.attendance.everyone)
        unnamed = OUTSIDE.but(axis=Axis.ALL, item=Value(name_of=Axis.ALL), is_list=True)
        return self.describe(names) if names else unnamed

    def _lists_sites(self, live: Any) -> bool:
        if not _is_plain_collection(live) or not 0 < (length_of(live) or 0) <= len(self._everyone):
            return False
        return all(isinstance(each, str) and each in self._everyone for each in live)


def is_array(live: Any) -> bool:
    return isinstance(live, np.ndarray) or is_tensor_type(type(live))


def length_of(live: Any) -> int | None:
    """The length of a collection, where asking for it runs none of the user's code."""
    if is_array(live):
        return live.shape[0] if live.ndim else None
    return len(live) if _is_plain_collection(live) else None


def _is_plain_collection(live: Any) -> bool:
    is_builtin = type(live).__module__ in ("builtins", "collections", "numpy")
    return is_builtin and isinstance(live, Collection) and not isinstance(live, str | bytes)
