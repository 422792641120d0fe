"""Tells the statements of a script that drive a flow from those that define it.

Nodes import the second kind. The first, which parses the command line, loads participants' data,
builds runtimes and starts runs, stays with the user whether or not it is under a `__main__` guard.
"""

import ast
import re
from collections.abc import Collection, Iterable

from convoyfl.bundle.syntax import (
    DEFINITIONS,
    FUNCTIONS,
    import_time_nodes,
    loaded,
    mutated,
    stored,
)

_RUNNING = {"FederatedRuntime", "Federation", "LocalRuntime", "Aggregator", "Collaborator"}
_ASKING = {"argv", "parse_args", "parse_known_args", "get_ipython"}
_SETS_UP_PROCESS = re.compile(r"seed|\.(set|use)_\w+$")


def is_main_guard(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.If) or statement.orelse:
        return False
    return ast.unparse(statement.test) in ("__name__ == '__main__'", "'__main__' == __name__")


def driving(statements: list[ast.stmt], flows: Collection[str]) -> list[ast.stmt]:
    running, any_kind = _Taint(_RUNNING, flows), _Taint(_RUNNING | _ASKING, flows)
    asking, found = _Taint(_ASKING, (), spreads=False), []
    for statement in statements:
        runs, asks, drives = (each.reaches(statement) for each in (running, asking, any_kind))
        # Nodes are sent the value of `args`, and make their own device and seeds from it.
        if runs or asks or (drives and not _sets_up(statement)):
            found.append(statement)
    return found


def stranded(
    kept: list[ast.stmt], dropped: list[ast.stmt], needed: Collection[str]
) -> list[ast.stmt]:
    """Definitions that the flow does not need, and whose defaults or decorators were dropped."""
    missing, found = stored(dropped) - stored(kept), list[ast.stmt]()
    for statement in kept:
        if isinstance(statement, (*FUNCTIONS, ast.ClassDef)) and statement.name not in needed:
            names = (getattr(node, "id", None) for node in import_time_nodes(statement))
            if not missing.isdisjoint(names) and not _is_used(statement.name, kept):
                found.append(statement)
    return found


def _is_used(name: str, statements: list[ast.stmt]) -> bool:
    nodes = (node for each in statements for node in import_time_nodes(each))
    return any(getattr(node, "id", None) == name for node in nodes)


def serving(kept: list[ast.stmt], dropped: list[ast.stmt]) -> list[ast.stmt]:
    """The kept statements that only prepare values for the dropped ones, such as sites' data."""
    wanted = {name for each in dropped for name in loaded(each)}
    rest, found = {id(each): loaded(each) for each in kept}, []
    for statement in reversed(kept):
        names = {name.partition(".")[0] for name in stored([statement]) | mutated([statement])}
        defines = any(isinstance(node, DEFINITIONS) for node in ast.walk(statement))
        others = (mentioned for key, mentioned in rest.items() if key != id(statement))
        if (
            names & wanted
            and not defines
            and all(map(names.isdisjoint, others))
            and not (names & stored(each for each in kept if isinstance(each, DEFINITIONS)))
        ):
            found.append(statement)
            wanted |= rest.pop(id(statement))
    return found


def _sets_up(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(function)):
            return bool(_SETS_UP_PROCESS.search(ast.unparse(function)))
        case ast.If(_, body, otherwise):
            return all(map(_sets_up, [*body, *otherwise]))
    return isinstance(statement, ast.Assign | ast.AnnAssign)


class _Taint:
    """Follows some words down the top level, through every name that is made from them."""

    def __init__(self, words: set[str], flows: Collection[str], spreads: bool = True) -> None:
        self._spreads = spreads
        self._words = words
        self._flows = set(flows)
        self._names = set(words)

    def reaches(self, statement: ast.stmt) -> bool:
        bound = stored([statement])
        if isinstance(statement, FUNCTIONS):
            local = stored(statement.body) | {each.arg for each in statement.args.args}
            if self._mentions(ast.walk(statement), self._names - (local - self._words)):
                self._names.add(statement.name)
            return False
        if isinstance(statement, DEFINITIONS):
            aliases = statement.names if isinstance(statement, ast.ImportFrom) else []
            self._names -= bound - self._words
            self._names |= {
                each.asname or each.name for each in aliases if each.name in self._words
            }
            return False
        has_class = any(isinstance(node, ast.ClassDef) for node in ast.walk(statement))
        nodes = import_time_nodes(statement) if has_class else ast.walk(statement)
        if self._mentions(nodes, self._names):
            if self._spreads:
                self._names |= {name.partition(".")[0] for name in bound} - self._flows
            return True
        if isinstance(statement, ast.Assign):
            self._names -= bound - self._words
        return False

    def _mentions(self, nodes: Iterable[ast.AST], names: set[str]) -> bool:
        for node in nodes:
            match node:
                case ast.Name(name, ast.Load()) if name in names:
                    return True
                case ast.Attribute(_, name) if name in self._words:
                    return True
                case ast.Call(ast.Name(name) | ast.Attribute(_, name)) if name in self._flows:
                    return True
        return False
