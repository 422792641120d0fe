"""From a live function to its source: its syntax tree, its `next` calls, and whose it is."""

import ast
import functools
import linecache
import sysconfig
from dataclasses import dataclass
from types import FunctionType

from convoyfl.bundle.syntax import first_line
from convoyfl.flow.transitions import PARAMETERS_OF_NEXT

Definition = ast.FunctionDef | ast.Lambda

_STANDARD_LIBRARY = ("<frozen", sysconfig.get_path("stdlib"))


def is_users(function: object) -> bool:
    """Whether this is a Python function of neither convoyfl nor any installed library."""
    if not isinstance(function, FunctionType):
        return False
    # Ours are told by their module's name, since an editable install lies where a user's code may.
    package = function.__globals__.get("__name__", "").partition(".")[0]
    file = function.__code__.co_filename
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return not (package == "convoyfl" or is_installed or file.startswith(_STANDARD_LIBRARY))


def definition_of(function: FunctionType) -> Definition | None:
    """None if the source is gone, or does not show which of several lambdas this is."""
    code = function.__code__
    linecache.checkcache(code.co_filename)  # the module may have been edited and reloaded
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    found = _definitions(text).get((code.co_firstlineno, code.co_name), [])
    if len(found) > 1:
        # Of the lambdas on a line, it is the one whose body has the place of an instruction.
        spans = {(line, start, end) for line, _, start, end in code.co_positions()}
        found = [each for each in found if isinstance(each, ast.Lambda) and _span(each) in spans]
    return found[0] if len(found) == 1 else None


@dataclass(frozen=True)
class NextCall:
    """A call of a method named `next`, as the source has it."""

    where: str
    receiver: ast.expr
    arguments: dict[str, ast.expr]  # by the parameters of `FLSpec.next`, however they were passed
    has_unknown_keywords: bool  # it ends in `**something`


def next_calls(function: FunctionType) -> list[NextCall]:
    """The calls in a function and in those inside it. There are none if its source is gone."""
    definition = definition_of(function)
    found = []
    for node in ast.walk(definition) if definition else ():
        match node:
            case ast.Call(ast.Attribute(receiver, "next"), positional, keywords):
                arguments = dict(zip(PARAMETERS_OF_NEXT, positional, strict=False))
                arguments |= {each.arg: each.value for each in keywords if each.arg}
                where = f"{function.__code__.co_filename}:{node.lineno}"
                has_unknown_keywords = any(each.arg is None for each in keywords)
                found.append(NextCall(where, receiver, arguments, has_unknown_keywords))
    return found


def _span(function: ast.Lambda) -> tuple[int, int, int | None]:
    return function.body.lineno, function.body.col_offset, function.body.end_col_offset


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
            found.setdefault((first_line(node), node.name), []).append(node)
        elif isinstance(node, ast.Lambda):
            found.setdefault((node.lineno, "<lambda>"), []).append(node)
    return found
