"""Finds the globals in use that a node would get wrong by importing the kept source.

Such an *outside value* was set by code that nodes do not run, such as `RATE = args.rate` under a
`__main__` guard. How that is told depends on what is known of the name:

    the source gives it a constant      the live value is another
    the live value is plain data        no kept statement binds it, or other code may change it
    it is a module, class or function   no kept statement binds it
    it is any other object              no kept statement binds it, or the driver changes it

A name without a constant is also an outside value if it is set from afar (see `assignments`).

An outside value is sent if it is plain data, and otherwise fails the submission.
"""

import inspect
import sys
from dataclasses import dataclass, field

from convoyfl.bundle import generators
from convoyfl.bundle.constants import NOT_CONSTANT
from convoyfl.bundle.load import get_globals
from convoyfl.bundle.plain import comparable, expression
from convoyfl.bundle.sources import Sources, is_interactive
from convoyfl.bundle.toplevel import TopLevel
from convoyfl.bundle.uses import Global, Uses
from convoyfl.codec.walk import is_mutable_type
from convoyfl.errors import FlowError
from convoyfl.protocol.messages import KERNEL

_EMPTY = ("None", "[]", "{}")


@dataclass
class Values:
    """All are keyed by "module:name", with the module's name on nodes."""

    expressions: dict[str, str] = field(default_factory=dict)  # the outside values
    numbers: dict[str, str] = field(default_factory=dict)  # computed on nodes too, to be compared
    generators: dict[str, str] = field(default_factory=dict)  # as in `Bundle`


def outside_values(sources: Sources, uses: Uses) -> Values:
    """Raises `FlowError` for the first that is not plain data."""
    found = Values(generators=_generator_states(sources, uses))
    assignments = sources.assignments()
    at_import = sources.assignments_at_import()
    certain = _globals_to_judge(sources, uses)
    for (module, name), value in sorted((_guesses(sources, uses) | certain).items()):
        top_level = sources.top_levels[module]
        key = f"{sources.name_on_nodes(module)}:{name}"
        live = sources.as_source(value)
        constant = top_level.constant(name, _namespace(module))
        expected = None
        if constant is not NOT_CONSTANT:
            expected = sources.as_source(constant)

        if expected is not None:
            is_outside = live != expected
            # Nodes make this change themselves, and stored hashes of such bundles lack the value.
            is_remote = (module, name) in uses.indirect or top_level.shares_its_assignment(name)
            if is_outside and is_remote and at_import.sets((module, name), value):
                is_outside = _is_set_outside(top_level, name, value, is_plain=live is not None)
                is_outside = is_outside or assignments.sets((module, name), value)
        else:
            is_outside = _is_set_outside(top_level, name, value, is_plain=live is not None)
            if not is_outside and assignments.sets((module, name), value):
                # A script's own objects, such as a model that it trains first, are judged above.
                is_outside = live is not None or module != "__main__"

        if not is_outside:
            if expected is None and (numbers := comparable(value)):
                found.numbers[key] = numbers
        elif live is not None:
            found.expressions[key] = live
        elif (module, name) in certain:
            # What starts empty, and no code is seen to fill, is a cache. Each node fills its own.
            is_cache = expected in _EMPTY and name not in top_level.changed_outside
            if not is_cache:
                raise unavailable(sources, module, name, value)
    return found


def unavailable(sources: Sources, module: str, name: str, value: object) -> FlowError:
    """The error for a name that nodes would lack, and whose value cannot be sent."""
    if sources.draws(module, name):
        cause = "its random draw follows one that other nodes do not make"
        cure = "Seed the generator again just before it"
    elif sources.filename(module) == KERNEL:
        cause = "no cell that the kernel has run defines it apart from the runtime and the run"
        cure = "Define it in a cell, or import it from a module"
    elif is_interactive(module):
        cause = "no exported cell defines it apart from the runtime and the run"
        cure = "Define it in a cell that starts with `#| export` and save the notebook"
    else:
        cause = "it is set by the code that starts the run, which other nodes do not execute"
        cure = "Define or import it at the top level, above any `__main__` guard"
    return FlowError(
        f"{sources.filename(module)}: the flow needs {name!r}, but {cause}, and a "
        f"{type(value).__name__} is not plain data that could be sent instead. {cure}, or "
        "make it a flow attribute or a private attribute."
    )


def _is_set_outside(top_level: TopLevel, name: str, value: object, is_plain: bool) -> bool:
    """Judge by the source alone, for a name that has no constant to compare with."""
    if is_plain:
        return not top_level.binds(name) or name in top_level.changed_outside
    # A class attribute that is no data may come from a decorator or a metaclass, which nodes run.
    is_missing = "." not in name and not top_level.binds(name)
    if inspect.ismodule(value) or hasattr(value, "__qualname__"):
        return is_missing
    return is_missing or name in top_level.changed_by_driver


def _globals_to_judge(sources: Sources, uses: Uses) -> dict[Global, object]:
    """Those that the steps may read, and those that importing the source needs."""
    found = uses.globals | uses.class_attributes()
    # An object that was imported from another module is judged where it was made, too.
    shared = {id(value) for value in found.values() if is_mutable_type(type(value))}
    for module, top_level in sources.top_levels.items():
        missing = top_level.missing_at_import()
        for name, value in _namespace(module).items():
            if name in missing or (name in top_level.bound and id(value) in shared):
                found[module, name] = value
    return {key: value for key, value in found.items() if key[0] in sources.top_levels}


def _guesses(sources: Sources, uses: Uses) -> dict[Global, object]:
    """Only names that nodes have anyway, since what the driver alone binds may be a secret."""
    return {
        (module, name): value
        for (module, name), value in uses.guessed.items()
        if module in sources.top_levels and name in sources.top_levels[module].bound
    }


def _generator_states(sources: Sources, uses: Uses) -> dict[str, str]:
    """Of the seeded generators that steps draw from, and that left-out statements drew from."""
    behind = {key for each in sources.top_levels.values() for key in each.generators_behind}
    if not behind:
        return {}
    drawn = {
        effect.generator
        for module in sources.top_levels
        for function in uses.functions_of(module)
        for effect in sources.effects(module).of_function(function)
        if effect.kind == "draws"
    }
    states = {}
    for key, generator in get_globals(sorted(behind & drawn)).items():
        module, _, name = key.partition(":")
        state = expression(generators.state_of(generator), sources.name_on_nodes)
        states[f"{sources.name_on_nodes(module) or module}:{name}"] = state
    return states


def _namespace(module: str) -> dict[str, object]:
    return vars(sys.modules[module]) if module in sys.modules else {}
