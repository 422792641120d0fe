"""What a flow's source says in `require=`.

A fan-out's `require=` is normally taken when `self.next` runs. A resumed run is already past that
call, so one that was added since then can only be found in the source.
"""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from types import FunctionType, SimpleNamespace

from convoyfl.flow.analysis import code_of
from convoyfl.flow.source import next_calls
from convoyfl.flow.spec import FLSpec
from convoyfl.flow.steps import steps_of

Requirement = list[str] | str | None  # some sites, "all", or nothing that is known

_HARMLESS_CALLS = ("list", "tuple", "sorted", "set")


@dataclass(frozen=True)
class FanOutCall:
    """A `self.next(..., foreach=...)` in the source."""

    step: str
    where: str
    require: Requirement


def calls_leading_to(
    flow: FLSpec, private: Mapping[str, object], site_step: str
) -> list[FanOutCall]:
    """The fan-outs that name this site step, and those whose target the source does not show."""
    code = code_of(type(flow))
    places = steps_of(type(flow))
    state = SimpleNamespace(**(vars(flow) | dict(private)), runtime=flow.runtime)
    found = []
    for step in (name for name, place in places.items() if place == "aggregator"):
        for function in code.functions_of(step):
            for call in next_calls(function):
                target = getattr(call.arguments.get("step"), "attr", None)
                if "foreach" in call.arguments and (target == site_step or target not in places):
                    require = _value_of(call.arguments.get("require"), function, state)
                    found.append(FanOutCall(step, call.where, require))
    return found


def stated_by(calls: list[FanOutCall], step: str) -> Requirement:
    """The strictest `require=` among a step's calls, if each has one: any may have been made.

    If the step is not known, and so is given as "", the calls of all steps count.
    """
    stated = [call.require for call in calls if call.step == step or not step]
    if not stated or None in stated:
        return None
    if "all" in stated:
        return "all"
    return sorted({site for sites in stated for site in sites or ()})


def _value_of(node: ast.expr | None, function: FunctionType, state: SimpleNamespace) -> Requirement:
    """None for an expression that needs the step's local variables, or may have side effects."""
    if node is None:
        return None
    called = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    if any(ast.unparse(each) not in _HARMLESS_CALLS for each in called):
        return None
    try:
        code = compile(ast.Expression(node), function.__code__.co_filename, "eval")
        value = eval(code, function.__globals__ | {"self": state})
        return "all" if isinstance(value, str) else [str(site) for site in value]
    except Exception:
        return None
