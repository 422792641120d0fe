"""Totals over the sites, and what may be done to them.

A total may be kept as it is: it is the honest sum over those who reported. It may be divided by
another total, which shrinks with it. Scaled by anything else, it probably stands for an average
that counts the absent sites as zero. Such a factor may be applied before the sum or after it, so a
value remembers its `factor`, and the doubt is raised when factor and total meet.

What an unknown function makes of the results may be a total too, and is given no benefit of the
doubt: it must not be divided by anything from outside.
"""

import ast
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from convoyfl.flow.joins.reading import Reading, length_of
from convoyfl.flow.joins.sequences import (
    blank_of_length,
    check_columns,
    check_table,
    element,
    pair_up,
)
from convoyfl.flow.joins.values import (
    OUTSIDE,
    UNKNOWN,
    Axis,
    Doubt,
    Suspicion,
    Value,
    blend,
    either,
    flat,
    per_site,
    strongest,
)

Operator = type[ast.operator]

_ON_NUMBERS: dict[Operator, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, exponent: float(base) ** exponent,
}
_UNITS = (3600, 1e6, 1e9, 2**10, 2**20, 2**30)  # divisors that make hours or megabytes


def calculate(reading: Reading, how: Operator, left: Value, right: Value) -> Value:
    """The result of a binary operator."""
    if isinstance(left.known, str):
        return blend([right]).but(degree=0, factor=None)
    check_table(reading, [left, right])
    if how is ast.MatMult:
        return contract(reading, [left, right])
    if how is ast.Mult and (repeated := _repeated(reading, left, right)):
        return repeated
    if how is ast.Add and left.is_list and right.is_list:
        return concatenated(left, right)
    if how is ast.BitOr and (left.key or right.key):
        return either(left, right)
    if how is ast.Sub and left.axis and right.axis and element(reading, left).name_of:
        reading.checks_presence = True
        return Value(reported=True)  # a difference of sets of names
    if left.axis or right.axis:
        return _site_by_site(reading, how, left, right)
    result = _on_scalars(reading, how, _scalar(left), _scalar(right))
    if left.number is not None and right.number is not None and how in _ON_NUMBERS:
        with suppress(ArithmeticError):
            return result.but(known=_ON_NUMBERS[how](left.known, right.known))
    return result


def total(reading: Reading, item: Value, over: Axis | None) -> Value:
    """The sum of such items."""
    result = blend([item])
    if over is None:
        return result
    if over is Axis.ALL:
        return result.but(each=False, from_all=True, shares=0, factor=None)
    is_count = item.number is not None or (result.counted and not result.reported)
    summed = result.but(degree=result.degree + 1, each=False, position=False, counted=is_count)
    if result.reported and result.shares > 0:
        problem = "weights the results by shares that add up only with every site"
        summed = reading.suspect(summed, Doubt(reading.where, problem, False, Suspicion.WEIGHT))
    elif result.reported and result.factor and summed.degree > 0:
        summed = reading.suspect(summed, result.factor)
    return summed.but(reported=result.reported or result.filtered or not is_count)


def average(reading: Reading, item: Value, over: Axis | None) -> Value:
    """The mean, median or extreme of such items."""
    result = blend([item])
    if over is None:
        return result
    if over is Axis.PADDED:
        reading.doubt("takes in a filler for each absent site")
    elif over is Axis.REPORTED and result.reported and result.shares > 0:
        reading.doubt("weights the results by shares that add up only with every site")
    return result.but(each=False, factor=None, shares=0, filtered=False, opaque=False)


def contract(reading: Reading, operands: list[Value]) -> Value:
    """A dot product of any kind, which sums over the sites if two operands list them."""
    listed = [each for each in operands if each.axis]
    if not listed:
        check_table(reading, operands)
        result = blend(operands).but(factor=None)
        return result.but(degree=0, running=False) if result.running else result
    others = [each for each in operands if not each.axis and not isinstance(each.known, str)]
    unmeasured = [each for each in others if each.is_outside and not _has_length(each)]
    pair_up(reading, listed + [each for each in others if reading.has_item_for_all(each)])
    if unmeasured and listed[0].is_partial:
        reading.doubt("multiplies the results by an array that may have an entry for each site")
    if operands[0].is_partial and any(each.is_outside for each in others):
        check_columns(reading, operands[0])
    if len(listed) == 1:
        return per_site(blend(operands).but(opaque=not others), listed[0].axis)
    product = element(reading, listed[0])
    for each in listed[1:]:
        product = calculate(reading, ast.Mult, product, element(reading, each))
    is_padded = any(each.axis is Axis.PADDED for each in listed)
    return total(reading, product, Axis.PADDED if is_padded else listed[0].axis)


def compare(reading: Reading, how: ast.cmpop, left: Value, right: Value) -> Value:
    """The result of a comparison. A total must not be held against a bar set for all the sites."""
    if left.axis or right.axis:
        listed = left if left.axis else right
        return per_site(Value(reported=not listed.is_outside), listed.axis)
    left, right = flat(left), flat(right)
    for subject, bar in (left, right), (right, left):
        if bar.is_outside or bar.from_all:
            _check_bar(reading, how, subject, bar)
    return Value(reported=left.reported or right.reported, each=left.each or right.each)


def concatenated(left: Value, right: Value) -> Value:
    """One list after another. It follows the sites if either does."""
    listed = right if right.axis in (Axis.REPORTED, Axis.PADDED) else left
    items = [*left.contents, *right.contents] or [OUTSIDE]
    item = items[0] if len(items) == 1 else blend(items)
    is_added_up = left.carried and left.carried[-1].axis is Axis.REPORTED
    axis = Axis.REPORTED if is_added_up else listed.axis or right.axis
    return per_site(item, axis, is_list=True, carried=left.carried)


def _check_bar(reading: Reading, how: ast.cmpop, subject: Value, bar: Value) -> None:
    """Doubt a comparison of `subject` with a `bar` that would be the same whoever reported."""
    number = bar.number
    if number is not None and abs(number) < 0.5:  # asks only whether there is anything
        return
    if subject.position:
        reading.doubt("treats a site by its position in `inputs`", certain=True)
    elif subject.degree > 0 and subject.reported:
        asks_for_any = number == 1 and isinstance(how, ast.GtE | ast.Lt)
        is_budget = (
            number is not None
            and reading.exceeds_site_count(number)
            and not (bar.factor or subject.filtered or isinstance(how, ast.Eq | ast.NotEq))
        )
        if bar.from_all or not (asks_for_any or is_budget or subject.running):
            reading.doubt("compares a total over `inputs` with a bar that does not shrink with it")


def _is_total(value: Value) -> bool:
    return value.reported and (value.degree > 0 or value.opaque)


def _sets_against(total: Value, other: Value) -> bool:
    """Whether a total meets a quantity that was made for all the sites."""
    return _is_total(total) and not total.running and other.from_all and other.is_outside


def _has_length(value: Value) -> bool:
    return length_of(value.known) is not None or bool(value.parts)


def _scalar(value: Value) -> Value:
    return flat(value).but(carried=value.carried) if value.contents else value


def _repeated(reading: Reading, left: Value, right: Value) -> Value | None:
    """The result of `[item] * times`. None if the product is not of that kind."""
    for items, times in (left, right), (right, left):
        if items.is_list and not items.axis and not times.axis:
            item = element(reading, items)
            if times.counted:
                return per_site(
                    item, Axis.PADDED if times.from_all else Axis.REPORTED, is_list=True
                )
            if times.from_all:
                return per_site(item, Axis.ALL, is_list=True)
            return Value(known=blank_of_length(times), item=item, is_list=True)
    return None


def _site_by_site(reading: Reading, how: Operator, left: Value, right: Value) -> Value:
    """An operator on arrays, of which at least one has an item for each site."""
    listed = [each for each in (left, right) if each.axis or reading.has_item_for_all(each)]
    # A vector of as many features as there are sites is often added, but weights never are.
    pair_up(reading, [each for each in listed if each.axis or how not in (ast.Add, ast.Sub)])
    items = [element(reading, each) if each in listed else each for each in (left, right)]
    shaped = max(listed, key=lambda each: (each.axis is Axis.PADDED, bool(each.axis)))
    result = calculate(reading, how, *items)
    return per_site(result, shaped.axis, dimension=shaped.dimension, filtered=shaped.filtered)


def _on_scalars(reading: Reading, how: Operator, left: Value, right: Value) -> Value:
    if how in (ast.Add, ast.Sub):
        return _added(reading, how, left, right)
    if how in (ast.Mult, ast.Div, ast.FloorDiv):
        return _scaled(reading, left, right, dividing=how is not ast.Mult)
    if (how is ast.Pow and right.position) or (how is ast.Mod and left.position):
        if left.is_outside or right.is_outside:
            reading.doubt("treats a site by its position in `inputs`", certain=True)
    elif how is ast.Pow and left.degree > 0 and (right.degree or _is_one_share(reading, right)):
        return _scaled(reading, left, right, dividing=False)  # a geometric mean
    elif how is ast.Pow and right.number is not None:
        return raised(reading, left, right.number)
    return blend([left, right])


def _is_one_share(reading: Reading, exponent: Value) -> bool:
    """Whether this exponent takes the root that a geometric mean over all the sites would."""
    number = exponent.number
    return exponent.from_all or (
        number is not None and 0 < number < 0.5 and reading.is_equal_share(number)
    )


def raised(reading: Reading, base: Value, exponent: float) -> Value:
    """The result of `base ** exponent`."""
    if exponent == -1:
        return _scaled(reading, Value(known=1), base, dividing=True)
    result = blend([base])
    is_count = base.stored and reading.is_site_count(base)
    return result.but(degree=result.degree * exponent, from_all=result.from_all or is_count)


def _added(reading: Reading, how: Operator, left: Value, right: Value) -> Value:
    """A sum or difference. Adding to a variable that a loop over sites carries makes a total."""
    if how is ast.Add and right.carried and not left.carried:
        left, right = right, left
    is_accumulating = bool(left.carried) and (not right.carried or left.carried != right.carried)
    if is_accumulating:
        # A loop over all the sites around one over `inputs` only matches up names.
        reported = [loop for loop in left.carried if loop.axis is Axis.REPORTED]
        for loop in reported or left.carried:
            if loop not in right.carried and (loop.axis is not Axis.PADDED or right.reported):
                right = total(reading, right.but(filtered=loop.filtered), loop.axis)
    elif left.each != right.each:
        # A total that goes into a site's value is used as it stands, whatever happens next.
        if left.each:
            right = right.but(doubts=frozenset())
        else:
            left = left.but(doubts=frozenset())
    is_rest = how is ast.Sub and left.is_outside and reading.is_site_count(left)
    if not is_accumulating and (
        (is_rest and _is_total(right)) or _sets_against(left, right) or _sets_against(right, left)
    ):
        reading.doubt("sets a total over `inputs` against the number of all the sites")
    result = blend([left, right]).but(carried=left.carried if is_accumulating else ())
    if is_rest and right.counted:
        return result.but(from_all=True)
    if result.degree > 0:  # adding a whole round's total leaves it a total of those who reported
        has_count_of_all = any(each.from_all and not each.reported for each in (left, right))
        result = result.but(from_all=has_count_of_all and not is_accumulating)
    if result.each:
        result = result.but(factor=strongest(v.factor for v in (left, right) if v.each))
    elif result.reported:
        result = result.but(factor=None)
    for state, update in (left, right), (right, left):
        is_state = state.stored or (state.is_end and how is ast.Sub)
        if is_state and not state.each and update.degree > 0 and update.reported:
            # Subtracted, a scaled total is a step down a gradient. Added, it may be an average.
            is_descent = how is ast.Sub and state is left
            rates = [d for d in update.doubts if is_descent and d.suspicion is Suspicion.RATE]
            reading.withdraw(rates)
            return result.but(degree=0) if rates else result.but(running=True)
    return result


def _scaled(reading: Reading, left: Value, right: Value, *, dividing: bool) -> Value:
    """A product or quotient. Here a factor meets a total, or a total is divided by another."""
    sign = -1 if dividing else 1
    result = blend([left, right]).but(
        degree=left.degree + sign * right.degree,
        shares=left.shares + sign * right.shares,
        position=(left.position and right.is_outside) or (right.position and left.is_outside),
    )
    if dividing:
        factors = [_divisor(reading, left, right)]
    else:
        factors = [_multiplier(reading, left, right), _multiplier(reading, right, left)]
    factor = strongest([left.factor, right.factor, *factors])
    if dividing and right.degree > 0 and left.from_all and left.reported and not left.degree:
        reading.doubt("divides a total over all the sites by one that lacks the absent ones")
    if dividing and _sets_against(right, left):
        reading.doubt("sets a total over `inputs` against the number of all the sites")
    if dividing and right.degree > 0 and right.from_all and left.reported and factor:
        return reading.suspect(result, factor)
    if left.is_outside and right.is_outside:
        is_multiple = not dividing and any(map(reading.is_site_count, (left, right)))
        return result.but(factor=factor, from_all=result.from_all or is_multiple)
    if result.degree > 0 and result.reported and factor and not result.each:
        is_decay = result.running and factor.suspicion is Suspicion.RATE
        return result.but(factor=None) if is_decay else reading.suspect(result, factor)
    if factor and not reading.is_later_round and _may_be_average(left, right, factor, dividing):
        return reading.suspect(result, factor)
    if result.degree <= 0 < max(left.degree, right.degree) and result.shares <= 0:
        reading.withdraw(result.doubts)
        result = result.but(doubts=frozenset(), running=False, filtered=False, from_all=False)
    if dividing and not right.is_outside:
        result = result.but(opaque=False)
    is_average = result.reported and not result.each and result.degree == 0
    return result.but(factor=None if is_average else factor)


def _may_be_average(left: Value, right: Value, factor: Doubt, dividing: bool) -> bool:
    """Whether results that are no known total are scaled as if they were one."""
    subject, by = (right, left) if left.is_outside and not dividing else (left, right)
    if not (subject.reported and by.is_outside):
        return False
    if subject.opaque:
        return factor.suspicion >= Suspicion.WEIGHT and not by.each
    # A bare 2 or 3 is the number of sites too often by chance, as in the mean of two averages.
    return by.from_all and factor.suspicion is Suspicion.SITE_COUNT and not subject.each


def _divisor(reading: Reading, subject: Value, divisor: Value) -> Doubt | None:
    """What would be wrong with this divisor, if `subject` were or became a total."""
    if reading.is_site_count(divisor):
        return Doubt(reading.where, "divides by the number of all the sites")
    is_own_ratio = subject.each and divisor.each and divisor.reported
    is_unit = divisor.number in _UNITS or (divisor.number == 1 and not divisor.stored)
    if divisor.degree or is_own_ratio or is_unit:
        return None
    problem = "divides a total over `inputs` by a value that does not shrink with it"
    return Doubt(reading.where, problem, suspicion=Suspicion.WEIGHT)


def _multiplier(reading: Reading, subject: Value, by: Value) -> Doubt | None:
    """What would be wrong with this multiplier, if `subject` were or became a total."""
    if by.position and subject.each and subject.reported and not subject.carried:
        reading.doubt("weights a site by its position in `inputs`", certain=True)
    if subject.is_end and by.shares > 0:
        reading.doubt("takes the first or last of `inputs` for one particular site")
    number = by.number
    if number is not None and reading.is_equal_share(number):
        return Doubt(reading.where, f"multiplies by {number:.3g}, one site's share of the whole")
    if by.shares > 0 and (subject.is_outside or (by.degree > 0 and not subject.each)):
        return Doubt(reading.where, "weights by shares that add up only with every site")
    is_average = by.reported and not by.each
    if by.degree or is_average or (subject.is_outside and not subject.each):
        return None
    if number is not None and (number == 0 or abs(number) >= 1):
        return None
    if by.each and by.known is UNKNOWN:
        problem = "weights the results, and never divides by the sum of the weights"
        return Doubt(reading.where, problem, suspicion=Suspicion.WEIGHT)
    problem = "scales a total over `inputs` by a factor that does not follow their number"
    return Doubt(reading.where, problem, suspicion=Suspicion.RATE)
