"""Finds the globals in use that a node would get wrong by importing the kept source.

Such an *outside value* was set by code that nodes do not run, such as `RATE = args.rate` under a
`__main__` guard. How that is told depends on what is known of the name:

    the source gives it a constant      the live value is another
    the live value is plain data        no kept statement binds it, or other code may change it
    it is a module, class or function   no kept statement binds it
    it is any other object              no kept statement binds it, or the driver changes it

An outside value is sent if it is plain data, and otherwise fails the submission.
"""

import inspect
import sys
from dataclasses import dataclass, field

from convoyfl.bundle.constants import NOT_CONSTANT
from convoyfl.bundle.plain import comparable, expression_or_none
from convoyfl.bundle.sources import Sources, is_interactive
from convoyfl.bundle.toplevel import TopLevel
from convoyfl.bundle.uses import Global, Uses
from convoyfl.codec.walk import is_mutable_type
from convoyfl.errors import FlowError

_EMPTY = ("None", "[]", "{}")


@dataclass
class Values:
    """Both are keyed by "module:name", with the module's name on nodes."""

    expressions: dict[str, str] = field(default_factory=dict)  # the outside values
    numbers: dict[str, str] = field(default_factory=dict)  # computed on nodes too, to be compared


def outside_values(sources: Sources, uses: Uses) -> Values:
    """Raises `FlowError` for the first that is not plain data."""
    found = Values()
    for (module, name), value in sorted(_globals_to_judge(sources, uses).items()):
        top_level = sources.top_levels[module]
        key = f"{sources.name_on_nodes(module)}:{name}"
        live = expression_or_none(value, sources.name_on_nodes)
        constant = top_level.constant(name, _namespace(module))
        expected = None
        if constant is not NOT_CONSTANT:
            expected = expression_or_none(constant, sources.name_on_nodes)

        if expected is not None:
            is_outside = live != expected
        else:
            is_outside = _is_set_outside(top_level, name, value, is_plain=live is not None)

        if not is_outside:
            if expected is None and (numbers := comparable(value)):
                found.numbers[key] = numbers
        elif live is not None:
            found.expressions[key] = live
        else:
            # What starts empty, and no code is seen to fill, is a cache. Each node fills its own.
            is_cache = expected in _EMPTY and name not in top_level.changed_outside
            if not is_cache:
                raise unavailable(sources, module, name, value)
    return found


def unavailable(sources: Sources, module: str, name: str, value: object) -> FlowError:
    """The error for a name that nodes would lack, and whose value cannot be sent."""
    if is_interactive(module):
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


def _namespace(module: str) -> dict[str, object]:
    return vars(sys.modules[module]) if module in sys.modules else {}
