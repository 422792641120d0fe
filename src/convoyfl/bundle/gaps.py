"""Finds the kept statements that would come out differently because others are left out.

    np.random.seed(0)
    rows = np.random.rand(100)    # only the driver wants this, so it is left out
    W = np.random.rand(3)         # and a node would draw another W

Such a statement is left out too. Its names are then outside values, which a node is given before
its import begins, so all that is made from them comes out right.
"""

import ast
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from convoyfl.bundle.effects import SHARED, Effects
from convoyfl.bundle.syntax import DEFINITIONS, mentioned, read_at_import, written


@dataclass
class Draws:
    """What comes of a top level's random draws when only some of its statements run."""

    shifted: list[ast.stmt] = field(default_factory=list)  # kept, but seeded before a gap
    unseeded: list[ast.stmt] = field(default_factory=list)  # kept, and left to chance
    behind: set[str] = field(default_factory=set)  # seeded generators that end at another place


def draws(statements: list[ast.stmt], kept: Collection[ast.stmt], effects: Effects) -> Draws:
    """Follows each generator down the statements, of which nodes run those that are `kept`."""
    found = Draws()
    unseeded = set(SHARED)
    for statement in statements:
        for kind, generator in effects.of(statement):
            if kind == "seeds":
                unseeded.discard(generator)
                found.behind.discard(generator)
            if kind == "configures" or (kind == "seeds" and statement in kept):
                continue
            if generator in unseeded:
                found.unseeded += [statement] if statement in kept else []
            elif statement not in kept:
                found.behind.add(generator)
            elif generator in found.behind:
                found.shifted.append(statement)
        if statement in kept and isinstance(statement, ast.Assign):  # it may make a new generator
            new = {key for key in found.behind if key.partition(":")[2] in _targets(statement)}
            found.behind -= new
    return found


def redrawn(
    found: Draws, wanted: Collection[str], can_send: Callable[[str], bool]
) -> list[ast.stmt]:
    """The draws that give a wanted name its value.

    An object that was left to chance and cannot be sent, such as a new model, is made on each node.
    """
    unseeded = [each for each in found.unseeded if all(map(can_send, _results(each, wanted)))]
    return [
        each
        for each in [*found.shifted, *unseeded]
        if not isinstance(each, DEFINITIONS) and _results(each, wanted)
    ]


def overridden(
    statements: list[ast.stmt],
    kept: Collection[ast.stmt],
    wanted: Collection[str],
    can_send: Callable[[str], bool],
) -> list[ast.stmt]:
    """Defaults that a left-out statement changes before a wanted one reads them.

    In `N = 1; N = int(sys.argv[1]); HALF = N / 2`, the first would hide the value that is sent.
    """
    found = []
    users: dict[str, list[ast.stmt]] = {}  # the kept statements so far that write or read a name
    hiding: dict[str, list[ast.stmt]] = {}
    for statement in statements:
        if statement not in kept:
            hiding |= {name: list(users[name]) for name in written(statement) if name in users}
            continue
        reads = read_at_import(statement)
        if written(statement).intersection(wanted):
            found += [
                each for name in reads & hiding.keys() if can_send(name) for each in hiding[name]
            ]
        if isinstance(statement, DEFINITIONS):
            continue
        for name in written(statement) | (reads & users.keys()):
            users.setdefault(name, []).append(statement)
        for name in _targets(statement) - reads:
            hiding.pop(name, None)
    return found


def wanted_names(kept: list[ast.stmt], needed: Collection[str]) -> set[str]:
    """The names that steps use, and those from which the import makes them."""
    wanted = set(needed)
    for statement in reversed(kept):
        if written(statement) & wanted:
            wanted |= read_at_import(statement)
    return wanted


def _targets(statement: ast.stmt) -> set[str]:
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return {each.id for each in targets if isinstance(each, ast.Name)}


def _results(statement: ast.stmt, wanted: Collection[str]) -> set[str]:
    """The wanted names that a draw sets, also in place as `random.shuffle(ORDER)` does."""
    names = written(statement)
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        names |= mentioned(map(ast.Expr, statement.value.args[:1]))
    return names.intersection(wanted)
