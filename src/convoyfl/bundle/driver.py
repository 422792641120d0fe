"""Tells the statements of a script that drive a flow from those that define it.

Nodes import the second kind. The first stays with the user, whether or not it is under a `__main__`
guard. A statement is left out if it

1. is a `__main__` guard, or does not end before the line that is starting the run;
2. builds participants, a runtime or the flow, reads the command line, or depends on what does;
3. is a definition that nothing needs, and that cannot be made without a statement of kind 2;
4. only prepares a value for statements that are left out, as loading the sites' data does.

Any other module loses only its guard.
"""

import ast
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from convoyfl.bundle.syntax import (
    DEFINITIONS,
    FUNCTIONS,
    import_time_nodes,
    mentioned,
    mutated,
    stored,
)

_STARTS_RUNS = {"FederatedRuntime", "Federation", "LocalRuntime", "Aggregator", "Collaborator"}
_READS_INPUT = {"argv", "parse_args", "parse_known_args", "get_ipython"}
_SETS_UP_PROCESS = re.compile(r"seed|\.(set|use)_\w+$")


@dataclass(frozen=True)
class Script:
    """What the live process shows of a module that may drive a flow."""

    flows: Collection[str]  # the names of its flow classes
    needed: Collection[str]  # the top-level names that the steps may use
    running_line: int | None  # where its top level is starting this run, if it is
    is_main: bool  # nothing imports it, so what its own code does not use is unused


def kept_for_nodes(statements: list[ast.stmt], script: Script | None) -> list[ast.stmt]:
    """The statements of a top level that nodes run, in their order."""
    kept = [each for each in statements if not _is_main_guard(each)]
    if script is None:
        return kept
    if script.running_line:
        kept = [each for each in kept if (each.end_lineno or 0) < script.running_line]
    driving = _driving(kept, script.flows)
    kept = without(kept, driving)
    kept = without(kept, _stranded(kept, driving, script.needed))
    if script.is_main:
        kept = without(kept, _serving(kept, without(statements, kept)))
    return kept


def without(statements: Sequence[ast.stmt], others: Iterable[ast.stmt]) -> list[ast.stmt]:
    unwanted = set(others)
    return [each for each in statements if each not in unwanted]


def _is_main_guard(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.If) or statement.orelse:
        return False
    return ast.unparse(statement.test) in ("__name__ == '__main__'", "'__main__' == __name__")


def _driving(statements: list[ast.stmt], flows: Collection[str]) -> list[ast.stmt]:
    """Those that start runs or read the user's input, and those that depend on them."""
    runs = _Taint(_STARTS_RUNS, flows)
    direct_input = _Taint(_READS_INPUT, (), spreads=False)
    runs_or_input = _Taint(_STARTS_RUNS | _READS_INPUT, flows)
    found = []
    for statement in statements:
        # Each taint must see every statement, so none of these calls may be skipped.
        depends_on_run = runs.reaches(statement)
        reads_input = direct_input.reaches(statement)
        depends_on_either = runs_or_input.reaches(statement)
        # Nodes are sent the value of `args`, and make their own device and seeds from it.
        if depends_on_run or reads_input or (depends_on_either and not _sets_up(statement)):
            found.append(statement)
    return found


def _sets_up(statement: ast.stmt) -> bool:
    """Whether it only assigns, or makes a call that by its name seeds or configures a library."""
    match statement:
        case ast.Expr(ast.Call(function)):
            return bool(_SETS_UP_PROCESS.search(ast.unparse(function)))
        case ast.If(_, body, otherwise):
            return all(map(_sets_up, [*body, *otherwise]))
    return isinstance(statement, ast.Assign | ast.AnnAssign)


def _stranded(
    kept: list[ast.stmt], dropped: list[ast.stmt], needed: Collection[str]
) -> list[ast.stmt]:
    """Definitions that the flow does not need, and whose defaults or decorators were dropped."""
    missing = stored(dropped) - stored(kept)
    wanted = {*needed, *_names_at_import(kept)}
    return [
        each
        for each in kept
        if isinstance(each, (*FUNCTIONS, ast.ClassDef))
        and each.name not in wanted
        and missing & _names_at_import([each])
    ]


def _names_at_import(statements: list[ast.stmt]) -> set[str]:
    nodes = (node for each in statements for node in import_time_nodes(each))
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def _serving(kept: list[ast.stmt], dropped: list[ast.stmt]) -> list[ast.stmt]:
    """The kept statements that only prepare values for the dropped ones."""
    wanted_by_driver = mentioned(dropped)
    defined = stored(each for each in kept if isinstance(each, DEFINITIONS))
    still_kept = {each: mentioned([each]) for each in kept}
    found = []
    # Backwards, since dropping a statement may leave an earlier one with no other user.
    for statement in reversed(kept):
        written = {name.partition(".")[0] for name in stored([statement]) | mutated([statement])}
        if not written & wanted_by_driver or written & defined:
            continue
        if any(isinstance(node, DEFINITIONS) for node in ast.walk(statement)):
            continue
        if any(written & names for other, names in still_kept.items() if other is not statement):
            continue
        found.append(statement)
        wanted_by_driver |= still_kept.pop(statement)
    return found


class _Taint:
    """Follows some words down the top level, through every name that is made from them.

    Show it each statement in order. A call of one of `flows` counts as one of the words. Unless it
    `spreads`, the taint passes to functions and aliases, but not to variables.
    """

    def __init__(self, words: set[str], flows: Collection[str], spreads: bool = True) -> None:
        self._words = words
        self._flows = set(flows)
        self._spreads = spreads
        self._tainted = set(words)

    def reaches(self, statement: ast.stmt) -> bool:
        """Whether running the statement uses a tainted name. Merely defining something does not."""
        if isinstance(statement, FUNCTIONS):
            local = stored(statement.body) | {each.arg for each in statement.args.args}
            shadowed = local - self._words
            if self._mentions(ast.walk(statement), self._tainted - shadowed):
                self._tainted.add(statement.name)
            return False
        bound = stored([statement])
        if isinstance(statement, DEFINITIONS):
            self._tainted -= bound - self._words
            if isinstance(statement, ast.ImportFrom):
                imported = [each for each in statement.names if each.name in self._words]
                self._tainted |= {each.asname or each.name for each in imported}
            return False
        # A class inside `if` or `try` is still only defined: its methods do not run.
        has_class = any(isinstance(node, ast.ClassDef) for node in ast.walk(statement))
        nodes = import_time_nodes(statement) if has_class else ast.walk(statement)
        if self._mentions(nodes, self._tainted):
            if self._spreads:
                self._tainted |= {name.partition(".")[0] for name in bound} - self._flows
            return True
        if isinstance(statement, ast.Assign):  # the name has a clean value from here on
            self._tainted -= bound - self._words
        return False

    def _mentions(self, nodes: Iterable[ast.AST], tainted: set[str]) -> bool:
        for node in nodes:
            match node:
                case ast.Name(name, ast.Load()) if name in tainted:
                    return True
                case ast.Attribute(_, name) if name in self._words:
                    return True
                case ast.Call(ast.Name(name) | ast.Attribute(_, name)) if name in self._flows:
                    return True
        return False
