"""Reads expressions: names, attributes, operators, subscripts and comprehensions."""

import ast
import functools
import inspect
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from convoyfl.flow.joins import arithmetic, library, sequences
from convoyfl.flow.joins.memory import (
    Closure,
    Instance,
    Memory,
    Parent,
    Partial,
    Scope,
    class_of,
    lasting,
)
from convoyfl.flow.joins.reading import Reading, length_of
from convoyfl.flow.joins.sequences import inside, iterated
from convoyfl.flow.joins.values import (
    OUTSIDE,
    UNKNOWN,
    Axis,
    Loop,
    Value,
    any_of,
    blend,
    flat,
    per_site,
    row,
)
from convoyfl.flow.source import is_users

RUNTIME = object()  # the `known` of `self.runtime`
SITE_RESULT = object()  # the `known` of an item of `inputs`
YIELDED = "<yielded>"  # the hidden variable in which a generator's items gather

_MOST_EXPRESSIONS = 300_000  # a few seconds' worth
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_SIMPLE = (type(None), bool, int, float, str)
_Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp


class TooLong(Exception):
    """The code has more paths than can be read in reasonable time."""


class Recursing(Exception):
    """Abandons a branch that recurses once more, which leaves the function's base case."""


class Expressions(ABC):
    """The first layer of the reader. `Calls` and `Reader` supply the abstract methods."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.memory = Memory(reading)
        self.flow: object = None  # the live flow, or before the run an `Instance` of its class
        self.private: dict[str, object] = {}
        # Live values settle the branches of the join, but will have changed by a later step.
        self.trusts_state = True
        self._budget = _MOST_EXPRESSIONS

    @abstractmethod
    def call_expression(self, node: ast.Call, scope: Scope) -> Value:
        """Read a call, with its arguments."""

    @abstractmethod
    def call(self, function: Value, arguments: list[Value], keywords: dict[str, Value]) -> Value:
        """The result of calling a function with arguments that have been evaluated."""

    @abstractmethod
    def assign(self, target: ast.expr, value: Value, scope: Scope) -> None:
        """Bind a name, an attribute or an item, or unpack into several."""

    @abstractmethod
    def change(self, target: ast.expr, value: Value, scope: Scope) -> None:
        """Change in place the object that an expression names."""

    @abstractmethod
    def run_block(self, statements: list[ast.stmt], scope: Scope) -> bool:
        """Read statements, and return whether the code after them can be reached."""

    @abstractmethod
    def repeat(self, axis: Axis | None, body: Callable[[], object]) -> Loop | None:
        """Read a loop's body. Returns the loop if it runs over sites."""

    def evaluate(self, node: ast.expr, scope: Scope) -> Value:
        """Describe an expression's value. Raises `TooLong` once too many have been read."""
        self._budget -= 1
        if self._budget < 0:
            raise TooLong
        with self.at(node, scope):
            return self._evaluate(node, scope)

    @contextmanager
    def at(self, node: ast.expr | ast.stmt, scope: Scope) -> Iterator[None]:
        """Within the block, a doubt names this node's line."""
        reading = self.reading
        outer_where = reading.where
        outer_node = reading.node
        reading.where = f"{scope.function.__code__.co_filename}:{node.lineno}"
        reading.node = id(node)
        try:
            yield
        finally:
            reading.where = outer_where
            reading.node = outer_node

    def structure_of(self, node: ast.expr, scope: Scope) -> Value:
        """Evaluate for keys or shapes alone, which any site's result gives equally well."""
        doubts = dict(self.reading.doubts)
        value = self.evaluate(node, scope)
        self.reading.doubts = doubts
        return value

    def _evaluate(self, node: ast.expr, scope: Scope) -> Value:
        reading = self.reading
        match node:
            case ast.Constant(constant):
                return Value(known=constant)
            case ast.Name(name):
                return self.memory.read(self.memory.variable(scope, name)) or OUTSIDE
            case ast.Attribute(owner, "shape" | "dtype" | "device" as name):
                return self.attribute(self.structure_of(owner, scope), name)
            case ast.Attribute(owner, name):
                return self.attribute(self.evaluate(owner, scope), name)
            case ast.Subscript(owner, index):
                return self._subscript(self.evaluate(owner, scope), index, scope)
            case ast.Call():
                return self.call_expression(node, scope)
            case ast.BinOp(left, ast.Mult(), right) if ast.dump(left) == ast.dump(right):
                base = self.evaluate(left, scope)
                return arithmetic.calculate(reading, ast.Pow, base, Value(known=2))
            case ast.BinOp(left, how, right):
                operands = self.evaluate(left, scope), self.evaluate(right, scope)
                return arithmetic.calculate(reading, type(how), *operands)
            case ast.UnaryOp(ast.Not(), operand):
                return self._negation(self.evaluate(operand, scope))
            case ast.UnaryOp(how, operand):
                value = self.evaluate(operand, scope)
                is_negated = isinstance(how, ast.USub) and value.number is not None
                return value.but(known=-value.known if is_negated else UNKNOWN, home=None)
            case ast.BoolOp(how, operands):
                return self._first_deciding(isinstance(how, ast.Or), operands, scope)
            case ast.Compare(left, comparisons, others):
                values = [self.evaluate(each, scope) for each in (left, *others)]
                return any_of(map(self._compare, comparisons, values, values[1:]))
            case ast.IfExp(test, then, otherwise):
                truth = self.test(test, scope)
                if truth is not None:
                    return self.evaluate(then if truth else otherwise, scope)
                return self._conditional(then, otherwise, scope)
            case ast.Tuple(items) | ast.List(items) | ast.Set(items):
                return self._sequence(items, scope)
            case ast.Dict(keys, items):
                return self._dict(keys, items, scope)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehension(node, node.generators, Scope(scope.function, scope))
            case ast.Lambda():
                return Value(known=Closure(node, scope))
            case ast.NamedExpr(target, source):
                value = self.evaluate(source, scope)
                self.assign(target, value, scope)
                return value
            case ast.Yield(source) | ast.YieldFrom(source):
                self._yield(node, self.evaluate(source, scope) if source else OUTSIDE, scope)
                return OUTSIDE
        children = (each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
        return blend(self.evaluate(each, scope) for each in children).but(degree=0, factor=None)

    # Attributes

    def attribute(self, owner: Value, name: str) -> Value:
        """The result of `owner.name`. A property of the user's is read, never run."""
        live = owner.known
        if name == "absent" and owner.is_partial:
            self.reading.reads_absent = True
        if name in owner.parts:
            return inside(owner, owner.parts[name])
        if live is RUNTIME:
            return self.reading.all_sites() if name == "collaborators" else OUTSIDE
        if name == "runtime" and (live is self.flow or live is SITE_RESULT):
            return Value(known=RUNTIME)
        if live is SITE_RESULT:
            return self._of_site_result(owner, name)
        if isinstance(live, Parent):
            return self._inherited(live, name)
        if owner.is_table and name == "iloc":
            return per_site(blend([owner]), next((v.axis for v in owner.contents if v.axis), None))
        if name in ("shape", "size", "T", "values") and lasting(owner) is UNKNOWN:
            return library.result_of(library.Call(self.reading, name, [owner], {}))
        if lasting(owner) is not UNKNOWN or (live is not UNKNOWN and _has_slots(live)):
            return self._of_object(owner, name)
        if owner.axis or name in ("data", "grad"):
            return owner
        return inside(owner, blend([owner.but(parts={})]))

    def _of_site_result(self, result: Value, name: str) -> Value:
        member = inspect.getattr_static(self.flow_class, name, None)
        if isinstance(member, FunctionType | property):
            return self.bind(member, result, self.flow_class)
        return inside(result, Value(reported=True))

    @property
    def flow_class(self) -> type:
        return class_of(self.flow)

    def _of_object(self, owner: Value, name: str) -> Value:
        live = owner.known
        slot = self.memory.slot(vars(live) if isinstance(live, ModuleType) else live, name)
        if written := self.memory.read(slot):
            return written
        kind = class_of(live)
        member = self._look_up(live, name)
        on_class = inspect.getattr_static(live if isinstance(live, type) else kind, name, None)
        if member is on_class and (hasattr(type(member), "__get__") or isinstance(member, Closure)):
            return self.bind(member, owner, live if isinstance(live, type) else kind)
        if not owner.is_outside:  # the object has since been given what the sites sent
            return inside(owner, blend([owner]))
        return self.memory.remember(slot, member)

    def _look_up(self, live: Any, name: str) -> Any:
        if live is self.flow and name in self.private:
            return self.private[name]
        if isinstance(live, ModuleType):
            return getattr(live, name, UNKNOWN)  # libraries load their parts on first use
        holder = live.kind if isinstance(live, Instance) else live
        member = inspect.getattr_static(holder, name, UNKNOWN)
        if isinstance(member, MemberDescriptorType) and not isinstance(live, Instance | type):
            return getattr(live, name, UNKNOWN)
        return member

    def bind(self, member: Any, receiver: Value, kind: type) -> Value:
        """A class's member, as an instance or the class itself gives it."""
        if isinstance(member, staticmethod):
            return Value(known=member.__func__)
        if isinstance(member, classmethod):
            return Value(known=Partial(Value(known=member.__func__), [Value(known=kind)]))
        if isinstance(member, property | functools.cached_property):
            getter = member.fget if isinstance(member, property) else member.func
            if is_users(getter):
                return self.call(Value(known=getter), [receiver], {})
            return blend([receiver])
        if receiver.known is kind:
            return Value(known=member)
        return Value(known=Partial(Value(known=member), [receiver]))

    def _inherited(self, parent: Parent, name: str) -> Value:
        live = parent.receiver.known
        kind = class_of(live)
        bases = (live if isinstance(live, type) else kind).__mro__
        later = bases[bases.index(parent.after) + 1 :] if parent.after in bases else ()
        for base in later:
            if name in vars(base):
                return self.bind(vars(base)[name], parent.receiver, bases[0])
        return OUTSIDE

    # Subscripts

    def _subscript(self, container: Value, index: ast.expr, scope: Scope) -> Value:
        if isinstance(index, ast.Tuple) and index.elts:
            position = container.dimension if 0 <= container.dimension < len(index.elts) else 0
            for each in index.elts:
                if each is not index.elts[position] and not isinstance(each, ast.Slice):
                    other = self.evaluate(each, scope)
                    if container.is_outside and other.counted:
                        sequences.subscript(self.reading, container, other)
            if container.axis and container.dimension != position:
                return container
            result = self._subscript(container.but(dimension=0), index.elts[position], scope)
            return result.but(dimension=container.dimension) if result.axis else result
        if isinstance(index, ast.Slice):
            parts = index.lower, index.upper, index.step
            bounds = [self.evaluate(each, scope) if each else None for each in parts]
            return sequences.sliced(self.reading, container, bounds)
        key = self.evaluate(index, scope)
        if key.known is None or key.known is Ellipsis:
            return container
        return sequences.subscript(self.reading, container, key)

    # Conditions

    def test(self, node: ast.expr, scope: Scope) -> bool | None:
        """A condition's outcome, where it is settled."""
        value = self.evaluate(node, scope)
        if flat(value).reported and self.reading.loops:
            self.reading.loops[-1].filtered = True
        return self._truth(value)

    def _truth(self, value: Value) -> bool | None:
        is_settled = isinstance(value.known, _SIMPLE) and (self.trusts_state or not value.stored)
        return bool(value.known) if is_settled else None

    def _negation(self, value: Value) -> Value:
        truth = self._truth(value)
        known = UNKNOWN if truth is None else not truth
        return Value(known=known, reported=flat(value).reported, each=value.each)

    def _first_deciding(self, decider: bool, operands: list[ast.expr], scope: Scope) -> Value:
        """The result of `or`, which a true operand decides, or of `and`, which a false one does."""
        possible = []
        for operand in operands:
            value = self.evaluate(operand, scope)
            truth = self._truth(value)
            is_passed_over = truth is not None and truth is not decider
            if not is_passed_over or operand is operands[-1]:
                possible.append(value)
            if truth is decider or (decider and value.is_partial):
                break
        return functools.reduce(self.memory.one_of, possible)

    def _conditional(self, then: ast.expr, otherwise: ast.expr, scope: Scope) -> Value:
        """The result of `then if ... else otherwise`, where the condition is not settled."""
        values = []
        for node in then, otherwise:
            with suppress(Recursing):
                values.append(self.evaluate(node, scope))
        if not values:
            raise Recursing
        loop = self.reading.loops[-1] if self.reading.loops else None
        has_filler = {each.is_outside for each in values} == {True, False}
        if loop and loop.by_name and has_filler:
            loop.axis = Axis.PADDED
        result = functools.reduce(self.memory.one_of, values)
        return result.but(reported=True) if loop and loop.filtered else result

    def _compare(self, how: ast.cmpop, left: Value, right: Value) -> Value:
        stored = left.stored or right.stored
        if isinstance(how, ast.In | ast.NotIn):
            return self._membership(left, right)
        if isinstance(how, ast.Is | ast.IsNot):
            is_settled = right.known is None and (left.known is not UNKNOWN or bool(left.axis))
            outcome = (left.known is None) == isinstance(how, ast.Is)
            return Value(known=outcome if is_settled else UNKNOWN, stored=stored)
        if isinstance(left.known, _SIMPLE) and isinstance(right.known, _SIMPLE):
            with suppress(TypeError):
                return Value(known=_COMPARISONS[type(how)](left.known, right.known), stored=stored)
        return arithmetic.compare(self.reading, how, left, right)

    def _membership(self, member: Value, group: Value) -> Value:
        """The result of `in`. Asking who reported narrows a loop over all sites to those."""
        reading = self.reading
        if member.position and group.is_outside:
            reading.doubt("treats a site by its position in `inputs`", certain=True)
        if not group.is_partial:
            return Value(reported=member.reported and not member.name_of)
        reading.checks_presence = True
        if member.name_of is Axis.ALL and reading.loops and reading.loops[-1].axis is Axis.ALL:
            reading.loops[-1].axis = Axis.REPORTED
            reading.loops[-1].by_name = True
        return OUTSIDE

    # Collections

    def _sequence(self, nodes: list[ast.expr], scope: Scope) -> Value:
        if not any(isinstance(each, ast.Starred) for each in nodes):
            return row(*(self.evaluate(each, scope) for each in nodes))
        pieces = [
            self.evaluate(each.value, scope)
            if isinstance(each, ast.Starred)
            else row(self.evaluate(each, scope))
            for each in nodes
        ]
        return functools.reduce(arithmetic.concatenated, pieces)

    def _dict(self, keys: list[ast.expr | None], items: list[ast.expr], scope: Scope) -> Value:
        result = Value(key=OUTSIDE)
        for key, item in zip(keys, items, strict=True):
            value = self.evaluate(item, scope)
            if key is None:
                result = self.memory.one_of(result, value)
            else:
                result = sequences.with_item(self.reading, result, self.evaluate(key, scope), value)
        return result.but(item=None) if result.parts and None not in keys else result

    def iterable(self, loop: ast.For | ast.comprehension, scope: Scope) -> Value:
        """What a loop runs over. One that sees only a model's keys may take any site's model."""
        match loop.target, loop.iter:
            case _, ast.Call(ast.Attribute(_, "state_dict")):
                return Value(each=self.structure_of(loop.iter, scope).each)
            case ast.Tuple([_, ast.Name("_")]), ast.Call(ast.Name("enumerate"), [ast.Attribute()]):
                return self.structure_of(loop.iter, scope)
        return self.evaluate(loop.iter, scope)

    def _comprehension(
        self, node: _Comprehension, heads: list[ast.comprehension], scope: Scope
    ) -> Value:
        head, *inner = heads
        source = self.iterable(head, scope)
        results: list[Value] = []

        def body() -> None:
            self.assign(head.target, iterated(self.reading, source), scope)
            for condition in head.ifs:
                self.test(condition, scope)
            if inner:
                results.append(self._comprehension(node, inner, scope))
            elif isinstance(node, ast.DictComp):
                key = self.evaluate(node.key, scope).but(each=False)
                results.append(Value(key=key, item=self.evaluate(node.value, scope)))
            else:
                item = self.evaluate(node.elt, scope)
                results.append(Value(item=item, is_list=isinstance(node, ast.ListComp)))

        loop = self.repeat(None if source.dimension else source.axis, body)
        result = results[-1]
        item = result.item or OUTSIDE
        if loop:
            filtered = source.filtered or (loop.filtered and bool(head.ifs))
            axis = Axis.REPORTED if result.is_partial else loop.axis
            traits = {"key": result.key, "is_list": result.is_list, "filtered": filtered}
            return per_site(item, axis, ranked=source.ranked, **traits)
        if self.reading.has_number_for_all(source) and item.is_outside and not inner:
            return per_site(item, Axis.ALL, key=result.key, is_list=result.is_list)
        return result.but(each=item.each and not result.axis)

    def _yield(self, node: ast.expr, value: Value, scope: Scope) -> None:
        slot = self.memory.variable(scope, YIELDED)
        so_far = self.memory.read(slot) or OUTSIDE
        if isinstance(node, ast.YieldFrom):
            self.memory.writes[slot] = arithmetic.concatenated(so_far, value)
        else:
            self.memory.writes[slot] = sequences.appended(so_far, value)


def _has_slots(live: Any) -> bool:
    """Whether it has attributes without a `__dict__`, as a named tuple does."""
    kind = type(live)
    return hasattr(kind, "_fields") or (hasattr(kind, "__slots__") and length_of(live) is None)
