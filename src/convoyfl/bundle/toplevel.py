"""Splits a script's top level into what defines the flow and what drives it.

Nodes import the first part. The second, which builds runtimes, parses the command line and starts
runs, stays with the user whether or not it stands under a `__main__` guard.
"""

import ast
from collections.abc import Collection, Iterable, Iterator
from typing import Any

_DRIVER_WORDS = {
    *("FederatedRuntime", "Federation", "LocalRuntime", "Aggregator", "Collaborator"),
    *("argv", "parse_args", "parse_known_args", "get_ipython"),
}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef, ast.Import, ast.ImportFrom)
_MUTATORS = {"append", "extend", "insert", "update", "add", "pop", "remove", "clear", "setdefault"}

NOT_LITERAL: Any = object()


class TopLevel:
    """`flows` names the flow classes in a module that may drive them; other modules stay whole."""

    def __init__(
        self,
        source: str,
        filename: str,
        flows: Collection[str] | None = None,
        running_line: int | None = None,
        elsewhere: Iterable[ast.stmt] = (),
    ) -> None:
        self.kept: list[ast.stmt] = []
        self._dropped: list[ast.stmt] = []
        self._source = source
        self._flows = set(flows or ())
        driven = set(_DRIVER_WORDS)
        for statement in ast.parse(source, filename).body:
            reached = running_line is None or (statement.end_lineno or 0) < running_line
            if not reached or _is_main_guard(statement):
                self._dropped.append(statement)
            elif flows is not None and self._drives(statement, driven):
                self._dropped.append(statement)
                driven |= {name.partition(".")[0] for name in _stored([statement])} - self._flows
            else:
                self.kept.append(statement)
        called = {name for each in self._executed() for name in _loaded(each)}
        functions = [each for each in self.kept if isinstance(each, _FUNCTIONS)]
        for _ in functions:
            called |= {n for each in functions if each.name in called for n in _loaded(each)}
        setters = [each for each in functions if each.name in called]
        others = [each for each in functions if each.name not in called]
        outside = [*self._dropped, *elsewhere]
        self.bound = _stored(self.kept) | _globals_stored(setters)
        self.rebound_outside = _stored(outside) | _globals_stored(others)
        self.changed_outside = self.rebound_outside | _mutated([*outside, *others])
        self._changed_inside = _mutated([*self._executed(), *setters]) | _globals_stored(setters)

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

    def needed_by_definitions(self) -> set[str]:
        """Names that class bodies, decorators and defaults read while the module is imported."""
        return {
            node.id
            for statement in self.kept
            for node in _import_time_nodes(statement)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
        }

    def literal(self, name: str) -> Any:
        """The constant that the top level gives `name` or `Class.name`, if it does nothing else."""
        owner, _, attribute = name.rpartition(".")
        body = self.kept
        if owner:
            classes = [s for s in body if isinstance(s, ast.ClassDef) and s.name == owner]
            if not classes or name in _stored(self._executed()):
                return NOT_LITERAL
            body = classes[-1].body
        givers = [statement for statement in body if attribute in _stored([statement])]
        if name in self._changed_inside or not givers:
            return NOT_LITERAL
        match givers[-1]:
            case ast.Assign([ast.Name()], value) | ast.AnnAssign(
                ast.Name(), _, ast.expr() as value
            ):
                if all(isinstance(n, _CONSTANT_SYNTAX) for n in ast.walk(value)):
                    return eval(compile(ast.Expression(value), "<literal>", "eval"), {})
        return NOT_LITERAL

    def _executed(self) -> list[ast.stmt]:
        return [each for each in self.kept if not isinstance(each, _DEFINITIONS)]

    def _drives(self, statement: ast.stmt, driven: set[str]) -> bool:
        if isinstance(statement, ast.ImportFrom):
            driven |= {a.asname for a in statement.names if a.asname and a.name in _DRIVER_WORDS}
        if isinstance(statement, _FUNCTIONS):
            local = _stored(statement.body) | {each.arg for each in statement.args.args}
            if self._mentions(ast.walk(statement), driven - (local - _DRIVER_WORDS)):
                driven.add(statement.name)
            return False
        if isinstance(statement, _DEFINITIONS):
            driven -= _stored([statement]) - _DRIVER_WORDS - self._aliases(statement)
            return False
        if any(isinstance(node, ast.ClassDef) for node in ast.walk(statement)):
            return self._mentions(_import_time_nodes(statement), driven)
        drives = self._mentions(ast.walk(statement), driven)
        if not drives and isinstance(statement, ast.Assign):
            driven -= _stored([statement]) - _DRIVER_WORDS
        return drives

    @staticmethod
    def _aliases(statement: ast.stmt) -> set[str]:
        aliases = statement.names if isinstance(statement, ast.ImportFrom) else []
        return {alias.asname for alias in aliases if alias.asname and alias.name in _DRIVER_WORDS}

    def _mentions(self, nodes: Iterable[ast.AST], driven: set[str]) -> bool:
        for node in nodes:
            match node:
                case ast.Name(name, ast.Load()) if name in driven:
                    return True
                case ast.Attribute(_, name) if name in _DRIVER_WORDS:
                    return True
                case ast.Call(ast.Name(name) | ast.Attribute(_, name)) if name in self._flows:
                    return True
        return False


_CONSTANT_SYNTAX = (
    *(ast.Constant, ast.List, ast.Tuple, ast.Set, ast.Dict, ast.Load),
    *(ast.UnaryOp, ast.BinOp, ast.unaryop, ast.operator),
)


def _is_main_guard(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.If) or statement.orelse:
        return False
    return ast.unparse(statement.test) in ("__name__ == '__main__'", "'__main__' == __name__")


def _import_time_nodes(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, (*_FUNCTIONS, ast.Lambda)):
        children = [*getattr(node, "decorator_list", []), node.args]
    for child in children:
        yield from _import_time_nodes(child)


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, (*_FUNCTIONS, ast.ClassDef, ast.Lambda, ast.comprehension)):
        for child in ast.iter_child_nodes(node):
            yield from _in_scope(child)


def _stored(statements: Iterable[ast.stmt]) -> set[str]:
    """The names, and the `name.attribute`s, that these statements bind in their own scope."""
    names = set()
    for node in (node for statement in statements for node in _in_scope(statement)):
        match node:
            case ast.Name(name, ast.Store()) | ast.ClassDef(name):
                names.add(name)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                names.add(name)
            case ast.Attribute(ast.Name(owner), name, ast.Store()):
                names.add(f"{owner}.{name}")
            case ast.alias(name, alias):
                names.add(alias or name.partition(".")[0])
    return names


def _loaded(statement: ast.stmt) -> set[str]:
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}


def _globals_stored(functions: Iterable[ast.stmt]) -> set[str]:
    nodes = (node for function in functions for node in ast.walk(function))
    return {name for node in nodes if isinstance(node, ast.Global) for name in node.names}


def _mutated(statements: Iterable[ast.stmt]) -> set[str]:
    """The globals, and `Class.attribute`s, that these statements change in place."""
    names = set()
    for statement in statements:
        local = set()
        if isinstance(statement, _FUNCTIONS):
            local = {name for name in _stored(statement.body) if "." not in name}
            local |= {each.arg for each in ast.walk(statement.args) if isinstance(each, ast.arg)}
        for node in ast.walk(statement):
            changes = isinstance(node, ast.Attribute | ast.Subscript) and (
                not isinstance(node.ctx, ast.Load) or getattr(node, "attr", "") in _MUTATORS
            )
            path = []
            while changes and isinstance(node, ast.Attribute | ast.Subscript):
                path.append(getattr(node, "attr", ""))
                node = node.value
            if changes and isinstance(node, ast.Name) and node.id not in local:
                names |= {node.id, f"{node.id}.{path[-1]}"}
    return names
