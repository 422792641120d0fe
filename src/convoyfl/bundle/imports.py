"""Finds the modules that a source imports."""

import ast
import importlib.util
from collections.abc import Collection, Iterator
from typing import NamedTuple

from convoyfl.bundle.syntax import FUNCTIONS, first_line


class Import(NamedTuple):
    """`certain` is false inside a branch or a function, and for a name that may be no module."""

    module: str
    certain: bool


def imports_in(
    statements: list[ast.stmt], package: str, lines_in_use: Collection[int] | None
) -> Iterator[Import]:
    """The imports of a top level, and of the functions that start on one of `lines_in_use`.

    With None, every function counts. Relative imports are resolved against `package`.
    """

    def scan(node: ast.AST, certain: bool, in_use: bool) -> Iterator[Import]:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield Import(alias.name, certain)
        elif isinstance(node, ast.ImportFrom):
            yield from _from_import(node, package, certain)
        elif isinstance(node, FUNCTIONS):
            if in_use or lines_in_use is None or first_line(node) in lines_in_use:
                for statement in node.body:
                    yield from scan(statement, certain=False, in_use=True)
        elif not _is_for_type_checkers(node):
            # Of all statements with a body, only a class is sure to run it.
            body_is_certain = certain and isinstance(node, ast.ClassDef)
            for child in ast.iter_child_nodes(node):
                yield from scan(child, body_is_certain, in_use)

    for statement in statements:
        yield from scan(statement, certain=True, in_use=False)


def _from_import(node: ast.ImportFrom, package: str, certain: bool) -> Iterator[Import]:
    if node.level and not package:  # a relative import outside a package, which cannot succeed
        return
    module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
    yield Import(module, certain)
    for alias in node.names:
        if alias.name != "*":
            yield Import(f"{module}.{alias.name}", certain=False)


def _is_for_type_checkers(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)
