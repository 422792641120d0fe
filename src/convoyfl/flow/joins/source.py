"""Finds a function's syntax tree, and tells the user's functions from those of libraries."""

import ast
import functools
import linecache
import sysconfig
from pathlib import Path
from types import FunctionType

Definition = ast.FunctionDef | ast.Lambda

_NOT_THE_USERS = (
    "<frozen",
    sysconfig.get_path("stdlib"),
    f"{Path(__file__).parents[2]}/",
)


def is_users(function: object) -> bool:
    if not isinstance(function, FunctionType):
        return False
    file = function.__code__.co_filename
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return not is_installed and not file.startswith(_NOT_THE_USERS)


def definition_of(function: FunctionType) -> Definition | None:
    """None if the source is gone, or does not show which of several lambdas this is."""
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    found = _definitions(text).get((code.co_firstlineno, code.co_name), [])
    if len(found) > 1:
        spans = {(line, start, end) for line, _, start, end in code.co_positions()}
        bodies = [(each, each.body) for each in found if isinstance(each, ast.Lambda)]
        found = [each for each, b in bodies if (b.lineno, b.col_offset, b.end_col_offset) in spans]
    return found[0] if len(found) == 1 else None


@functools.lru_cache(maxsize=64)
def _definitions(text: str) -> dict[tuple[int, str], list[Definition]]:
    """A file's functions by first line and name, as their code objects give those."""
    found: dict[tuple[int, str], list[Definition]] = {}
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return found
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            found.setdefault((first, node.name), []).append(node)
        elif isinstance(node, ast.Lambda):
            found.setdefault((node.lineno, "<lambda>"), []).append(node)
    return found
