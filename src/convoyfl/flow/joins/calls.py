"""Reads calls. The user's own functions are read in turn, and `callbacks` takes the rest."""

import ast
import dataclasses
import functools
import inspect
from abc import ABC
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from convoyfl.flow.joins import arithmetic, library, sequences
from convoyfl.flow.joins.callbacks import Callbacks, Keywords
from convoyfl.flow.joins.expressions import SITE_RESULT, YIELDED, Recursing
from convoyfl.flow.joins.memory import Closure, Instance, Parent, Partial, Scope, class_of, lasting
from convoyfl.flow.joins.reading import Reading
from convoyfl.flow.joins.sequences import element, iterated
from convoyfl.flow.joins.values import (
    OUTSIDE,
    UNKNOWN,
    Axis,
    Slot,
    Value,
    blend,
    either,
    row,
)
from convoyfl.flow.source import Definition, definition_of, is_users

_LOADERS = ("load_state_dict", "set_weights", "copy_", "assign", "fit")
_SPREAD = object()  # the `known` of a list that `*` spreads over an unknown number of arguments


class Calls(Callbacks, ABC):
    """The third layer of the reader."""

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._open: list[Definition] = []  # the functions being read, innermost last
        self._taken: dict[Slot, int] = {}  # where an item was first taken from each list

    def call_expression(self, node: ast.Call, scope: Scope) -> Value:
        match node:
            case ast.Call(ast.Name("super")):
                return self._super(scope)
            case ast.Call(ast.Name("eval" | "exec" as name)):
                self.reading.doubt(f"uses {name}(), which cannot be followed")
            case ast.Call(ast.Attribute(owner, "keys")):
                return self.library_call("keys", [self.structure_of(owner, scope)], {})
            case ast.Call(ast.Name("zip"), [*fixed, ast.Starred(rows)]):
                return self._zip_rows(fixed, self.evaluate(rows, scope), scope)
            case ast.Call(ast.Attribute(_, name), [model]) if name.endswith("_like"):
                return self.library_call(name, [self.structure_of(model, scope)], {})
        arguments, keywords = self._arguments(node, scope)
        if isinstance(node.func, ast.Attribute):
            result = self._method(node.func, arguments, keywords, scope)
            if node.args and _changes_its_argument(node.func):
                call = library.Call(self.reading, node.func.attr, arguments, keywords)
                self.change(node.args[0], library.in_place(call), scope)
        elif isinstance(node.func, ast.Name) and node.func.id == "next" and node.args:
            is_kept = isinstance(node.args[0], ast.Name | ast.Attribute)
            result = self._take(arguments[0], Value(known=0), is_kept=is_kept)
            if arguments[0].is_partial and arguments[1:] and arguments[1].known is not None:
                self.reading.fills_in()
        else:
            result = self.call(self.evaluate(node.func, scope), arguments, keywords)
        for keyword in node.keywords:
            if keyword.arg == "out":
                self.change(keyword.value, result, scope)
        return result

    def _arguments(self, node: ast.Call, scope: Scope) -> tuple[list[Value], Keywords]:
        """Evaluate a call's arguments, and spread `*` and `**` as far as their parts are known."""
        arguments: list[Value] = []
        for each in node.args:
            if not isinstance(each, ast.Starred):
                arguments.append(self.evaluate(each, scope))
                continue
            spread = self.evaluate(each.value, scope)
            if spread.is_list and not spread.item and spread.known is UNKNOWN:
                arguments += spread.parts.values()
            else:
                arguments.append(spread.but(known=_SPREAD))
        keywords: Keywords = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value, scope)
            if keyword.arg:
                keywords[keyword.arg] = value
            elif type(value.known) is dict:
                keywords |= {str(k): self.reading.describe(v) for k, v in value.known.items()}
            else:
                keywords |= {str(name): part for name, part in value.parts.items()}
        return arguments, keywords

    def _zip_rows(self, fixed: list[ast.expr], rows: Value, scope: Scope) -> Value:
        """The result of `zip(*fixed, *rows)`, by which joins go through models layer by layer."""
        columns = sequences.transposed(self.reading, rows)
        if not fixed:
            return columns
        column = element(self.reading, columns)
        leading = [iterated(self.reading, self.evaluate(each, scope)) for each in fixed]
        return Value(item=column.but(parts=dict(enumerate(leading))))

    def _super(self, scope: Scope) -> Value:
        after = self.memory.read(self.memory.variable(scope, "__class__")) or OUTSIDE
        while scope.receiver is None and scope.outer:
            scope = scope.outer
        if scope.receiver is None or not isinstance(after.known, type):
            return OUTSIDE
        return Value(known=Parent(scope.receiver, after.known))

    # Methods

    def _method(
        self, node: ast.Attribute, arguments: list[Value], keywords: Keywords, scope: Scope
    ) -> Value:
        """Read a method of the user's, or else go by the method's name."""
        receiver = self.evaluate(node.value, scope)
        name = node.attr
        live = receiver.known
        if live is self.flow and name == "next":
            return OUTSIDE
        if isinstance(live, np.ufunc) and name == "reduce":
            return self.library_call("sum" if live is np.add else "mean", arguments, keywords)
        if isinstance(live, ModuleType | type):
            function = self.attribute(receiver, name)
            if function.known is UNKNOWN:
                return self.library_call(name, arguments, keywords)
            return self.call(function, arguments, keywords)
        if live is SITE_RESULT or lasting(receiver) is not UNKNOWN or name in receiver.parts:
            function = self.attribute(receiver, name)
            if callable(function.known) or _leads_to_users_code(function.known):
                return self.call(function, arguments, keywords)
        if name in ("pop", "popleft") and not (receiver.key or isinstance(live, dict)):
            end = Value(known=-1 if name == "pop" else 0)
            return self._take(receiver, arguments[0] if arguments else end, is_kept=True)
        if changed := self._changed(receiver, name, arguments, keywords):
            self.change(node.value, changed, scope)
            return changed
        return self.library_call("get" if name == "pop" else name, [receiver, *arguments], keywords)

    def _changed(
        self, receiver: Value, name: str, arguments: list[Value], keywords: Keywords
    ) -> Value | None:
        """The receiver after a method that works in place. None for any other method."""
        reading = self.reading
        is_set = name == "add" and (receiver.is_list or isinstance(receiver.known, set))
        if arguments and (name in ("append", "insert", "appendleft") or is_set):
            return sequences.appended(receiver, arguments[-1])
        if arguments and name == "extend":
            return arithmetic.concatenated(receiver, arguments[0])
        if arguments and name == "update" and (receiver.key or isinstance(receiver.known, dict)):
            given = arguments[0]
            if not given.key:
                given = self.library_call("dict", [given], {})
            if given.parts or not given.key:
                # A Counter adds up what it is given, where a dict keeps the last.
                is_tally = given.each and bool(receiver.carried)
                return either(receiver, given).but(known=UNKNOWN, opaque=is_tally)
            if given.axis and not receiver.axis:
                return given
            key = iterated(reading, given)
            return sequences.with_item(reading, receiver, key, element(reading, given))
        if name == "sort" and receiver.is_list:
            return self.sort(receiver, keywords)
        if arguments and name in _LOADERS:
            if name == "fit":
                sequences.check_columns(reading, arguments[0])
            loaded = blend(arguments).but(opaque=False)
            return loaded.but(known=lasting(receiver), stored=receiver.stored)
        if name.endswith("_") and not name.startswith("_"):
            call = library.Call(reading, name[:-1], [receiver, *arguments], keywords)
            return library.in_place(call)
        return None

    def _take(self, source: Value, index: Value, *, is_kept: bool) -> Value:
        """`next` and `pop`, which count positions without a counter."""
        reading = self.reading
        is_in_loop = any(loop.axis is Axis.REPORTED for loop in reading.loops)
        if sequences.is_endless(source):
            return element(reading, source) if is_in_loop else OUTSIDE
        if is_kept and is_in_loop and not source.each and not source.is_partial:
            if source.is_outside or source.axis:
                problem = "takes an item for each site from a list that is not made from `inputs`"
                reading.doubt(problem, certain=True)
        elif is_kept and source.is_partial and not is_in_loop and not source.ranked:
            is_again = (
                source.home and self._taken.setdefault(source.home, reading.node) != reading.node
            )
            if is_again or reading.loops:
                reading.doubt("picks from `inputs` by position", certain=True)
        item = sequences.subscript(reading, source, index)
        return item.but(each=item.each or is_in_loop)

    # Functions

    def call(self, function: Value, arguments: list[Value], keywords: Keywords) -> Value:
        live = function.known
        if isinstance(live, Partial):
            return self.call(live.function, live.arguments + arguments, live.keywords | keywords)
        if isinstance(live, Closure):
            scope = Scope(live.scope.function, live.scope)
            return self._enter(live.definition, scope, arguments, keywords)
        describe = self.reading.describe
        if isinstance(live, functools.partial):
            fixed = {name: describe(value) for name, value in live.keywords.items()}
            leading = [describe(each) for each in live.args]
            return self.call(Value(known=live.func), leading + arguments, fixed | keywords)
        if isinstance(live, MethodType) and is_users(inspect.unwrap(live.__func__)):
            receiver = describe(live.__self__)
            return self.call(Value(known=live.__func__), [receiver, *arguments], keywords)
        if isinstance(live, type) and _is_users_class(live):
            return self._construct(live, arguments, keywords)
        if is_users(live):
            return self._users_function(live, arguments, keywords)
        if (wrapped := _wrapped(live)) and _leads_to_users_code(wrapped):
            return self.call(Value(known=wrapped), arguments, keywords)
        kind = class_of(live)
        is_given_sites = any(each.feels_absence for each in (*arguments, *keywords.values()))
        for name in ("__call__", "forward") if is_given_sites else ("__call__",):
            if is_users(method := inspect.getattr_static(kind, name, None)):
                return self.call(Value(known=method), [function, *arguments], keywords)
        if live is UNKNOWN and is_given_sites:
            self.reading.doubt("hands `inputs` to a function that cannot be identified")
        name = getattr(live, "__name__", "") if callable(live) else ""
        return self.library_call(name or library.MODEL, arguments, keywords)

    def _users_function(
        self, live: FunctionType, arguments: list[Value], keywords: Keywords
    ) -> Value:
        """Read its source. Without one, doubt any call that involves the sites or the flow."""
        if definition := definition_of(live):
            return self._enter(definition, Scope(live), arguments, keywords)
        given = [*arguments, *keywords.values()]
        if any(each.feels_absence or each.each or each.known is self.flow for each in given):
            code = live.__code__
            self.reading.where = self.reading.where or f"{code.co_filename}:{code.co_firstlineno}"
            self.reading.doubt(f"relies on {live.__name__}(), whose source cannot be read")
        return blend(given)

    def _construct(self, kind: type, arguments: list[Value], keywords: Keywords) -> Value:
        """An instance of the user's class. A dataclass or named tuple just takes its fields."""
        fields = list(getattr(kind, "_fields", ()))
        constructor = inspect.getattr_static(kind, "__init__")
        if dataclasses.is_dataclass(kind) and not definition_of(constructor):
            fields = [each.name for each in dataclasses.fields(kind) if each.init]
        given = dict(zip(fields, arguments, strict=False)) | keywords
        if issubclass(kind, tuple):
            by_position: dict[Any, Value] = {
                n: given[name] for n, name in enumerate(fields) if name in given
            }
            return Value(parts=by_position | given)
        instance = Value(known=Instance(kind))
        if fields:
            for name, value in given.items():
                self.memory.writes[self.memory.slot(instance.known, name)] = value
            constructor = getattr(kind, "__post_init__", None)
            arguments = []
            keywords = {}
        if is_users(constructor) or isinstance(constructor, Closure):
            self.call(Value(known=constructor), [instance, *arguments], keywords)
        return instance

    def _enter(
        self, definition: Definition, scope: Scope, arguments: list[Value], keywords: Keywords
    ) -> Value:
        """Read a function's body, and merge what its `return`s give and leave behind."""
        memory = self.memory
        if self._open.count(definition) > 1:
            raise Recursing
        scope.receiver = arguments[0] if arguments else None
        for name, value in self._parameters(definition.args, scope, arguments, keywords).items():
            memory.writes[memory.slot(scope, name)] = value
        yielded = memory.slot(scope, YIELDED)
        memory.writes[yielded] = row()
        before = dict(memory.writes)
        self._open.append(definition)
        try:
            if isinstance(definition, ast.Lambda):
                return self.evaluate(definition.body, scope)
            if self.run_block(definition.body, scope) or not scope.exits:
                scope.exits.append((Value(known=None), memory.writes))
        except Recursing:  # no base case could be told apart
            return blend([*arguments, *keywords.values()])
        finally:
            self._open.pop()
        memory.merge(before, [writes for _, writes in scope.exits])
        if memory.writes[yielded].item:
            return memory.writes[yielded].but(is_list=False, home=None)
        results = [value for value, _ in scope.exits]
        return functools.reduce(memory.one_of, results)

    def _parameters(
        self, signature: ast.arguments, scope: Scope, arguments: list[Value], keywords: Keywords
    ) -> Keywords:
        """Bind a call's arguments to the function's parameters, as Python does."""
        names = [each.arg for each in (*signature.posonlyargs, *signature.args)]
        bound = self._defaults(signature, names, scope)
        rest = row(*arguments[len(names) :])
        spread_at = next((n for n, each in enumerate(arguments) if each.known is _SPREAD), None)
        if spread_at is not None:
            rest = arguments[spread_at].but(known=UNKNOWN)
            count = max(len(names) - spread_at, 0)
            starred = count if signature.vararg else None
            items = sequences.unpack(self.reading, rest, count + bool(signature.vararg), starred)
            arguments = arguments[:spread_at] + items
        bound |= dict(zip(names, arguments, strict=False)) | keywords
        if signature.vararg:
            bound[signature.vararg.arg] = rest
        if signature.kwarg:
            named = {*names, *(each.arg for each in signature.kwonlyargs)}
            extra: dict[Any, Value] = {k: v for k, v in keywords.items() if k not in named}
            bound[signature.kwarg.arg] = Value(key=OUTSIDE, parts=extra)
        return bound

    def _defaults(self, signature: ast.arguments, names: list[str], scope: Scope) -> Keywords:
        """A live function has its defaults. Those of one that the code defines are read."""
        if scope.outer is None:
            function = scope.function
            live = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
            live |= function.__kwdefaults__ or {}
            describe = self.reading.describe
            return {name: describe(value).but(stored=False) for name, value in live.items()}
        nodes = [*zip(reversed(names), reversed(signature.defaults), strict=False)]
        by_keyword = zip(signature.kwonlyargs, signature.kw_defaults, strict=True)
        nodes += [(each.arg, node) for each, node in by_keyword if node]
        return {name: self.evaluate(node, scope.outer) for name, node in nodes}


def _changes_its_argument(function: ast.Attribute) -> bool:
    """True of `np.add.at` and `torch._foreach_add_`."""
    name = function.attr
    return name == "at" or (name.startswith("_foreach_") and name.endswith("_"))


def _wrapped(live: Any) -> Any:
    """The function inside a library's decorator, such as `torch.no_grad()`."""
    is_function = callable(live) and not isinstance(live, type)
    return getattr(live, "__dict__", {}).get("__wrapped__") if is_function else None


def _is_users_class(kind: type) -> bool:
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        return True
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return any(isinstance(m, Closure) or is_users(getattr(m, "__func__", m)) for m in members)


def _leads_to_users_code(live: Any) -> bool:
    """Whether calling this runs code that should be read, and not judged by its name."""
    if isinstance(live, Partial):
        return _leads_to_users_code(live.function.known)
    if isinstance(live, Closure | Instance | functools.partial | MethodType) or is_users(live):
        return True
    if wrapped := _wrapped(live):
        return _leads_to_users_code(wrapped)
    return callable(live) and _is_users_class(live if isinstance(live, type) else type(live))
