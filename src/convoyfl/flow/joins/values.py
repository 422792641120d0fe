"""What is known of a value without computing it.

The central idea is borrowed from dimensional analysis. A value's `degree` says how it grows with
the number of sites that reported: a site's loss has degree 0, the sum of the losses and
`len(inputs)` have degree 1, and their quotient has degree 0 again. An honest average always comes
back to degree 0. One that divides by 3 does not.
"""

import functools
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, auto
from numbers import Real
from typing import Any

UNKNOWN: Any = object()

Slot = tuple[int, str]  # a variable or attribute: the identity of its owner, and its name


class Axis(Enum):
    """The sites for which a collection has an item."""

    REPORTED = auto()  # those in `inputs`
    ALL = auto()  # absent ones too
    PADDED = auto()  # all, with a filler in place of each absent site's result


class Suspicion(IntEnum):
    """How much a factor looks like knowledge of the sites."""

    RATE = 1  # a plain fraction, which is innocent as the size of a descent from stored state
    WEIGHT = 2  # a divisor or a site's weight, which may have been chosen with all sites in mind
    SITE_COUNT = 3


@dataclass(frozen=True)
class Doubt:
    """A place where an absence may mislead the code."""

    where: str
    problem: str
    certain: bool = False  # whatever the live values are
    suspicion: Suspicion = Suspicion.SITE_COUNT
    raised_at: int = 0  # tells apart the totals that one factor went into


@dataclass(eq=False)
class Loop:
    """A loop over sites. What its body does may change what it is taken to run over."""

    axis: Axis
    filtered: bool = False  # the body tests what a site reported
    by_name: bool = False  # it runs over all the sites, and the body asks which of them reported


@dataclass(frozen=True, eq=False)
class Value:
    """The description of a value: where it comes from, how it grows, and how it is laid out."""

    # Where it comes from.
    known: Any = UNKNOWN  # the live object or the constant
    stored: bool = False  # comes from state that was there before the join
    reported: bool = False  # comes from what the sites sent

    # How its size depends on the sites.
    degree: float = 0
    counted: bool = False  # made by counting `inputs`, as its length and its positions are
    position: bool = False  # is a position in `inputs`
    filtered: bool = False  # covers only the sites that passed a test
    running: bool = False  # a total that was added to stored state
    opaque: bool = False  # made from all the results by an unknown rule, so it may be a total
    from_all: bool = False  # made from the number of all the sites
    shares: int = 0  # how often it was multiplied by shares that are whole only with every site
    factor: Doubt | None = None  # harmless unless this value goes into a total
    doubts: frozenset[Doubt] = frozenset()  # withdrawn if this total is divided by another

    # Which site it belongs to.
    each: bool = False  # belongs to the site that a loop is at
    is_end: bool = False  # belongs to whichever site is first, or last, in `inputs`
    name_of: Axis | None = None  # is the name of one of these sites
    carried: tuple[Loop, ...] = ()  # the loops that hand it from one site to the next

    # What it holds, if it is a collection.
    axis: Axis | None = None  # the sites for which it has an item
    dimension: int = 0  # where the axis lies in an array
    ranked: bool = False  # sorted by what the sites reported, so no position is any site's own
    item: "Value | None" = None  # stands for all the items
    key: "Value | None" = None  # stands for all the keys of a dict
    parts: Mapping[Hashable, "Value"] = field(default_factory=dict)  # items with constant keys
    is_list: bool = False  # so `*` repeats it and `+` extends it
    is_table: bool = False  # its `parts` are columns, which are matched up row by row

    # What it shares its memory with.
    home: Slot | None = None  # the variable that a change in place would also change
    is_part: bool = False  # of its home, rather than the whole

    def but(self, **changes: Any) -> "Value":
        return replace(self, **changes)

    @property
    def number(self) -> float | None:
        if isinstance(self.known, Real) and abs(self.known) < 1e300:  # type: ignore[operator]
            return float(self.known)
        return None

    @property
    def is_partial(self) -> bool:
        """Whether it has an item for each site that reported, and for no other."""
        return self.axis is Axis.REPORTED

    @property
    def is_outside(self) -> bool:
        """Whether it would be the same whoever had reported."""
        whole = flat(self)
        return not (whole.reported or whole.counted or whole.degree or self.is_partial)

    @property
    def feels_absence(self) -> bool:
        """Whether its size, length or positions depend on how many sites reported."""
        if self.degree or self.counted or self.axis in (Axis.REPORTED, Axis.PADDED):
            return True
        return any(each.feels_absence for each in self.contents)

    @property
    def contents(self) -> list["Value"]:
        return [*([self.item] if self.item else []), *self.parts.values()]


OUTSIDE = Value()
COUNT = Value(degree=1, counted=True)
POSITION = Value(degree=1, counted=True, position=True, each=True)


def blend(values: Iterable[Value]) -> Value:
    """A single value that is computed from these in some way that keeps their size."""
    flats = [flat(each) for each in values]
    degrees = [each.degree for each in flats if each.reported or each.degree]
    return Value(
        stored=any(each.stored for each in flats),
        reported=any(each.reported for each in flats),
        degree=max(degrees, default=0),
        counted=any(each.counted for each in flats)
        and all(each.counted or not each.reported for each in flats),
        position=any(each.position for each in flats),
        filtered=any(each.filtered for each in flats),
        running=any(each.running for each in flats),
        opaque=any(each.opaque for each in flats),
        from_all=any(each.from_all for each in flats),
        shares=max((each.shares for each in flats), default=0),
        factor=strongest(each.factor for each in flats),
        doubts=frozenset().union(*(each.doubts for each in flats)),
        each=any(each.each for each in flats),
    )


def flat(value: Value) -> Value:
    """A collection as one value, with all that is true of its items."""
    if not value.contents:
        return value
    whole = blend([value.but(item=None, parts={}), *value.contents])
    return whole.but(each=value.each) if value.axis else whole


def strongest(factors: Iterable[Doubt | None]) -> Doubt | None:
    return max(filter(None, factors), key=lambda factor: factor.suspicion, default=None)


def either(first: Value, second: Value) -> Value:
    """A value that is one of these two, as after an `if`."""
    if first is second:
        return first
    shaped = max(first, second, key=lambda v: (v.is_partial, bool(v.axis), bool(v.contents)))
    other = second if shaped is first else first
    whole = blend(each.but(item=None, parts={}) for each in (first, second))
    items = [each.item for each in (first, second) if each.item]
    parts = dict(other.parts)
    for key, part in shaped.parts.items():
        parts[key] = either(part, parts.get(key, part))
    return whole.but(
        known=first.known if first.known is second.known else UNKNOWN,
        name_of=first.name_of or second.name_of,
        carried=first.carried or second.carried,
        axis=shaped.axis,
        dimension=shaped.dimension,
        ranked=shaped.ranked,
        item=any_of(items) if items else None,
        key=shaped.key or other.key,
        parts=parts,
        is_list=shaped.is_list,
        is_table=shaped.is_table,
        home=first.home if first.home == second.home else None,
        is_part=first.is_part,
    )


def any_of(values: Iterable[Value]) -> Value:
    options = list(values)
    return functools.reduce(either, options) if options else OUTSIDE


def row(*values: Value) -> Value:
    """A tuple or list with just these items."""
    return Value(parts=dict(enumerate(values)), is_list=True)


def per_site(item: Value, axis: Axis | None = Axis.REPORTED, **traits: Any) -> Value:
    """A collection with such an item for each site."""
    return Value(axis=axis, item=item.but(each=False, carried=(), home=None), **traits)
