"""Which names a piece of source binds, reads and changes."""

import ast
from collections.abc import Iterable, Iterator

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef, ast.Import, ast.ImportFrom)

_MUTATORS = {"append", "extend", "insert", "update", "add", "pop", "remove", "clear", "setdefault"}


def import_time_nodes(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, (*FUNCTIONS, ast.Lambda)):
        children = [*getattr(node, "decorator_list", []), node.args]
    for child in children:
        yield from import_time_nodes(child)


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, (*FUNCTIONS, ast.ClassDef, ast.Lambda, ast.comprehension)):
        for child in ast.iter_child_nodes(node):
            yield from _in_scope(child)


def stored(statements: Iterable[ast.stmt]) -> set[str]:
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


def loaded(statement: ast.stmt) -> set[str]:
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}


def globals_stored(functions: Iterable[ast.stmt]) -> set[str]:
    nodes = (node for function in functions for node in ast.walk(function))
    return {name for node in nodes if isinstance(node, ast.Global) for name in node.names}


def mutated(statements: Iterable[ast.stmt]) -> set[str]:
    """The globals, and `Class.attribute`s, that these statements change in place."""
    names = set()
    for statement in statements:
        local = set()
        if isinstance(statement, FUNCTIONS):
            local = {name for name in stored(statement.body) if "." not in name}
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
