"""Picks from a kernel's history the statements that make what a flow uses.

A history is no script: it has old versions of each definition, plots, trials and data. So nothing
is taken unless a name in use leads to it.

    the name holds          what is taken
    a function or a class   the definition that the kernel has, which need not be the last one typed
    a module                its imports
    plain data              nothing, as its live value is sent; a device is chosen on each node
    another object          the statement that made it, and those that worked on it since

What those statements read is taken likewise, as it was when they ran. So are the statements that
seed, or that configure a numerical library.
"""

import ast
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType

from convoyfl.bundle import gaps
from convoyfl.bundle.effects import Effects, Namespace, look_up
from convoyfl.bundle.syntax import (
    DEFINITIONS,
    FUNCTIONS,
    called_at_import,
    definition_of,
    globals_read_by,
    import_time_nodes,
    mentioned,
    mutated,
    read_at_import,
    stored,
)
from convoyfl.codec.code import functions_in

_ASKS_THE_MACHINE = {"is_available", "device_count", "cpu_count"}


class Selection:
    """`statements` are those that ran, in order. `can_send` tells the names of plain data.

    Afterwards `chosen` has the statements for nodes to run, and `by_value` the names that they
    need besides.
    """

    def __init__(
        self,
        statements: list[ast.stmt],
        namespace: Namespace,
        effects: Effects,
        can_send: Callable[[str], bool],
    ) -> None:
        self.chosen: set[ast.stmt] = set()
        self.by_value: set[str] = set()
        self._statements = statements
        self._namespace = namespace
        self._effects = effects
        self._can_send = can_send
        self._seen: set[tuple[str, int, bool]] = set()
        self._bindings: dict[str, list[int]] = {}
        for index, statement in enumerate(statements):
            for name in self._bound_by(statement):
                self._bindings.setdefault(name, []).append(index)

    def choose(self, names: Iterable[str]) -> None:
        """Take what makes these names as they are now."""
        for name in sorted(names):
            self._need(name, len(self._statements), is_called=False)
        setting_up = [i for i, each in enumerate(self._statements) if self._sets_up(each)]
        for index in self._last_of_each(setting_up):
            self._take(index)
        # An object that a node would draw differently is left out, and so is refused by name.
        shifted = gaps.draws(self._statements, self.chosen, self._effects).shifted
        self.chosen -= {each for each in shifted if not isinstance(each, (*DEFINITIONS, ast.Expr))}

    def _need(self, name: str, before: int, is_called: bool) -> None:
        """Provide a name as it was before that statement, which may call it."""
        if name.startswith("__") or (name, before, is_called) in self._seen:
            return
        self._seen.add((name, before, is_called))
        bindings = self._bindings.get(name, [])
        earlier = [index for index in bindings if index < before]
        is_live = len(earlier) == len(bindings) and name in self._namespace
        if is_live and self._can_send(name) and not (earlier and self._is_local(earlier[-1])):
            self.by_value.add(name)
            return
        value = self._namespace[name] if is_live else None
        earlier = [index for index in earlier if self._may_have_made(index, name, value)]
        if not earlier:
            return
        made = self._statements[earlier[-1]]
        if isinstance(made, ast.Import):  # `import a.b` and `import a.c` both bind `a`
            imports = [i for i in earlier if self._imports_under(self._statements[i], name)]
            self.chosen.update(self._statements[index] for index in self._last_of_each(imports))
        self._take(earlier[-1])
        if is_called and isinstance(made, (*FUNCTIONS, ast.ClassDef)):
            for inner in sorted(globals_read_by(made)):
                self._need(inner, before, is_called=True)
        if not isinstance(value, ModuleType) and not isinstance(made, ast.Import):
            for index in range(earlier[-1] + 1, before):
                if self._works_on(self._statements[index], name, made):
                    self._take(index)

    def _take(self, index: int) -> None:
        statement = self._statements[index]
        self.chosen.add(statement)
        called = called_at_import(statement)
        for name in sorted(read_at_import(statement)):
            self._need(name, index, name in called)

    def _bound_by(self, statement: ast.stmt) -> set[str]:
        """An import of what is not loaded has failed, or has no part in what the kernel holds."""
        match statement:
            case ast.Import(names) if any(each.name not in sys.modules for each in names):
                return set()
            case ast.ImportFrom(module) if module == "__future__" or module not in sys.modules:
                return set()
            case ast.ImportFrom(str(module), [ast.alias("*")]):
                public = [name for name in vars(sys.modules[module]) if not name.startswith("_")]
                return set(getattr(sys.modules[module], "__all__", public))
            case ast.AnnAssign(value=None):
                return set()
        return stored([statement])

    def _may_have_made(self, index: int, name: str, value: object) -> bool:
        """False for a definition that is not the live one, as when its cell failed above it."""
        statement = self._statements[index]
        if not isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
            return True
        members = vars(value).values() if isinstance(value, type) else [value]
        live = [
            definition_of(function)
            for member in members
            for function in functions_in(member)
            if function.__code__.co_qualname.partition(".")[0] == name
            and function.__globals__ is self._namespace
            and "get_ipython" not in function.__code__.co_names
        ]
        typed = {ast.dump(node) for node in ast.walk(statement) if isinstance(node, FUNCTIONS)}
        return all(ast.dump(each) in typed for each in live if each)

    def _works_on(self, statement: ast.stmt, name: str, made: ast.stmt) -> bool:
        """Whether it sets a part of the object, calls a method for its effect, or has that done."""
        if isinstance(statement, DEFINITIONS):
            return _registers(statement, name)
        if name in mutated([statement]):
            return True
        if isinstance(made, DEFINITIONS):
            return False
        for node in import_time_nodes(statement):
            match node:
                case ast.Expr(ast.Call(ast.Attribute(owner))) if name in _names_in(owner):
                    return True
                case ast.For(_, items, body) if name in _names_in(items) and mutated(body):
                    return True
                case ast.Expr(ast.Call(function, arguments)) if name in _names_in(*arguments):
                    called = look_up(function, self._namespace)
                    if isinstance(called, FunctionType) and called.__globals__ is self._namespace:
                        return True
        return False

    def _sets_up(self, statement: ast.stmt) -> bool:
        """True of a statement that is run for that alone, and not of a training that seeds too."""
        match statement:
            case ast.If(_, body, otherwise):
                return all(map(self._sets_up, [*body, *otherwise]))
            case ast.Expr(ast.Call()) | ast.Assign([ast.Attribute()]):
                kinds = {each.kind for each in self._effects.of(statement)}
                return bool(kinds) and "draws" not in kinds
        return False

    def _is_local(self, index: int) -> bool:
        """Whether the statement asks about the machine, which each node must do for itself."""
        nodes = ast.walk(self._statements[index])
        return any(getattr(node, "attr", None) in _ASKS_THE_MACHINE for node in nodes)

    def _imports_under(self, statement: ast.stmt, name: str) -> bool:
        aliases = statement.names if isinstance(statement, ast.Import) else []
        return any(each.name.startswith(f"{name}.") and not each.asname for each in aliases)

    def _last_of_each(self, indices: list[int]) -> Iterable[int]:
        """A cell that was run several times counts once."""
        return {ast.dump(self._statements[index]): index for index in indices}.values()


def _names_in(*expressions: ast.expr) -> set[str]:
    return mentioned(map(ast.Expr, expressions))


def _registers(definition: ast.stmt, name: str) -> bool:
    """True of a definition under `@name.register`."""
    parts = (node for each in getattr(definition, "decorator_list", []) for node in ast.walk(each))
    return any(isinstance(node, ast.Attribute) and name in _names_in(node) for node in parts)
