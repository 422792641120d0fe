"""What a flow's code shows before it runs: its mistakes, its paths, and what its sites need.

All of it rests on which names a step uses, as `bundle/uses.py` finds them.
"""

import ast
import inspect
from types import FunctionType

from convoyfl.bundle.uses import FlowCode
from convoyfl.errors import FlowError
from convoyfl.flow.source import NextCall, definition_of, next_calls
from convoyfl.flow.spec import FLSpec
from convoyfl.flow.steps import Placement, accepts, location, steps_of
from convoyfl.flow.transitions import keyword_objection, objection


def code_of(flow_class: type) -> FlowCode:
    return FlowCode(flow_class, FLSpec, steps_of(flow_class))


def check(flow_class: type) -> None:
    """Raise `FlowError` for a flow that cannot work, naming step, line and cure.

    Only what is certain is refused here. The rest is caught when the step runs.
    """
    _check_start_and_end(flow_class)
    for name, place in steps_of(flow_class).items():
        if place == "collaborator" and not accepts(flow_class, name, 0):
            raise FlowError(
                f"{location(flow_class, name)}: step {name!r} takes `inputs` but is marked "
                "@collaborator. Only the aggregator receives the sites' results, so mark it "
                "@aggregator or remove the parameter."
            )
    for name in reachable(flow_class, "start", through=("aggregator", "collaborator")):
        _check_keywords(flow_class, name)
        _check_step(flow_class, name)


def reachable(flow_class: type, first: str, through: tuple[Placement, ...]) -> list[str]:
    """A step and those that may follow it, going on only from steps at the places in `through`."""
    code = code_of(flow_class)
    places = steps_of(flow_class)
    found = [first]
    for step in found:  # the list grows as it is read
        if step != "end" and places[step] in through:
            found += [each for each in code.steps_named_by(step) if each not in found]
    return found


def foreach_names(flow_class: type) -> set[str] | None:
    """The attributes that the flow fans out over, or None if its source does not spell them out."""
    code = code_of(flow_class)
    calls = (
        call
        for step, place in steps_of(flow_class).items()
        if place == "aggregator"
        for function in code.functions_of(step)
        for call in next_calls(function)
    )
    names = set()
    for call in calls:
        match call.arguments.get("foreach"):
            case ast.Constant(str(name)):
                names.add(name)
            case None | ast.Constant() if not call.has_unknown_keywords:
                pass
            case _:
                return None
    return names or None


def site_seed(flow: FLSpec) -> dict[str, object]:
    """The constructor's underscore attributes that a site step names, which sites start with."""
    named = underscored_at_sites(type(flow))
    return {name: value for name, value in vars(flow).items() if name in named}


def underscored_at_sites(flow_class: type) -> set[str]:
    """The names with a leading underscore in the site steps' own code."""
    code = code_of(flow_class)
    named: set[str] = set()
    for step, place in steps_of(flow_class).items():
        if place == "collaborator":
            named |= code.names_of(step)
    if "checkpoint" in named:  # a property of `FLSpec`, whose own code is not read
        named.add("_checkpoint")
    return {name for name in named if name.startswith("_")}


def _check_start_and_end(flow_class: type) -> None:
    places = steps_of(flow_class)
    for name in ("start", "end"):
        if places.get(name) == "aggregator":
            continue
        if callable(getattr(flow_class, name, None)):
            where = location(flow_class, name)
            cure = f"Mark {name!r} @aggregator."
        else:
            where = _class_location(flow_class)
            cure = f"Add `@aggregator def {name}(self)`."
        raise FlowError(
            f"{where}: {flow_class.__name__} has no aggregator step {name!r}. A run begins at "
            f"`start` and finishes after `end`. {cure}"
        )
    if not accepts(flow_class, "start", 0):
        raise FlowError(
            f"{location(flow_class, 'start')}: step 'start' takes a parameter, but it runs before "
            "any site has. Remove the parameter."
        )


def _class_location(flow_class: type) -> str:
    try:
        return f"{inspect.getsourcefile(flow_class)}:{inspect.getsourcelines(flow_class)[1]}"
    except (OSError, TypeError):
        return flow_class.__module__


def _check_keywords(flow_class: type, step: str) -> None:
    """Check the keywords of `self.next`, in a step and in the methods that it calls."""
    if inspect.getattr_static(flow_class, "next") is not FLSpec.next:
        return  # the flow's own `next` may take any
    for function in code_of(flow_class).functions_of(step):
        for call in next_calls(function):
            is_on_self = isinstance(call.receiver, ast.Name) and call.receiver.id == "self"
            if is_on_self and (problem := keyword_objection(call.arguments)):
                raise FlowError(f"{call.where}: step {step!r} {problem}")


def _check_step(flow_class: type, step: str) -> None:
    """Check that a step names a next one, and one that may follow it."""
    method = getattr(flow_class, step)
    function = inspect.unwrap(method)
    definition = definition_of(function) if isinstance(function, FunctionType) else None
    if not isinstance(definition, ast.FunctionDef) or not definition.args.args:
        return
    self_name = definition.args.args[0].arg
    for call in next_calls(function):
        if problem := _objection_to(call, flow_class, step, self_name):
            raise FlowError(f"{call.where}: step {step!r} {problem}")

    has_decorator = function is not method  # which may call `next` for it
    if step == "end" or has_decorator or _may_not_need_next(definition, self_name):
        return
    if "next" not in code_of(flow_class).names_of(step):
        raise FlowError(
            f"{location(flow_class, step)}: step {step!r} never calls self.next(...). Every step "
            "but `end` must name the next step, as in self.next(self.end)."
        )


def _objection_to(call: NextCall, flow_class: type, step: str, self_name: str) -> str | None:
    """None also if only running the call would show where it leads, or whether it fans out."""
    foreach = call.arguments.get("foreach", ast.Constant(None))
    if call.has_unknown_keywords or not isinstance(foreach, ast.Constant):
        return None
    match call.receiver, call.arguments.get("step"):
        case ast.Name(receiver), ast.Attribute(ast.Name(owner), target):
            if receiver == owner == self_name and callable(getattr(flow_class, target, None)):
                return objection(flow_class, step, target, foreach.value is not None)
    return None


def _may_not_need_next(step: ast.FunctionDef, self_name: str) -> bool:
    """Whether the step may never return, or hands the flow to code that may call `next` for it."""
    nodes = list(ast.walk(step))
    before_a_dot = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        match node:
            case ast.Raise() | ast.While() | ast.Attribute(_, "exit" | "_exit" | "kill" | "abort"):
                return True
            case ast.Name(name) if name in (self_name, "super") and node not in before_a_dot:
                return True
    return False
