"""Reads statements: assignments, branches and loops."""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Callable
from contextlib import suppress

from convoyfl.flow.joins import arithmetic, sequences
from convoyfl.flow.joins.calls import Calls
from convoyfl.flow.joins.expressions import Recursing
from convoyfl.flow.joins.memory import Closure, Scope, Writes, lasting
from convoyfl.flow.joins.sequences import element, iterated
from convoyfl.flow.joins.values import OUTSIDE, UNKNOWN, Axis, Loop, Slot, Value, blend, flat


class Reader(Calls):
    """Reads the user's code as Python would run it, and leaves its doubts in `reading`."""

    def run_block(self, statements: list[ast.stmt], scope: Scope) -> bool:
        for statement in statements:
            with self.at(statement, scope):
                if not self._run(statement, scope):
                    return False
        return True

    def _run(self, node: ast.stmt, scope: Scope) -> bool:
        match node:
            case ast.Assign(targets, source):
                value = self.evaluate(source, scope)
                for target in targets:
                    self.assign(target, value, scope)
            case ast.AnnAssign(target, _, source) if source:
                self.assign(target, self.evaluate(source, scope), scope)
            case ast.AugAssign():
                self._augment(node, scope)
            case ast.Expr(source) | ast.Assert(source):
                self.evaluate(source, scope)
            case ast.Return(source):
                value = self.evaluate(source, scope) if source else Value(known=None)
                scope.exits.append((value, dict(self.memory.writes)))
                return False
            case ast.Raise():
                return False
            case ast.If(test, then, otherwise):
                truth = self.test(test, scope)
                blocks = [then, otherwise] if truth is None else [then if truth else otherwise]
                return self._branch(blocks, scope)
            case ast.For():
                self._for(node, scope)
            case ast.While():
                self._while(node, scope)
            case ast.With(items, body):
                for item in items:
                    value = self.evaluate(item.context_expr, scope)
                    if item.optional_vars:
                        self.assign(item.optional_vars, value, scope)
                return self.run_block(body, scope)
            case ast.Try(body, handlers, otherwise, final):
                self.reading.checks_presence |= bool(handlers)
                goes_on = self._branch([body + otherwise, *(each.body for each in handlers)], scope)
                return self.run_block(final, scope) and goes_on
            case ast.Match():
                return self._match(node, scope)
            case ast.FunctionDef(name):
                self._bind(name, Value(known=Closure(node, scope)), scope)
            case ast.ClassDef(name, bases=[], decorator_list=[], body=body):
                methods = {
                    m.name: Closure(m, scope) for m in body if isinstance(m, ast.FunctionDef)
                }
                self._bind(name, Value(known=type(name, (), methods)), scope)
            case ast.Global(names) | ast.Nonlocal(names):
                scope.shared.update(names)
            case ast.Import() | ast.ImportFrom():
                self._import(node, scope)
            case ast.Pass() | ast.Break() | ast.Continue() | ast.Delete() | ast.AnnAssign():
                pass  # reading on past a `break` or `continue` covers both ways
            case _:
                self.reading.doubt("has a statement that cannot be followed")
        return True

    # Assignments

    def assign(self, target: ast.expr, value: Value, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                self._bind(name, value, scope)
            case ast.Tuple(targets) | ast.List(targets):
                stars = [n for n, each in enumerate(targets) if isinstance(each, ast.Starred)]
                starred = stars[0] if stars else None
                items = sequences.unpack(self.reading, value, len(targets), starred)
                for each, item in zip(targets, items, strict=True):
                    self.assign(each.value if isinstance(each, ast.Starred) else each, item, scope)
            case ast.Attribute(owner, name):
                self._set_attribute(owner, name, value, scope)
            case ast.Subscript(owner, index):
                self._set_item(owner, index, value, scope)

    def change(self, target: ast.expr, value: Value, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                self.memory.change(self.memory.variable(scope, name), value)
            case ast.Call(ast.Attribute(owner, "setdefault" | "get"), [index, *_]):
                self._set_item(owner, index, value, scope)
            case ast.Call(ast.Attribute(owner, _)):
                whole = self.evaluate(owner, scope)
                self.change(owner, value.but(known=lasting(whole)), scope)
            case _:
                self.assign(target, value, scope)

    def _bind(self, name: str, value: Value, scope: Scope) -> None:
        memory = self.memory
        slot = memory.variable(scope, name) if name in scope.shared else memory.slot(scope, name)
        memory.writes[slot] = value.but(home=None) if value.number is not None else value

    def _set_attribute(self, node: ast.expr, name: str, value: Value, scope: Scope) -> None:
        owner = self.evaluate(node, scope)
        if owner.known is self.flow:
            self.reading.confirm(flat(value).doubts)
            if value.key and value.key.position:
                self.reading.doubt("labels the results by their positions in `inputs`")
        if lasting(owner) is not UNKNOWN:
            self.memory.writes[self.memory.slot(owner.known, name)] = value.but(home=None)
        elif name == "data":
            self.change(node, value, scope)
        else:
            part = value.but(home=None, carried=())
            self.change(node, owner.but(parts={**owner.parts, name: part}), scope)

    def _set_item(self, node: ast.expr, index: ast.expr, value: Value, scope: Scope) -> None:
        container = self.evaluate(node, scope)
        indices = index.elts if isinstance(index, ast.Tuple) else [index]
        keys = [self.evaluate(each, scope) for each in indices if not isinstance(each, ast.Slice)]
        keys = [each for each in keys if each.known is not Ellipsis]
        if keys:
            key = next((each for each in keys if each.counted or each.each), keys[0])
            value = sequences.with_item(self.reading, container, key, value)
        elif value.is_partial and not container.is_partial and ast.unparse(index) != ":":
            self.reading.doubt("copies `inputs` into a list that is not made from it", certain=True)
        self.change(node, value, scope)

    def _augment(self, node: ast.AugAssign, scope: Scope) -> None:
        old = self.evaluate(node.target, scope)
        operand = self.evaluate(node.value, scope)
        new = arithmetic.calculate(self.reading, type(node.op), old, operand)
        # Only a part is sure to be changed in place: `total = other` may have copied a number.
        if isinstance(node.target, ast.Name) and old.is_part:
            self.change(node.target, new, scope)
        else:
            self.assign(node.target, new, scope)

    def _import(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        package = scope.function.__globals__.get("__package__")
        for alias in node.names:
            value = OUTSIDE
            if isinstance(node, ast.Import):
                name = alias.name if alias.asname else alias.name.partition(".")[0]
            else:
                name = "." * node.level + (node.module or "")
            with suppress(ImportError):
                name = importlib.util.resolve_name(name, package)
                # In an absence the join is about to run, so importing for it does no harm.
                if name in sys.modules or self.reading.attendance.absent:
                    value = Value(known=importlib.import_module(name))
            if isinstance(node, ast.ImportFrom):
                value = self.attribute(value, alias.name)
            self._bind(alias.asname or alias.name.partition(".")[0], value, scope)

    # Branches

    def _branch(self, blocks: list[list[ast.stmt]], scope: Scope) -> bool:
        """Read blocks of which any one may run, and return whether any reaches its end."""
        before = self.memory.writes
        outcomes = []
        for block in blocks:
            self.memory.writes = dict(before)
            with suppress(Recursing):
                if self.run_block(block, scope):
                    outcomes.append(self.memory.writes)
        self.memory.merge(before, outcomes or [before])
        return bool(outcomes)

    def _match(self, node: ast.Match, scope: Scope) -> bool:
        subject = self.evaluate(node.subject, scope)
        for case in node.cases:
            for pattern in ast.walk(case.pattern):
                if isinstance(pattern, ast.MatchSequence) and subject.is_partial:
                    self.reading.doubt("unpacks `inputs`", certain=True)
                elif isinstance(pattern, ast.MatchAs | ast.MatchStar) and pattern.name:
                    self._bind(pattern.name, blend([subject]), scope)
            if case.guard:
                self.test(case.guard, scope)
        return self._branch([[], *(case.body for case in node.cases)], scope)

    # Loops

    def _for(self, node: ast.For, scope: Scope) -> None:
        source = self.iterable(node, scope)

        def body() -> None:
            item = iterated(self.reading, source)
            self.assign(node.target, item, scope)
            self.run_block(node.body, scope)

        self.repeat(None if source.dimension else source.axis, body)
        self.run_block(node.orelse, scope)

    def _while(self, node: ast.While, scope: Scope) -> None:
        operands = [node.test]
        if isinstance(node.test, ast.Compare):
            operands = [node.test.left, *node.test.comparators]
        values = [self.evaluate(each, scope) for each in operands]
        is_over_sites = any(each.is_partial or each.counted for each in values)

        def body() -> None:
            self.evaluate(node.test, scope)
            self.run_block(node.body, scope)

        self.repeat(Axis.REPORTED if is_over_sites else None, body)
        self.run_block(node.orelse, scope)

    def repeat(self, axis: Axis | None, body: Callable[[], object]) -> Loop | None:
        """Read a loop's body. `axis` gives the sites that it runs over, if any.

        A trial shows which variables the body changes. Their first values are then forgotten,
        and in a loop over sites they are marked as carried, which makes adding to them a total.
        A second trial finds the counters among them, since a body may use one before it counts.
        """
        outer = self.reading.loops
        loop = Loop(axis) if axis else None
        self.reading.loops = [*outer, loop] if loop else outer
        try:
            self._read_loop(loop, body)
        finally:
            self.reading.loops = outer
        return loop

    def _read_loop(self, loop: Loop | None, body: Callable[[], object]) -> None:
        memory = self.memory
        reading = self.reading
        before = dict(memory.writes)
        doubts = dict(reading.doubts)
        body()
        changed = self._changed_since(before)
        if changed:
            start = before | {slot: _carried(value, loop) for slot, value in changed.items()}
            if loop:
                memory.writes = dict(start)
                body()
                start |= self._counters(changed, loop)
            memory.writes = start
            reading.doubts = doubts
            body()
        if loop:
            for slot in changed:
                memory.writes[slot] = _released(memory.writes[slot], loop)

    def _changed_since(self, before: Writes) -> Writes:
        """The earlier value of each slot that had one and has been written since."""
        memory = self.memory
        written = (slot for slot, value in memory.writes.items() if value is not before.get(slot))
        return {slot: old for slot in written if (old := memory.read(slot, before))}

    def _counters(self, changed: Writes, loop: Loop) -> dict[Slot, Value]:
        """The variables that count the loop's turns, and the lists that grow by one in each."""
        found = {}
        for slot, old in changed.items():
            new = self.memory.writes[slot]
            if new.counted and new.carried and not old.counted:
                found[slot] = new.but(position=not new.filtered)
            elif new.is_list and new.is_partial and not old.axis and loop in new.carried:
                found[slot] = new.but(item=element(self.reading, new).but(each=False))
        return found


def _carried(value: Value, loop: Loop | None) -> Value:
    """A variable that a loop changes, as any turn but the first finds it."""
    carried = (*value.carried, loop) if loop else value.carried
    is_constant = value.known is None or isinstance(value.known, int | float | str)
    parts = {key: part.but(known=lasting(part)) for key, part in value.parts.items()}
    return value.but(known=UNKNOWN if is_constant else value.known, carried=carried, parts=parts)


def _released(value: Value, loop: Loop) -> Value:
    """A variable once the loop is over, when it no longer belongs to any one site."""
    is_counter = value.counted and loop in value.carried
    return value.but(
        each=False,
        carried=tuple(each for each in value.carried if each is not loop),
        position=value.position and not is_counter,
    )
