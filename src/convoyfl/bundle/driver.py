"""Tells the statements of a script that drive a flow from those that define it.

Nodes import the second kind. The first stays with the user, whether or not it is under a `__main__`
guard. A statement is left out if it

1. is a `__main__` guard, or does not end before the line that is starting the run;
2. builds participants, a runtime or the flow, reads the command line, or depends on what does;
3. is a definition that nothing needs, and that cannot be made without a statement of kind 2;
4. only prepares a value for statements that are left out, as loading the sites' data does;
5. would come out differently without those, or by chance (see `gaps`), so that its value is sent.

What only assigns, seeds or configures stays, though it depends on the command line.

Any other module loses only its guard.
"""

import ast
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from convoyfl.bundle import gaps
from convoyfl.bundle.effects import Effects
from convoyfl.bundle.syntax import (
    DEFINITIONS,
    FUNCTIONS,
    import_time_nodes,
    is_main_guard,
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
    effects: Effects
    can_send: Callable[[str], bool]  # whether a global's value is plain data


def kept_for_nodes(statements: list[ast.stmt], script: Script | None) -> list[ast.stmt]:
    """The statements of a top level that nodes run, in their order."""
    if script is None:
        return [each for each in statements if not is_main_guard(each)]
    ran = already_run(statements, script)
    driving = _driving(ran, script)
    kept = without(ran, driving)
    kept = without(kept, _stranded(kept, driving, script.needed))
    if script.is_main:
        kept = without(kept, _serving(kept, without(statements, kept), script.needed))
    wanted = gaps.wanted_names(kept, script.needed)
    kept = without(
        kept, gaps.redrawn(gaps.draws(ran, kept, script.effects), wanted, script.can_send)
    )
    return without(kept, gaps.overridden(ran, kept, wanted, script.can_send))


def already_run(statements: list[ast.stmt], script: Script) -> list[ast.stmt]:
    """The statements outside any guard that the user's process has been through."""
    line = script.running_line
    ended = [each for each in statements if not line or (each.end_lineno or 0) < line]
    return [each for each in ended if not is_main_guard(each)]


def without(statements: Sequence[ast.stmt], others: Iterable[ast.stmt]) -> list[ast.stmt]:
    unwanted = set(others)
    return [each for each in statements if each not in unwanted]


def _driving(statements: list[ast.stmt], script: Script) -> list[ast.stmt]:
    """Those that start runs or read the user's input, and those that depend on them."""
    runs = _Taint(_STARTS_RUNS, script.flows)
    direct_input = _Taint(_READS_INPUT, (), spreads=False)
    runs_or_input = _Taint(_STARTS_RUNS | _READS_INPUT, script.flows)
    found = []
    for statement in statements:
        # Each taint must see every statement, so none of these calls may be skipped.
        depends_on_run = runs.reaches(statement)
        reads_input = direct_input.reaches(statement)
        depends_on_either = runs_or_input.reaches(statement)
        # Nodes are sent the value of `args`, and make their own device and seeds from it.
        is_for_the_user = depends_on_either and not _sets_up(statement, script.effects)
        if depends_on_run or reads_input or is_for_the_user:
            found.append(statement)
    return found


def _sets_up(statement: ast.stmt, effects: Effects) -> bool:
    """Whether it only assigns, seeds or configures. A `print` beside that does no harm."""
    match statement:
        case ast.Expr(ast.Call(function)):
            is_named_so = bool(_SETS_UP_PROCESS.search(ast.unparse(function)))
            return is_named_so or effects.sets_up(statement)
        case ast.If(_, body, otherwise) if all(_sets_up(s, effects) for s in [*body, *otherwise]):
            return True
        case ast.If() | ast.For() | ast.Try():
            inner = [each for each in ast.iter_child_nodes(statement) if isinstance(each, ast.stmt)]
            harmless = (_sets_up(each, effects) or _prints(each) for each in inner)
            return effects.sets_up(statement) and all(harmless)
    return isinstance(statement, ast.Assign | ast.AnnAssign)


def _prints(statement: ast.stmt) -> bool:
    return ast.unparse(statement).startswith(("print(", "logging.", "logger.", "warnings."))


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


def _serving(
    kept: list[ast.stmt], dropped: list[ast.stmt], needed: Collection[str]
) -> list[ast.stmt]:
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
        holds_lambda = any(isinstance(node, ast.Lambda) for node in ast.walk(statement))
        if holds_lambda and not written.isdisjoint(needed):
            continue  # a lambda travels only as a reference into the source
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
