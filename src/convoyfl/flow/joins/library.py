"""What the functions of Python, NumPy, torch and the like do with the sites' results.

They go by name, so `np.sum(x)`, `x.sum()` and `tf.reduce_sum(x)` share a rule; a method's receiver
is its first argument. A function without a rule is taken to treat all sites alike, which holds
unless it is also given their number, or a list with an entry for each. It may add them up, so its
result is `opaque`.
"""

import ast
from collections.abc import Callable
from dataclasses import dataclass

from convoyfl.flow.joins import arithmetic, sequences
from convoyfl.flow.joins.arithmetic import Operator, average, calculate, total
from convoyfl.flow.joins.reading import Reading, length_of
from convoyfl.flow.joins.sequences import ENDLESS, element, iterated, pair_up
from convoyfl.flow.joins.values import (
    COUNT,
    OUTSIDE,
    POSITION,
    UNKNOWN,
    Axis,
    Suspicion,
    Value,
    any_of,
    blend,
    flat,
    per_site,
    row,
    strongest,
)

MODEL = "a function"  # the name given to an object that is called, which is most often a model
OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(["add", "iadd", "__add__"], ast.Add),
    **dict.fromkeys(["sub", "subtract"], ast.Sub),
    **dict.fromkeys(["mul", "multiply", "scalar_mul"], ast.Mult),
    **dict.fromkeys(
        ["div", "divide", "truediv", "true_divide", "floordiv", "floor_divide"], ast.Div
    ),
    **dict.fromkeys(["Fraction", "divmod"], ast.Div),
    **dict.fromkeys(["pow", "power"], ast.Pow),
}


@dataclass
class Call:
    """A call of a library's function. Its rule may add doubts to `reading`."""

    reading: Reading
    name: str
    arguments: list[Value]
    keywords: dict[str, Value]

    @property
    def first(self) -> Value:
        return self.arguments[0] if self.arguments else any_of(self.keywords.values())

    @property
    def all(self) -> list[Value]:
        return [*self.arguments, *self.keywords.values()]

    def option(self, position: int | None, *names: str) -> Value | None:
        """The argument at this position or under one of these names, unless it is None."""
        given = [self.keywords[name] for name in names if name in self.keywords]
        if position is not None:
            given += self.arguments[position : position + 1]
        return given[0] if given and given[0].known is not None else None


Rule = Callable[[Call], Value]
_RULES: dict[str, Rule] = {}


def result_of(call: Call) -> Value:
    """Apply the rule for the function's name."""
    if call.name in OPERATORS and len(call.arguments) >= 2:
        left, right = call.arguments[:2]
        if alpha := call.keywords.get("alpha"):
            right = calculate(call.reading, ast.Mult, alpha, right)
        return calculate(call.reading, OPERATORS[call.name], left, right)
    return _RULES.get(call.name, _any_function)(call)


def in_place(call: Call) -> Value:
    """The first argument, after a function such as `add_` has changed it."""
    result = result_of(call)
    is_for_each_site = any(each.each and each.reported for each in map(flat, call.all[1:]))
    if call.name in OPERATORS or call.name in _RULES or not is_for_each_site or call.first.each:
        return result
    # An unknown function that puts every site's result into one place may be adding them up.
    factor = strongest(each.factor for each in call.all[1:])
    if factor and factor.suspicion is Suspicion.SITE_COUNT:
        result = call.reading.suspect(result, factor)
    return result.but(opaque=True, each=False, carried=call.first.carried)


def _rule(names: str) -> Callable[[Rule], Rule]:
    """Make a function the rule for each of these names, which spaces separate."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _any_function(call: Call) -> Value:
    """The rule for a function that has none of its own."""
    reading = call.reading
    result = blend(call.all)
    listed = [each for each in call.all if each.axis]
    if call.name in (MODEL, "predict", "predict_proba", "transform"):
        for each in listed:
            sequences.check_columns(reading, each)
    if any(each.is_partial for each in listed):
        if any(map(reading.has_item_for_all, call.all)) or result.from_all:
            reading.doubt(f"gives {call.name}() both `inputs` and knowledge of all the sites")
        return per_site(result.but(opaque=True), dimension=listed[0].dimension)
    if any(each.is_table and each.feels_absence for each in call.all):
        sequences.check_table(reading, call.all)
        return result.but(opaque=True)
    if listed:
        return per_site(result, listed[0].axis)
    if any(map(reading.has_item_for_all, call.all)) and any(v.position for v in call.all):
        reading.doubt(f"gives {call.name}() a position in `inputs` for another list")
    is_given_count = any(each.from_all and each.is_outside for each in call.all)
    if is_given_count and result.reported and result.degree > 0 and not result.running:
        reading.doubt(f"gives {call.name}() both a total over `inputs` and the number of all sites")
    if call.name == MODEL:
        result = result.but(opaque=False)
    if result.running:  # a model that totals were added to is being used, not averaged
        return result.but(degree=0, running=False)
    return result.but(counted=False, position=False) if result.reported else result


@_rule("exp log log1p log2 log10 tanh sigmoid relu")
def _site_by_site(call: Call) -> Value:
    """A function that is known to add nothing up."""
    result = _any_function(call)
    if result.item is None:
        return result
    return result.but(item=result.item.but(opaque=blend(call.all).opaque))


# Values that pass through


@_rule(
    "list tuple set frozenset iter reversed array asarray asanyarray tensor as_tensor Tensor "
    "FloatTensor from_numpy fromiter copy deepcopy clone detach cpu cuda to numpy tolist item "
    "float float32 float64 double half int long astype type round abs fabs absolute ceil floor "
    "squeeze unsqueeze expand_dims contiguous flatten ravel vstack tqdm "
    "deque state_dict parameters buffers get_weights Parameter nan_to_num str"
)
def _same(call: Call) -> Value:
    """A conversion or a copy, which keeps its argument's size and order."""
    value = call.first
    if call.name in ("list", "tuple", "set", "iter", "reversed") and value.key:
        return Value(axis=value.axis, item=value.key, is_list=True)
    if value.number is not None and call.name in ("int", "round", "ceil", "floor", "abs", "str"):
        return value.but(known=UNKNOWN, from_all=call.reading.is_site_count(value))
    if call.name in ("state_dict", "parameters", "buffers", "get_weights"):
        return value.but(known=UNKNOWN, is_part=bool(value.home))
    if call.name in ("detach", "cpu", "to", "numpy", "contiguous"):
        return value
    is_list = call.name in ("list", "tuple", "tolist")
    return value.but(home=None, is_list=value.is_list if "copy" in call.name else is_list)


@_rule("stack column_stack dstack")
def _stack(call: Call) -> Value:
    axis = call.option(1, "axis", "dim")
    dimension = int(axis.number or 0) if axis else int(call.name != "stack")
    return call.first.but(dimension=dimension, is_list=False, home=None)


@_rule("concatenate concat cat hstack")
def _concatenate(call: Call) -> Value:
    axis = call.option(1, "axis", "dim")
    dimension = int(axis.number or 0) if axis else 0
    if call.name == "hstack":
        dimension = -1
    return call.first.but(dimension=dimension if call.first.axis else 0, is_list=False, home=None)


@_rule("T transpose t")
def _transpose(call: Call) -> Value:
    return call.first.but(dimension=int(not call.first.dimension))


@_rule("reshape view resize split array_split chunk")
def _reshape(call: Call) -> Value:
    sizes = [size for each in call.all[1:] for size in each.contents or [each]]
    is_fixed = bool(sizes) and call.reading.is_site_count(sizes[0])
    if call.first.is_partial and (is_fixed or any(size.from_all for size in sizes)):
        call.reading.doubt("shapes the results by the number of all the sites")
    return call.first


@_rule("sqrt square reciprocal")
def _power(call: Call) -> Value:
    exponent = {"sqrt": 0.5, "square": 2, "reciprocal": -1}[call.name]
    return calculate(call.reading, ast.Pow, call.first, Value(known=exponent))


@_rule("print info debug warning error log_metrics isinstance hasattr")
def _nothing(call: Call) -> Value:
    return OUTSIDE


@_rule("format join dumps repr")
def _text(call: Call) -> Value:
    return blend(call.all).but(degree=0, factor=None)


@_rule("sign any all bool isfinite isnan allclose array_equal equal")
def _without_size(call: Call) -> Value:
    result = Value(reported=flat(blend(call.all)).reported, each=call.first.each)
    if call.name in ("sign", "isfinite", "isnan") and call.first.axis:
        return per_site(result, call.first.axis)
    return result


# Lengths and positions


@_rule("len size numel")
def _length(call: Call) -> Value:
    value = _rows(call.first)
    axis = call.option(1, "dim", "axis")
    if value.is_partial and (axis is None or axis.number == value.dimension):
        return COUNT.but(reported=value.filtered, filtered=value.filtered)
    length = length_of(value.known) if call.name == "len" else None
    known = UNKNOWN if length is None else length
    if value.axis and not value.is_partial:
        return Value(known=known, from_all=True)
    return Value(known=known, reported=flat(value).reported, each=value.each)


@_rule("shape")
def _shape(call: Call) -> Value:
    whole = flat(call.first)
    # An average has the same shape whoever reported.
    varies = whole.each or whole.opaque or whole.is_end or call.first.feels_absence
    other = Value(reported=whole.reported and varies, each=call.first.each)
    if not _rows(call.first).axis:
        return other
    sites = _length(Call(call.reading, "len", [call.first], {}))
    return Value(item=other, parts={call.first.dimension: sites})


def _rows(value: Value) -> Value:
    """A table has the length of its columns."""
    return next((each for each in value.contents if each.axis), value) if value.is_table else value


@_rule("range arange")
def _range(call: Call) -> Value:
    stop = call.arguments[min(len(call.arguments), 2) - 1] if call.arguments else OUTSIDE
    if stop.counted:
        return per_site(POSITION)
    return per_site(OUTSIDE, Axis.ALL if stop.from_all else None)


@_rule("zeros ones empty full linspace eye rand randn")
def _allocate(call: Call) -> Value:
    fill = call.option(1, "fill_value") if call.name == "full" else None
    item = fill or Value(known=int(call.name == "ones"))
    shape = call.first.parts or {0: call.arguments[-1] if call.name == "linspace" else call.first}
    for dimension, size in shape.items():
        if size.counted or size.from_all:
            axis = Axis.REPORTED if size.counted else Axis.ALL
            return per_site(item, axis, dimension=dimension)
    return Value(known=sequences.blank_of_length(shape.get(0, OUTSIDE)), factor=item.factor)


@_rule("zeros_like ones_like empty_like full_like zero fill")
def _allocate_like(call: Call) -> Value:
    fill = call.option(1, "fill_value") if call.name in ("full_like", "fill") else None
    if call.first.axis:
        return per_site(fill or OUTSIDE, call.first.axis)
    length = Value(known=length_of(call.first.known))
    return blend([fill or OUTSIDE]).but(known=sequences.blank_of_length(length))


@_rule("enumerate")
def _enumerate(call: Call) -> Value:
    return sequences.zipped(call.reading, [Value(known=ENDLESS, item=POSITION), call.first])


@_rule("zip zip_longest")
def _zip(call: Call) -> Value:
    return sequences.zipped(call.reading, call.arguments)


@_rule("repeat")
def _repeat(call: Call) -> Value:
    times = call.option(1, "times", "repeats")
    if times is None:
        return Value(known=ENDLESS, item=call.first)
    return per_site(call.first) if times.counted else _any_function(call)


@_rule("count")
def _count(call: Call) -> Value:
    if call.first.is_partial:
        return COUNT.but(reported=True, filtered=True)
    if all(each.number is not None for each in call.all):
        return Value(known=ENDLESS, item=POSITION)
    return _any_function(call)


@_rule("islice")
def _islice(call: Call) -> Value:
    bounds: list[Value | None] = [*call.arguments[1:]]
    bounds = [None, *bounds] if len(bounds) == 1 else bounds
    return sequences.sliced(call.reading, call.first, [*bounds, None, None, None][:3])


@_rule("index")
def _index(call: Call) -> Value:
    if call.first.is_partial:
        return POSITION.but(each=call.arguments[-1].each)
    return Value(each=call.arguments[-1].each)


@_rule("argmax argmin")
def _best_position(call: Call) -> Value:
    if call.first.is_partial and _is_along_sites(call):
        return POSITION.but(each=False, reported=True)
    return _reduced(call, lambda reading, item, over: Value(reported=item.reported))


@_rule("argsort flatnonzero nonzero where argwhere topk permutation")
def _positions(call: Call) -> Value:
    is_over_sites = call.first.is_partial or call.first.counted
    if not is_over_sites or (call.name == "where" and len(call.arguments) > 1):
        return _any_function(call)
    positions = per_site(POSITION, ranked=call.name in ("argsort", "topk"))
    if call.name == "topk":
        return row(call.first.but(ranked=True), positions)
    return row(positions) if call.name in ("where", "nonzero") else positions


@_rule("sample choice choices shuffle")
def _draw(call: Call) -> Value:
    population = next((v for v in call.arguments if v.axis or v.counted), None)
    if population is None:
        return blend(call.all).but(degree=0, counted=False)
    pair_up(call.reading, [population, *filter(None, [call.option(None, "p", "weights")])])
    item = POSITION if population.counted else iterated(call.reading, population)
    is_single = call.name == "choice" and call.arguments[-1] is population
    if is_single and "size" not in call.keywords:
        return item.but(each=False, home=None)
    return per_site(item, population.axis or Axis.REPORTED, ranked=True)


# Dicts


@_rule("dict OrderedDict defaultdict")
def _dict(call: Call) -> Value:
    if not call.arguments or call.name == "defaultdict":
        return Value(key=OUTSIDE, parts=dict(call.keywords.items()))
    pair = element(call.reading, call.first)
    if call.first.key or len(pair.parts) != 2:
        return call.first.but(home=None)
    key, item = pair.parts.values()
    return per_site(item, call.first.axis, key=key.but(each=False), each=call.first.each)


@_rule("fromkeys")
def _fromkeys(call: Call) -> Value:
    keys = call.arguments[0] if call.arguments else OUTSIDE
    key = iterated(call.reading, keys).but(each=False)
    return per_site(call.option(1) or OUTSIDE, keys.axis, key=key)


@_rule("keys")
def _keys(call: Call) -> Value:
    return Value(axis=call.first.axis, item=call.first.key or OUTSIDE)


@_rule("values")
def _values(call: Call) -> Value:
    return call.first.but(key=None)


@_rule("items named_parameters named_buffers iterrows most_common")
def _items(call: Call) -> Value:
    pair = row(call.first.key or OUTSIDE, element(call.reading, call.first))
    return Value(axis=call.first.axis, item=pair, filtered=call.first.filtered)


@_rule("get setdefault")
def _get(call: Call) -> Value:
    reading = call.reading
    key = call.option(1) or OUTSIDE
    if call.first.is_partial and key.name_of is Axis.ALL and reading.loops:
        if reading.loops[-1].axis is Axis.ALL:
            has_filler = call.option(2) is not None
            reading.loops[-1].axis = Axis.PADDED if has_filler else Axis.REPORTED
        return element(reading, call.first)
    if call.first.is_partial and isinstance(key.known, str):
        if key.known in reading.attendance.absent and call.option(2):
            reading.doubt("takes in a filler for an absent site")
        return element(reading, call.first).but(each=False)
    return sequences.subscript(reading, call.first, key)


@_rule("Counter bincount")
def _tally(call: Call) -> Value:
    if not call.first.is_partial:
        return Value(key=OUTSIDE) if not call.all else _any_function(call)
    pair_up(call.reading, [call.first, *filter(None, [call.option(1, "weights")])])
    votes = Value(reported=True, degree=1, filtered=True)
    return Value(item=votes, key=Value(reported=True) if call.name == "Counter" else None)


@_rule("unique")
def _unique(call: Call) -> Value:
    labels = blend([call.first])
    if call.first.is_partial and "return_counts" in call.keywords:
        return row(labels, Value(reported=True, degree=1, filtered=True))
    return labels


@_rule("DataFrame Series")
def _table(call: Call) -> Value:
    """A table is read as a dict of columns, each with an item per site."""
    columns = [each for each in call.first.contents if each.axis]
    pair_up(call.reading, [call.first, *filter(None, [call.option(1, "index")])])
    if columns:
        pair_up(call.reading, list(call.first.parts.values()))
    elif call.name == "DataFrame" and call.first.axis and not call.first.key:
        return sequences.transposed(call.reading, call.first).but(is_table=True)
    return call.first.but(is_table=bool(columns))


# Reductions


def _is_along_sites(call: Call) -> bool:
    """Whether a reduction's `axis=` may be the one on which the sites lie."""
    axis = call.option(1, "axis", "dim")
    if axis is None or axis.number is None or (call.first.is_list and axis.number == 0):
        return True
    return axis.number in (call.first.dimension, -1) or call.first.dimension < 0


def _reduced(call: Call, reduce: Callable[[Reading, Value, Axis | None], Value]) -> Value:
    """Apply `total` or `average` over the sites, if that is the way that the call reduces."""
    value = call.first
    item = element(call.reading, value)
    if not value.axis:
        if item.axis:  # a list of lists over the sites
            return reduce(call.reading, element(call.reading, item), item.axis)
        if call.reading.has_item_for_all(value) and value.is_outside:
            return reduce(call.reading, item, Axis.ALL)
        return reduce(call.reading, flat(value) if value.parts else item, None)
    if not _is_along_sites(call):
        return per_site(blend([item]), value.axis)
    if item.axis and not call.option(1, "axis", "dim"):
        item = reduce(call.reading, element(call.reading, item), item.axis)
    return reduce(call.reading, item, value.axis)


@_rule("sum fsum nansum reduce_sum add_n count_nonzero cumsum accumulate prod")
def _sum(call: Call) -> Value:
    start = call.option(1, "start")
    if start and start.is_list:
        return call.first
    if call.first.is_partial:
        call.reading.fills_in()
    result = _reduced(call, total)
    return per_site(result, call.first.axis) if call.name in ("cumsum", "accumulate") else result


@_rule("backward")
def _backward(call: Call) -> Value:
    """Called once for each site, it adds up their gradients."""
    return total(call.reading, call.first, Axis.REPORTED if call.first.each else None)


@_rule(
    "mean nanmean reduce_mean median nanmedian std var stdev pstdev variance percentile "
    "quantile trim_mean mode geometric_mean harmonic_mean amax amin ptp"
)
def _mean(call: Call) -> Value:
    if call.name in ("percentile", "quantile", "trim_mean"):
        call.arguments = call.arguments[:1]
    if call.name.startswith("nan") and call.first.axis is Axis.PADDED:
        return blend([call.first])
    return _reduced(call, average)


@_rule("norm")
def _norm(call: Call) -> Value:
    call.arguments = call.arguments[:1]
    is_site_by_site = call.first.axis and call.option(1, "axis", "dim")
    if is_site_by_site:
        return per_site(blend([call.first]), call.first.axis)
    return _mean(call).but(opaque=call.first.is_partial)  # it grows, but slower than a total


@_rule("max min maximum minimum clip clamp")
def _extreme(call: Call) -> Value:
    reading = call.reading
    is_reduction = len(call.arguments) == 1 or (call.first.axis and call.name in ("max", "min"))
    if is_reduction and call.name in ("max", "min"):
        if call.first.axis and not _is_along_sites(call):
            return _reduced(call, average)
        if call.first.axis is Axis.PADDED:
            return _reduced(call, average)
        return iterated(reading, call.first).but(each=call.first.each, home=None)
    result = _site_by_site(call)
    bounds = [each for each in call.all if each.is_outside and reading.is_site_count(each)]
    return result.but(from_all=True) if bounds and result.counted else result


@_rule("average fedavg fmean")
def _weighted_mean(call: Call) -> Value:
    weights = call.option(2 if call.name == "average" else 1, "weights")
    models = call.option(0, "models", "a") or OUTSIDE
    if weights is None:
        return _reduced(call, average)
    if call.name == "average" and not _is_along_sites(call):
        return per_site(blend(call.all), models.axis)
    pair_up(call.reading, [models, weights])
    if models.axis is Axis.PADDED and weights.axis is not Axis.PADDED:
        call.reading.doubt("takes in a filler for each absent site")
    return average(call.reading, element(call.reading, models), models.axis and Axis.ALL)


@_rule("softmax")
def _softmax(call: Call) -> Value:
    if call.first.is_partial and _is_along_sites(call):
        return per_site(Value(reported=True, degree=-1))
    return _any_function(call)


@_rule("dot vdot inner matmul mm mv einsum tensordot sumprod")
def _dot(call: Call) -> Value:
    operands = call.arguments if call.name == "einsum" else call.arguments[:2]
    return arithmetic.contract(call.reading, operands)
