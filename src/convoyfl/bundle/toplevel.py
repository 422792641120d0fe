"""One module's top level: the part that nodes run, and what that part does to each name."""

import argparse
import ast
import collections
import dataclasses
import dis
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from convoyfl.bundle import driver
from convoyfl.bundle.syntax import (
    DEFINITIONS,
    FUNCTIONS,
    globals_stored,
    import_time_nodes,
    loaded,
    mutated,
    stored,
)

NOT_CONSTANT: Any = object()

_CONSTANT_SYNTAX = (
    *(ast.Constant, ast.List, ast.Tuple, ast.Set, ast.Dict, ast.Load, ast.keyword),
    *(ast.UnaryOp, ast.BinOp, ast.unaryop, ast.operator),
)


class TopLevel:
    """`flows` names the flow classes in a module that may drive them; other modules stay whole."""

    def __init__(
        self,
        source: str,
        filename: str,
        flows: Collection[str] | None = None,
        running_line: int | None = None,
        elsewhere: Iterable[ast.stmt] = (),
        is_script: bool = False,
        needed: Collection[str] = (),
    ) -> None:
        self._source = source
        statements = ast.parse(source, filename).body
        self.kept = [
            each
            for each in statements
            if (each.end_lineno or 0) < (running_line or 1 << 60) and not driver.is_main_guard(each)
        ]
        if flows is not None:
            self._drop(driving := driver.driving(self.kept, flows))
            self._drop(driver.stranded(self.kept, driving, needed))
        if is_script:  # nothing imports it, so what its own code does not use is unused
            self._drop(driver.serving(self.kept, [s for s in statements if s not in self.kept]))
        kept = set(self.kept)
        self._dropped = [each for each in statements if each not in kept]

        called = {name for each in self._executed() for name in loaded(each)}
        functions = [each for each in self.kept if isinstance(each, FUNCTIONS)]
        for _ in functions:
            called |= {n for each in functions if each.name in called for n in loaded(each)}
        self._called = [each for each in functions if each.name in called]
        others = [each for each in functions if each.name not in called]
        outside = [*self._dropped, *elsewhere]
        self.bound = stored(self.kept) | globals_stored(self._called)
        self.rebound_outside = stored(outside) | globals_stored(others)
        self.changed_by_driver = self.rebound_outside | mutated(outside)
        self.changed_outside = self.changed_by_driver | mutated(others)
        self._changed_inside = mutated([*self._executed(), *self._called]) | globals_stored(
            self._called
        )

    @property
    def source(self) -> str:
        """The kept statements, each on its own line number."""
        lines = self._source.encode().splitlines()
        for statement in reversed(self._dropped):
            decorators = getattr(statement, "decorator_list", [])
            first = min(each.lineno for each in [statement, *decorators]) - 1
            last = (statement.end_lineno or 0) - 1
            before, after = lines[first][: statement.col_offset], lines[last]
            after = after[statement.end_col_offset :]
            shares_line = before.strip() or after.lstrip().startswith(b";")
            lines[first : last + 1] = [b""] * (last + 1 - first)
            if shares_line:
                lines[first] = before + b"pass" + after
        return b"\n".join(lines).decode().rstrip("\n") + "\n"

    @property
    def has_star_import(self) -> bool:
        return "*" in self.bound

    def read_at_import(self) -> set[str]:
        """The names that statements, class bodies, decorators and defaults read on import."""
        nodes = (node for statement in self.kept for node in import_time_nodes(statement))
        read = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
        return read.union(*(loaded(each) - stored(each.body) for each in self._called))

    def constant(self, name: str, namespace: Mapping[str, Any]) -> Any:
        """What the top level gives `name` or `Class.name`, if that is the same on every machine."""
        owner, _, attribute = name.rpartition(".")
        body = self.kept
        if owner:
            classes = [s for s in body if isinstance(s, ast.ClassDef) and s.name == owner]
            if not classes or name in stored(self._executed()):
                return NOT_CONSTANT
            body = classes[-1].body
        givers = [statement for statement in body if attribute in stored([statement])]
        if name in self._changed_inside or not givers:
            return NOT_CONSTANT
        match givers[-1]:
            case ast.Assign([ast.Name()], value) | ast.AnnAssign(
                ast.Name(), _, ast.expr() as value
            ):
                return _evaluate(value, namespace)
        return NOT_CONSTANT

    def _executed(self) -> list[ast.stmt]:
        return [each for each in self.kept if not isinstance(each, DEFINITIONS)]

    def _drop(self, statements: list[ast.stmt]) -> None:
        dropped = set(statements)
        self.kept = [each for each in self.kept if each not in dropped]


def _evaluate(expression: ast.expr, namespace: Mapping[str, Any]) -> Any:
    """Literals, and records made of them such as `Config(lr=0.1)`. Nothing else is run again."""

    def evaluated(node: ast.expr) -> Any:
        return eval(compile(ast.Expression(node), "<constant>", "eval"), dict(namespace))

    def is_constant(node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            is_name = all(
                isinstance(n, ast.Name | ast.Attribute | ast.Load) for n in ast.walk(node.func)
            )
            parts = all(map(is_constant, [*node.args, *node.keywords]))
            return is_name and parts and _only_stores(evaluated(node.func))
        return isinstance(node, _CONSTANT_SYNTAX) and all(
            map(is_constant, ast.iter_child_nodes(node))
        )

    try:
        return evaluated(expression) if is_constant(expression) else NOT_CONSTANT
    except Exception:  # a name has been rebound since
        return NOT_CONSTANT


def _only_stores(kind: Any) -> bool:
    if kind in (
        dict,
        list,
        set,
        collections.OrderedDict,
        argparse.Namespace,
        types.SimpleNamespace,
    ):
        return True
    if not isinstance(kind, type) or type(kind) is not type or "__new__" in vars(kind):
        return False
    if dataclasses.is_dataclass(kind):
        factories = {field.default_factory for field in dataclasses.fields(kind)} - {
            dataclasses.MISSING
        }
        return not hasattr(kind, "__post_init__") and all(map(_only_stores, factories))
    init = vars(kind).get("__init__")
    calls = init and any(each.opname.startswith("CALL") for each in dis.get_instructions(init))
    return kind.__bases__ == (object,) and not calls
