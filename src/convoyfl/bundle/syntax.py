"""Which names a piece of source binds, mentions and changes.

This reads a top level's statements, which have left no code object behind. `uses` answers for
functions, which have.
"""

import ast
from collections.abc import Iterable, Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef, ast.Import, ast.ImportFrom)

_MUTATORS = {"append", "extend", "insert", "update", "add", "pop", "remove", "clear", "setdefault"}


def first_line(statement: ast.stmt) -> int:
    """The line of its first decorator, if it has one. A function's code object starts there too."""
    decorators: list[ast.expr] = getattr(statement, "decorator_list", [])
    return min([statement.lineno, *(each.lineno for each in decorators)])


def import_time_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but of a function it gives only what defining it evaluates."""
    yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, (*FUNCTIONS, ast.Lambda)):
        children = [*getattr(node, "decorator_list", []), node.args]
    for child in children:
        yield from import_time_nodes(child)


def stored(statements: Iterable[ast.stmt]) -> set[str]:
    """The names, and the `name.attribute`s, that these statements bind in their own scope."""
    names = set()
    for statement in statements:
        for node in _in_scope(statement):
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


def mentioned(statements: Iterable[ast.stmt]) -> set[str]:
    """Every variable in these statements, at any depth, whether it is read or written."""
    return {node.id for node in _all_nodes(statements) if isinstance(node, ast.Name)}


def declared_global(functions: Iterable[ast.stmt]) -> set[str]:
    """The globals that these functions may rebind."""
    declarations = (node for node in _all_nodes(functions) if isinstance(node, ast.Global))
    return {name for each in declarations for name in each.names}


def mutated(statements: Iterable[ast.stmt]) -> set[str]:
    """The globals, and `Class.attribute`s, that these statements change in place."""
    names = set()
    for statement in statements:
        local = _locals_of(statement) if isinstance(statement, FUNCTIONS) else set()
        for node in ast.walk(statement):
            if not _is_change(node):
                continue
            # From `a.b[0].c` go down to `a`, and keep the attribute next to it.
            attribute = ""
            while isinstance(node, ast.Attribute | ast.Subscript):
                attribute = getattr(node, "attr", "")
                node = node.value
            if isinstance(node, ast.Name) and node.id not in local:
                names |= {node.id, f"{node.id}.{attribute}"}
    return names


def _is_change(node: ast.AST) -> bool:
    """True of `a.b = ...`, `del a[0]` and `a.append`."""
    if not isinstance(node, ast.Attribute | ast.Subscript):
        return False
    return not isinstance(node.ctx, ast.Load) or getattr(node, "attr", "") in _MUTATORS


def _locals_of(function: Function) -> set[str]:
    parameters = {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)}
    return parameters | stored(function.body)


def _all_nodes(statements: Iterable[ast.stmt]) -> Iterator[ast.AST]:
    for statement in statements:
        yield from ast.walk(statement)


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but it stays out of whatever has variables of its own."""
    yield node
    if not isinstance(node, (*FUNCTIONS, ast.ClassDef, ast.Lambda, ast.comprehension)):
        for child in ast.iter_child_nodes(node):
            yield from _in_scope(child)
