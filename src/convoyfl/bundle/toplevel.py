"""One module's top level: the part that nodes run, and what that part does to each name."""

import ast
from collections.abc import Iterable, Mapping
from typing import TypeGuard

from convoyfl.bundle import constants, driver, gaps
from convoyfl.bundle.constants import NOT_CONSTANT
from convoyfl.bundle.effects import SHARED
from convoyfl.bundle.syntax import (
    DEFINITIONS,
    FUNCTIONS,
    Function,
    blanked,
    called_at_import,
    declared_global,
    globals_read_by,
    import_time_nodes,
    mentioned,
    mutated,
    stored,
)


class TopLevel:
    """A module's statements, parted into those that nodes run and those that they do not.

    `script` is given for a module that may hold a driver. `elsewhere` has statements that ran in
    the same namespace without being in `source`, as a notebook's other cells did. The names
    in `given` got their values from such statements.

    These sets hold names, and `Class.attribute`s:

        bound               an import of the kept statements binds it
        changed_by_driver   code that nodes do not run binds it, or changes it in place
        changed_outside     that, or a function changes it which the import does not call
    """

    def __init__(
        self,
        source: str,
        filename: str,
        script: driver.Script | None,
        elsewhere: Iterable[ast.stmt] = (),
        given: Iterable[str] = (),
    ) -> None:
        self._source = source
        self._given = set(given)
        statements = ast.parse(source, filename).body
        self.kept = driver.kept_for_nodes(statements, script)
        self.dropped = driver.without(statements, self.kept)
        self._executed = [each for each in self.kept if not isinstance(each, DEFINITIONS)]

        # The seeded generators, as "module:name", that the import leaves at another place.
        self.generators_behind: set[str] = set()
        if script:
            ran = driver.already_run(statements, script)
            self.generators_behind = gaps.draws(ran, self.kept, script.effects).behind
            drawn = (each for guard in self.dropped for each in script.effects.of(guard))
            self.generators_behind |= {each.generator for each in drawn} - {"", *SHARED}

        functions = [each for each in self.kept if isinstance(each, FUNCTIONS)]
        self._called = _called_by(self._executed, functions)
        uncalled = driver.without(functions, self._called)
        outside = [*self.dropped, *elsewhere]

        self.bound = stored(self.kept) | declared_global(self._called)
        self._rebound_outside = stored(outside) | declared_global(uncalled) | self._given
        self.changed_by_driver = self._rebound_outside | mutated(outside)
        self.changed_outside = self.changed_by_driver | mutated(uncalled)
        self._changed_at_import = mutated([*self._executed, *self._called])
        self._changed_at_import |= declared_global(self._called)

    @property
    def source(self) -> str:
        """The kept statements, each on the line where the user wrote it."""
        return blanked(self._source, self.dropped).rstrip("\n") + "\n"

    @property
    def called(self) -> set[str]:
        """The functions that the import calls."""
        return {each.name for each in self._called}

    def binds(self, name: str) -> bool:
        """Whether a node will have `name`, or `Class.attribute`, once it has imported this."""
        if name in self.bound:
            return True
        if "." in name:
            return self._is_in_class_body(name)
        has_star_import = "*" in self.bound
        return has_star_import and name not in self._rebound_outside

    def missing_at_import(self) -> set[str]:
        """The names that the import itself reads, and that only code outside it binds."""
        read = {
            node.id
            for statement in self.kept
            for node in import_time_nodes(statement)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
        }
        for function in self._called:
            read |= mentioned([function]) - stored(function.body)
        for function in self._decorators_and_constructors():
            read |= globals_read_by(function)
        return (read & self._rebound_outside | self._given) - self.bound

    def _decorators_and_constructors(self) -> list[Function]:
        """What the import runs though no plain statement names it, and all that those call."""
        calls = {name for each in self.kept for name in called_at_import(each)}
        functions = [each for each in self.kept if isinstance(each, FUNCTIONS)]
        found = [each for each in functions if each.name in calls]
        classes = (each for each in self.kept for name in calls if _is_class(each, name))
        methods = (node for each in classes for node in each.body if isinstance(node, FUNCTIONS))
        found += [each for each in methods if each.name in ("__init__", "__post_init__")]
        return found + _called_by(list(found), functions)

    def constant(self, name: str, namespace: Mapping[str, object]) -> object:
        """What the import gives `name` or `Class.attribute`, if that is the same on every machine.

        Otherwise `NOT_CONSTANT`. `namespace` is the live module's.
        """
        owner, _, attribute = name.rpartition(".")
        body = self.kept
        if owner:
            classes = [each for each in body if _is_class(each, owner)]
            if not classes or name in stored(self._executed):
                return NOT_CONSTANT
            body = classes[-1].body
        bindings = [statement for statement in body if attribute in stored([statement])]
        if not bindings or name in self._changed_at_import:
            return NOT_CONSTANT
        match bindings[-1]:
            case ast.Assign(targets, value):
                parts = (_part_for(attribute, target, value) for target in targets)
                if part := next(filter(None, parts), None):
                    return constants.evaluate(part, namespace)
            case ast.AnnAssign(ast.Name(), _, ast.expr() as value):
                return constants.evaluate(value, namespace)
        return NOT_CONSTANT

    def shares_its_assignment(self, name: str) -> bool:
        """True of `B` in `A = B = 1` and in `A, B = 1, 2`."""
        assigned = (stored([each]) for each in self.kept if isinstance(each, ast.Assign))
        return any(name in names and len(names) > 1 for names in assigned)

    def _is_in_class_body(self, name: str) -> bool:
        owner, _, attribute = name.partition(".")
        classes = (node for each in self.kept for node in ast.walk(each) if _is_class(node, owner))
        return any(
            isinstance(node, ast.Name) and node.id == attribute and isinstance(node.ctx, ast.Store)
            for each in classes
            for node in ast.walk(each)
        )


def _part_for(name: str, target: ast.expr, value: ast.expr) -> ast.expr | None:
    """What an assignment gives the name, also in `A, B = 1, 2`."""
    match target, value:
        case ast.Name(bound), _ if bound == name:
            return value
        case ast.Tuple(targets), ast.Tuple(values) if len(targets) == len(values):
            parts = (_part_for(name, *pair) for pair in zip(targets, values, strict=True))
            return next(filter(None, parts), None)
    return None


def _is_class(node: ast.AST, name: str) -> TypeGuard[ast.ClassDef]:
    return isinstance(node, ast.ClassDef) and node.name == name


def _called_by(statements: list[ast.stmt], functions: list[Function]) -> list[Function]:
    """The functions that these statements mention, directly or through one another."""
    names = mentioned(statements)
    while True:
        called = [each for each in functions if each.name in names]
        more = mentioned(called) - names
        if not more:
            return called
        names |= more
