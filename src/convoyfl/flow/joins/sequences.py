"""Positions in `inputs`, and what may be paired with them.

A position means something only in a list that was made from the same `inputs`. The first and the
last item are taken to mean "any site's". Names, unlike positions, stay true in an absence.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from convoyfl.flow.joins.reading import Reading, is_array, length_of
from convoyfl.flow.joins.values import (
    UNKNOWN,
    Axis,
    Value,
    any_of,
    blend,
    either,
    flat,
    per_site,
    row,
)

ENDLESS = object()  # the `known` of `itertools.count()` and `itertools.repeat(x)`

_BY_POSITION = "picks from `inputs` by position"
_IN_ANOTHER_LIST = "uses a position in `inputs` for a list that is not made from it"


def element(reading: Reading, container: Value) -> Value:
    """Any one item of a list, or value of a dict."""
    if container.contents:
        item = container.item or any_of(container.contents)
    elif length_of(container.known) is not None and container.is_outside:
        item = reading.item_of(container.known)
    else:
        item = blend([container])
    if container.axis:
        item = item.but(each=True, filtered=item.filtered or container.filtered)
    return inside(container, item)


def inside(container: Value, item: Value) -> Value:
    """An item, with what it inherits from the collection in which it lies."""
    return item.but(
        each=item.each or container.each,
        is_end=item.is_end or container.is_end,
        carried=() if container.axis else container.carried or item.carried,
        home=container.home or item.home,
        is_part=bool(container.home) or item.is_part,
    )


def iterated(reading: Reading, container: Value) -> Value:
    """What a loop over it yields, which for a dict is a key."""
    if container.key:
        return container.key.but(each=container.each or bool(container.axis))
    return element(reading, container)


def pair_up(reading: Reading, lists: Sequence[Value]) -> None:
    """Check lists whose items are about to be matched by position."""
    if any(each.is_partial for each in lists):
        for each in lists:
            if not each.is_partial and (each.axis or each.is_outside):
                reading.doubt("pairs `inputs` with a list that is not made from it", certain=True)


def check_columns(reading: Reading, given: Value) -> None:
    """Check an array that is fed to a model, which knows its columns only by position."""
    if given.is_partial and given.dimension:
        reading.doubt("puts the results side by side for a model that has columns for every site")


def check_table(reading: Reading, operands: Sequence[Value]) -> None:
    """Check operands among which a table's rows may be matched with a list of numbers."""
    if any(each.is_table and each.feels_absence for each in operands):
        numbers = [each for each in operands if reading.has_number_for_all(each) and not each.key]
        if numbers:
            reading.doubt("pairs `inputs` with a list that is not made from it")


def unpack(reading: Reading, container: Value, names: int, starred: int | None) -> list[Value]:
    """The values that `a, b, *rest = container` binds."""
    if container.is_partial and not container.dimension and (starred is None or names > 2):
        is_trimming = container.ranked and starred == 1 and names == 3
        if not is_trimming:
            reading.doubt("unpacks `inputs`", certain=True)
    if starred is None and all(index in container.parts for index in range(names)):
        return [inside(container, container.parts[index]) for index in range(names)]
    item = _picked(reading, container) if container.axis else iterated(reading, container)
    rest = container if container.axis else Value(item=item, is_list=True)
    return [rest if index == starred else item for index in range(names)]


def subscript(reading: Reading, container: Value, index: Value) -> Value:
    """The result of `container[index]`, where the index is no slice."""
    if _is_constant_key(index) and index.known in container.parts:
        return inside(container, container.parts[index.known])
    if container.is_partial:
        return _from_partial(reading, container, index)
    if index.axis:  # a mask, or an array of positions
        item = subscript(reading, container, element(reading, index))
        is_by_name = index.axis is Axis.ALL and flat(index).reported
        if index.is_partial and container.is_outside and not element(reading, index).each:
            pair_up(reading, [container, index])
        return per_site(item, Axis.REPORTED if is_by_name else index.axis)
    if _is_position_elsewhere(container, index):
        reading.doubt(_IN_ANOTHER_LIST, certain=True)
    item = element(reading, container)
    if container.is_outside and (live := _live_item(reading, container, index)):
        return inside(container, live.but(shares=item.shares, name_of=item.name_of))
    if index.each and (index.name_of or container.axis or reading.has_item_for_all(container)):
        return item.but(each=True, carried=())
    return item.but(each=container.each or (index.each and not item.carried and item.is_outside))


def sliced(reading: Reading, container: Value, bounds: Sequence[Value | None]) -> Value:
    """The result of `container[lower:upper:step]`."""
    given = [each for each in bounds if each and each.known is not None]
    if not given:
        return container
    if not container.is_partial:
        if any(_is_position_elsewhere(container, each) for each in given):
            reading.doubt(_IN_ANOTHER_LIST, certain=True)
        item = element(reading, container).but(each=container.each)
        return Value(item=item, axis=container.axis, is_list=container.is_list)
    lower, upper, step = (each if each in given else None for each in bounds)
    if container.dimension or container.ranked:
        return _ranked_slice(reading, container, lower, upper)
    for bound, harmless in (lower, (0, 1)), (upper, (-1,)), (step, (1, -1)):
        if bound and bound.is_outside and bound.number not in harmless:
            reading.doubt(_BY_POSITION, certain=True)
    return container


def with_item(reading: Reading, container: Value, index: Value, item: Value) -> Value:
    """The container after `container[index] = item`."""
    if item.is_end and index.name_of is Axis.ALL and not index.each:
        reading.doubt("takes the first or last of `inputs` for one particular site")
    changed = container.but(known=UNKNOWN)
    item = item.but(home=None, carried=())
    if _is_constant_key(index) and not container.axis:
        if container.is_table and not item.key and (item.axis or reading.has_item_for_all(item)):
            pair_up(reading, [*(each for each in container.contents if each.axis), item])
        kept = container.item or (None if container.parts else element(reading, container))
        return changed.but(parts={**container.parts, index.known: item}, item=kept)
    is_new = not (container.stored or container.contents or container.axis)
    if index.counted and not (container.is_partial or (is_new and container.key)):
        if container.is_outside or container.axis:
            reading.doubt(_IN_ANOTHER_LIST, certain=True)
    elif container.is_partial and not container.key and index.is_outside:
        _from_partial(reading, container, index)
    if container.axis is Axis.ALL or (index.each and reading.has_item_for_all(container)):
        # Stored entries of absent sites are their last results. Fresh ones are mere fillers.
        is_filled = flat(item).reported and not flat(container).reported and not container.stored
        axis = Axis.PADDED if is_filled or _holds_zeros(container) else Axis.ALL
        axis = axis if index.name_of is not Axis.ALL or flat(item).reported else Axis.ALL
        return per_site(item, axis, key=container.key, home=container.home, stored=container.stored)
    if container.axis or index.counted or index.name_of:
        over = reading.loops[-1].axis if reading.loops else index.name_of
        key = container.key if container.axis else index.but(each=False)
        return per_site(item, container.axis or over, key=key, home=container.home)
    return Value(
        item=item.but(each=False),
        key=container.key and blend([index]).but(each=False),
        stored=container.stored,
        each=container.each or (item.each and not container.carried),
        carried=container.carried,
        home=container.home,
        is_part=container.is_part,
    )


def appended(container: Value, item: Value) -> Value:
    """The list after `container.append(item)`. Done once for each site, that lists the sites."""
    loop = container.carried[-1] if container.carried else None
    changed = container.but(known=UNKNOWN, parts={}, is_list=True)
    item = item.but(home=None, carried=(), each=item.each and not loop)
    if container.item and not container.stored:
        item = either(container.item, item)
    if loop:
        return changed.but(axis=loop.axis, item=item, filtered=loop.filtered)
    return changed.but(item=item)


def zipped(reading: Reading, lists: Sequence[Value]) -> Value:
    """The result of `zip`."""
    pair_up(reading, [each for each in lists if not is_endless(each)])
    axes = [each.axis for each in lists if each.axis]
    axis = next((each for each in (Axis.REPORTED, Axis.PADDED, Axis.ALL) if each in axes), None)
    items = [iterated(reading, each) for each in lists]
    if axis is not Axis.REPORTED:
        items = [
            each.but(counted=False, position=False, degree=0)
            if each.position and is_endless(source)
            else each
            for each, source in zip(items, lists, strict=True)
        ]
    return Value(axis=axis, item=row(*items), filtered=any(each.filtered for each in lists))


def transposed(reading: Reading, rows: Value) -> Value:
    """The result of `zip(*rows)`."""
    one = element(reading, rows).but(each=False)
    if one.axis and not rows.axis:
        return per_site(Value(item=element(reading, one)), one.axis)
    columns = {key: per_site(part, rows.axis) for key, part in one.parts.items()}
    return Value(item=per_site(element(reading, one), rows.axis), parts=columns)


def is_endless(value: Value) -> bool:
    return value.known is ENDLESS


def blank_of_length(length: Value) -> Any:
    """A stand-in for a new list or array, of which only the length matters."""
    number = length.number
    return (0,) * int(number) if number is not None and 0 <= number < 10_000 else UNKNOWN


def _picked(reading: Reading, container: Value) -> Value:
    """One particular item, which no loop is at."""
    return element(reading, container).but(each=False, home=None)


def _from_partial(reading: Reading, container: Value, index: Value) -> Value:
    """The result of `container[index]`, for a container that lacks the absent sites."""
    if index.axis:
        pair_up(reading, [container, index])
        is_order = flat(index).position
        return container.but(filtered=not is_order, ranked=container.ranked or index.ranked)
    if container.dimension:
        return container.but(dimension=max(container.dimension - 1, 0))
    if index.name_of or isinstance(index.known, str):
        _check_name(reading, index)
    elif container.key:
        if container.key.counted and index.is_outside:
            reading.doubt(_BY_POSITION, certain=True)
    elif reading.has_item_for_all(index) or index.from_all:
        reading.doubt(_BY_POSITION, certain=True)
    elif not index.counted and index.number not in (0, -1):
        # A number that a site reports may be its place among all the sites.
        reading.doubt(_BY_POSITION, certain=index.number is not None)
    is_current = index.each or (index.counted and bool(index.carried))
    if is_current:
        return element(reading, container)
    return _picked(reading, container).but(is_end=index.number in (0, -1) and not container.ranked)


def _check_name(reading: Reading, name: Value) -> None:
    is_absent = isinstance(name.known, str) and name.known in reading.attendance.absent
    if (is_absent or name.name_of is Axis.ALL) and not reading.checks_presence:
        reading.doubt("looks up an absent site by its name")


def _ranked_slice(
    reading: Reading, container: Value, lower: Value | None, upper: Value | None
) -> Value:
    """The best or worst few are as many as ever, as long as enough sites reported."""
    attendance = reading.attendance
    if any(bound.from_all for bound in (lower, upper) if bound):
        reading.doubt("cuts the sorted results by the number of all the sites")
    first, last = (bound.number if bound else None for bound in (lower, upper))
    if upper and last is not None and last > 0:
        size = last
    elif not upper and first is not None and first < 0:
        size = -first
    else:
        return container
    if (first and last) or size > len(attendance.asked) - len(attendance.absent):
        reading.doubt("takes a fixed range of the sorted results")
    return Value(item=_picked(reading, container), is_list=container.is_list)


def _is_position_elsewhere(container: Value, index: Value) -> bool:
    return index.counted and (container.is_outside or bool(container.axis))


def _is_constant_key(index: Value) -> bool:
    return isinstance(index.known, str | int)


def _holds_zeros(container: Value) -> bool:
    live = container.known
    if is_array(live):
        return not live.any()
    items = live.values() if type(live) is dict else live if type(live) is list else [None]
    return all(isinstance(each, int | float) and each == 0 for each in items)


def _live_item(reading: Reading, container: Value, index: Value) -> Value | None:
    """The item of a live list or dict at a constant key, if looking it up changes nothing."""
    live = container.known
    if not _is_constant_key(index) or length_of(live) is None or is_array(live):
        return None
    if isinstance(live, Mapping) and index.known not in live:  # a defaultdict would make it
        return None
    with suppress(LookupError, TypeError):
        return reading.describe(live[index.known])
    return None
