"""Finds what is set from afar: `config.DEPTH = args.depth`, or a call that changes its argument.

The name's own module does not show that, and neither can the live value unless the source gives
the name a constant to compare it with.
"""

import ast
import sys
from collections import ChainMap
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType

from convoyfl.bundle.effects import Namespace, look_up
from convoyfl.bundle.syntax import definition_of, is_change, mutated
from convoyfl.bundle.uses import Global
from convoyfl.codec.walk import is_mutable_type

_REARRANGES = {"sort", "reverse", "fill", "discard", "popitem"}


class Assignments:
    """Show it the code that nodes do not run, and then ask about each global."""

    def __init__(self, is_own: Callable[[str], bool]) -> None:
        self._is_own = is_own
        self._assigned: set[Global] = set()
        self._changed: dict[int, object] = {}  # in place, by `id`
        self._open: set[str] = set()  # modules that are assigned to under computed names

    def read(self, statements: Iterable[ast.stmt], namespace: Namespace) -> None:
        nodes = [node for statement in statements for node in ast.walk(statement)]
        aliases = (node for node in nodes if isinstance(node, ast.alias))
        imported = {each.asname or each.name: sys.modules.get(each.name) for each in aliases}
        visible = ChainMap(dict(namespace), dict[str, object](imported))
        for node in nodes:
            match node:
                case ast.Call(ast.Name("setattr") | ast.Attribute(_, "setattr"), [owner, key, _]):
                    name = str(key.value) if isinstance(key, ast.Constant) else None
                    self._note(owner, name, visible)
                case ast.Attribute(owner, name, ast.Store()):
                    self._note(owner, name, visible)
                case ast.Attribute(owner) | ast.Subscript(owner) if is_change(node):
                    self._note_change(owner, visible)
                case ast.Call():
                    for changed in _changed_by(node, visible, self._is_own):
                        self._note_change(changed, visible)

    def sets(self, name: Global, value: object) -> bool:
        """Whether that code may have given the global its value."""
        if name in self._assigned or id(value) in self._changed:
            return True
        # A guess must not take in what each node should work out, as it does a path or a device.
        is_number_or_table = isinstance(value, int | float | tuple | list | dict)
        return name[0] in self._open and is_number_or_table

    def _note(self, target: ast.expr, name: str | None, namespace: Namespace) -> None:
        owner = look_up(target, namespace)
        if isinstance(owner, ModuleType):
            if name is None:
                self._open.add(owner.__name__)
            else:
                self._assigned.add((owner.__name__, name))
        elif isinstance(owner, type):
            self._assigned.add((owner.__module__, f"{owner.__name__}.{name}"))
        else:
            self._note_change(target, namespace)

    def _note_change(self, target: ast.expr, namespace: Namespace) -> None:
        """A change to `a.b[0]` is one to `a.b` and to `a`."""
        match target:
            case ast.Call(ast.Name("vars"), [owner]) | ast.Attribute(owner, "__dict__"):
                self._note(owner, None, namespace)
                return
        value = look_up(target, namespace)
        if is_mutable_type(type(value)) and not isinstance(value, ModuleType | type):
            self._changed[id(value)] = value
        if isinstance(target, ast.Attribute | ast.Subscript):
            self._note_change(target.value, namespace)


def _changed_by(
    call: ast.Call, namespace: Namespace, is_own: Callable[[str], bool]
) -> list[ast.expr]:
    """The objects that a call is seen to change in place."""
    match call.func:
        case ast.Name("shuffle") | ast.Attribute(_, "shuffle"):
            return call.args[:1]
        case ast.Attribute(owner, method) if method in _REARRANGES or method.endswith("_"):
            return [owner]  # the underscore is how torch marks such a method
    called = look_up(call.func, namespace)
    if isinstance(called, FunctionType) and is_own(called.__module__ or ""):
        definition = definition_of(called)
        changed = mutated(definition.body) if definition else set()
        given = dict(zip(called.__code__.co_varnames, call.args, strict=False))
        given |= {each.arg: each.value for each in call.keywords if each.arg}
        return [argument for name, argument in given.items() if name in changed]
    return []
