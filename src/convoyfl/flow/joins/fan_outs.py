"""What a flow's source says in `require=`.

A fan-out's `require=` is normally taken when `self.next` runs. A resumed run is already past that
call, so one that was added since then can only be found in the source.
"""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from types import FunctionType, SimpleNamespace
from typing import Any

from convoyfl.flow.analysis import functions_used
from convoyfl.flow.joins.source import definition_of
from convoyfl.flow.steps import steps_of

Requirement = list[str] | str | None


@dataclass(frozen=True)
class FanOutCall:
    """A `self.next(..., foreach=...)` in the source."""

    step: str
    where: str
    require: Requirement


def calls_leading_to(flow: Any, private: Mapping[str, Any], site_step: str) -> list[FanOutCall]:
    steps = steps_of(type(flow))
    state = SimpleNamespace(**(vars(flow) | dict(private)), runtime=flow.runtime)
    found = []
    for step in (name for name, place in steps.items() if place == "aggregator"):
        for function in functions_used(type(flow), step):
            definition = definition_of(function)
            for node in ast.walk(definition) if definition else ():
                if not (isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "next"):
                    continue
                given = {word.arg: word.value for word in node.keywords}
                given |= dict(zip(_PARAMETERS, node.args, strict=False))
                target = getattr(given.get("step"), "attr", None)
                if "foreach" in given and (target == site_step or target not in steps):
                    require = _value_of(given.get("require"), function, state)
                    where = f"{function.__code__.co_filename}:{node.lineno}"
                    found.append(FanOutCall(step, where, require))
    return found


def stated_by(calls: list[FanOutCall], step: str) -> Requirement:
    """The strictest `require=` among a step's calls, if each has one: any may have been made."""
    stated = [call.require for call in calls if call.step == step or not step]
    if not stated or None in stated:
        return None
    return "all" if "all" in stated else sorted({site for each in stated for site in each or ()})


_PARAMETERS = ("step", "foreach", "include", "exclude", "require")


def _value_of(node: ast.expr | None, function: FunctionType, state: Any) -> Requirement:
    """None for an expression that needs the step's local variables, or may have side effects."""
    if node is None:
        return None
    calls = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    if any(ast.unparse(each) not in ("list", "tuple", "sorted", "set") for each in calls):
        return None
    try:
        code = compile(ast.Expression(node), function.__code__.co_filename, "eval")
        value = eval(code, function.__globals__ | {"self": state})
        return "all" if isinstance(value, str) else [str(site) for site in value]
    except Exception:
        return None
