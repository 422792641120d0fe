"""Lambdas and local functions, which have no name by which another node could find them.

Their code never travels. A state holds a `Reference`, and the receiver looks for that code in its
own copy of the source. What a function has captured, and its defaults, travel as any other values.

A reference holds no line number. A notebook's kernel counts lines differently from a node, and a
run may be resumed after lines were added above.
"""

import dis
import importlib
import pkgutil
import re
import site
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from inspect import CO_OPTIMIZED
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from convoyfl.codec import names
from convoyfl.codec.classes import dotted, loaded
from convoyfl.codec.code import functions_in, nested_code
from convoyfl.codec.walk import ATOMS, parts_of

# What a function has besides its code and its cells.
SETTINGS = ("__name__", "__defaults__", "__kwdefaults__", "__dict__")


class Reference(NamedTuple):
    """Where a function's code lies in a module."""

    module: str
    holder: str  # the top-level name that leads to it
    name: str  # its qualified name, such as `Study.train.<locals>.<lambda>`
    position: int  # among those of that name, in the order of the source
    total: int  # how many have that name, so that an edit cannot put one in another's place


class Import(NamedTuple):
    """An `import` in a function: the module that it loads, and the dotted name that it binds."""

    module: str
    bound: str

    def run(self) -> object:
        importlib.import_module(self.module)
        return pkgutil.resolve_name(self.bound)


class Definition(NamedTuple):
    """What the source says about a function."""

    code: CodeType
    namespace: dict[str, Any]
    # Captured variables that an `import` has set. The receiver runs that statement again, since
    # bytes that could choose a module might put `pickle` where the source says `json`.
    imports: dict[str, Import]

    def function(self, cells: dict[str, CellType]) -> FunctionType:
        closure = tuple(cells[name] for name in self.code.co_freevars)
        return FunctionType(self.code, self.namespace, closure=closure)


def refer(function: FunctionType) -> Reference | None:
    """None if nothing at the top level of its module leads to its code."""
    namespace = function.__globals__
    name = name_of(function.__code__)
    outermost = name.partition(".")[0]
    # A lambda at the top level belongs to whatever holds it, such as a dict of them.
    for holder in (outermost, *namespace):
        if holder.isidentifier() and not holder.startswith("__"):
            namesakes = _named(name, _code_under(namespace, holder))
            if function.__code__ in namesakes:
                position = namesakes.index(function.__code__)
                return Reference(module_of(function), holder, name, position, len(namesakes))
    return None


def resolve(reference: Reference, namespace: dict[str, Any]) -> Definition:
    """Raises LookupError unless the module with these globals has such a function."""
    around = _code_under(namespace, reference.holder)
    namesakes = _named(reference.name, around)
    if len(namesakes) != reference.total:
        raise LookupError(reference.name)
    code = namesakes[reference.position]
    imports: dict[str, Import] = {}
    for outer in around:
        if code in nested_code(outer):
            imports |= _captured_imports(outer)
    return Definition(code, namespace, imports)


def module_of(function: FunctionType) -> str:
    """Not `__module__`, which a decorator copies from the function that it wraps."""
    return str(function.__globals__.get("__name__", ""))


def name_of(code: CodeType) -> str:
    """Its qualified name, less the comprehensions, which only Python 3.11 counts as functions."""
    return re.sub(r"<(list|set|dict)comp>\.", "", code.co_qualname)


def under_its_name(function: FunctionType) -> object:
    """What its name leads to. That is the function itself for a plain `def` or a method."""
    found = loaded(dotted(function))
    return getattr(found, "__func__", found)


def cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def captured_by(function: FunctionType) -> dict[str, Any]:
    """The variables of the functions around it that it uses, and that have a value."""
    found = {}
    for name, cell in cells_of(function).items():
        with suppress(ValueError):  # an empty cell
            found[name] = cell.cell_contents
    return found


def settings_of(function: FunctionType) -> dict[str, Any]:
    return {name: each for name in SETTINGS if (each := getattr(function, name))}


def is_flow(value: object) -> bool:
    return issubclass(type(value), names.find("FLSpec"))


def is_users_closure(value: object) -> bool:
    """Whether it would travel as a reference, for code that has no `Vocabulary` to ask."""
    return (
        type(value) is FunctionType
        and not value.__code__.co_filename.startswith(_installed_folders())
        and under_its_name(value) is not value
    )


@cache
def _installed_folders() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()


def _code_under(namespace: dict[str, Any], holder: str) -> list[CodeType]:
    """All of the module's own code that one of its globals leads to."""
    functions = (each for each in _reached(namespace, holder) if each.__globals__ is namespace)
    return list(dict.fromkeys(code for each in functions for code in nested_code(each.__code__)))


def _reached(namespace: dict[str, Any], holder: str) -> Iterator[FunctionType]:
    """The functions in a global: through classes, containers, decorators and defaults."""
    pending = [namespace.get(holder)]
    seen: set[int] = set()
    for value in pending:  # which grows on the way
        if type(value) in ATOMS or id(value) in seen or is_flow(value):
            continue
        seen.add(id(value))
        for function in functions_in(value):
            yield function
            pending += [*captured_by(function).values()]
            pending += [function.__defaults__, function.__kwdefaults__]
        is_own_class = isinstance(value, type) and value.__module__ == namespace["__name__"]
        pending += vars(value).values() if is_own_class else parts_of(value)


def _named(name: str, codes: list[CodeType]) -> list[CodeType]:
    """The functions of that name in the order of the source, which no compiler changes."""

    def place(code: CodeType) -> tuple[int, tuple[int, int]]:
        ends = ((line or 0, column or 0) for _, line, _, column in code.co_positions())
        return code.co_firstlineno, max(ends)

    return sorted((each for each in codes if name_of(each) == name and _is_def(each)), key=place)


def _is_def(code: CodeType) -> bool:
    """Not a class's body or a generator expression, which would crash if it were called."""
    is_named = code.co_name.isidentifier() or code.co_name == "<lambda>"
    return is_named and bool(code.co_flags & CO_OPTIMIZED)


@lru_cache(256)
def _captured_imports(code: CodeType) -> dict[str, Import]:
    """The absolute imports of a function that set a variable which an inner function uses."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    found = {}
    for at, step in enumerate(steps):
        before = steps[at - 1]
        if step.opname == "IMPORT_NAME":
            level, members, module = (each.argval for each in steps[at - 2 : at + 1])
        elif step.opname != "STORE_DEREF":
            continue
        elif before.opname == "IMPORT_NAME":
            found[step.argval] = Import(module, module.partition(".")[0])
        elif before.opname == "IMPORT_FROM" and not level:
            found[step.argval] = Import(module, f"{module}.{before.argval}" if members else module)
    return found
