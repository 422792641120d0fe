"""The functions that models and optimizers hold: activations, initializers, optax's updates.

Many are closures, since `optax.adam(0.1)` is only a pair of functions that remember 0.1. One
travels as the place of its code in the installed library, and the values that it remembers. No
code travels, and the decoder calls none.
"""

import importlib
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType
from typing import Any

from convoyfl.codec.grammar import Recipe

# The modules whose functions a state may hold. They only compute.
_MODULES = re.compile(
    r"jax\.nn(\.initializers)?|jax\._src\.(nn\.\w+|numpy\.\w+|lax\.(lax|convolution))"
    r"|flax\.(linen|nnx\.nn)\.(activations?|attention|dtypes|initializers|module|pooling)"
    r"|optax\.(_src|contrib|losses|schedules|transforms)\.(?!\w*_test$)\w+"
)


def recipe_for(function: FunctionType) -> Recipe | None:
    """None if it is not from one of those modules."""
    named = function.__module__, function.__qualname__
    if _MODULES.fullmatch(function.__module__) and _named(*named) is function:
        return Recipe(make_function, named)
    # A decorator's closure bears the name of what it wraps, so its code is asked.
    module = function.__globals__["__name__"]
    name = function.__code__.co_qualname
    if not _MODULES.fullmatch(module):
        return None
    namesakes = _codes(module, name)
    if "<locals>" not in name or function.__code__ not in namesakes:
        return None
    remembered = {}
    for variable, cell in zip(
        function.__code__.co_freevars, function.__closure__ or (), strict=True
    ):
        with suppress(ValueError):  # an empty cell
            remembered[variable] = cell.cell_contents
    place = module, name, namesakes.index(function.__code__), function.__code__.co_freevars
    defaults = function.__defaults__, function.__kwdefaults__
    return Recipe(make_closure, (*place, remembered, *defaults), holds_objects=True)


def make_function(module: str, name: str) -> FunctionType:
    found = _named(module, name)
    # What the module has only imported does not count.
    if type(found) is not FunctionType or found.__module__ != module:
        raise LookupError(f"the version that is installed here has no {module}.{name}")
    return found


def make_closure(
    module: str,
    name: str,
    position: int,
    variables: tuple[str, ...],
    remembered: dict[str, Any],
    defaults: tuple[Any, ...] | None,
    keyword_defaults: dict[str, Any] | None,
) -> FunctionType:
    """`position` tells apart those with one name, such as two lambdas in one function."""
    namesakes = _codes(module, name)
    if position not in range(len(namesakes)) or namesakes[position].co_freevars != variables:
        raise LookupError(
            f"{module}.{name} differs in the version that is installed here. Install the same "
            "version on every node"
        )
    cells = tuple(
        CellType(remembered[each]) if each in remembered else CellType() for each in variables
    )
    function = FunctionType(namesakes[position], _globals(module), None, defaults, cells)
    function.__kwdefaults__ = keyword_defaults
    return function


def _globals(module: str) -> dict[str, Any]:
    if not _MODULES.fullmatch(module):
        raise LookupError(f"a state may hold no function of {module}")
    return vars(importlib.import_module(module))


def _named(module: str, name: str) -> Any:
    """A function at the top level of the module, or in a class there."""
    outermost, *rest = name.split(".")
    found = _globals(module).get(outermost)
    for part in rest:
        found = vars(found).get(part) if isinstance(found, type) else None
    return found


def _codes(module: str, name: str) -> list[CodeType]:
    """The code of each inner function with this qualified name."""
    outer = inspect.unwrap(_named(module, name.partition(".<locals>")[0]))
    if type(outer) is not FunctionType or outer.__globals__["__name__"] != module:
        return []
    return [code for code in _inner_codes(outer.__code__) if code.co_qualname == name]


def _inner_codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _inner_codes(constant)
