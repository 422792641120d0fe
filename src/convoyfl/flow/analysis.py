"""What a flow's code shows before it runs."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from convoyfl.codec.code import functions_in, nested_code
from convoyfl.errors import FlowError
from convoyfl.flow.spec import FLSpec
from convoyfl.flow.steps import accepts, location, place_of, steps_of
from convoyfl.flow.transitions import objection


def check(flow_class: type) -> None:
    """Raise `FlowError` for a flow that cannot work, naming step, line and cure."""
    steps = steps_of(flow_class)
    for name in ("start", "end"):
        if steps.get(name) == "aggregator":
            continue
        if callable(getattr(flow_class, name, None)):
            where, cure = location(flow_class, name), f"Mark {name!r} @aggregator."
        else:
            where, cure = _class_location(flow_class), f"Add `@aggregator def {name}(self)`."
        raise FlowError(
            f"{where}: {flow_class.__name__} has no aggregator step {name!r}. A run begins at "
            f"`start` and finishes after `end`. {cure}"
        )
    if not accepts(flow_class, "start", 0):
        raise FlowError(
            f"{location(flow_class, 'start')}: step 'start' takes a parameter, but it runs before "
            "any site has. Remove the parameter."
        )
    for name, place in steps.items():
        if place == "collaborator" and not accepts(flow_class, name, 0):
            raise FlowError(
                f"{location(flow_class, name)}: step {name!r} takes `inputs` but is marked "
                "@collaborator. Only the aggregator receives the sites' results, so mark it "
                "@aggregator or remove the parameter."
            )
    for name in reachable(flow_class, "start", through=("aggregator", "collaborator")):
        _check_next_calls(flow_class, name)


def _class_location(flow_class: type) -> str:
    try:
        return f"{inspect.getsourcefile(flow_class)}:{inspect.getsourcelines(flow_class)[1]}"
    except (OSError, TypeError):
        return flow_class.__module__


def _check_next_calls(flow_class: type, step: str) -> None:
    function = inspect.unwrap(getattr(flow_class, step))
    tree = _tree(function)
    if tree is None or not tree.args.args:
        return
    me = tree.args.args[0].arg
    nodes = list(ast.walk(tree))
    for call in nodes:
        match call:
            case ast.Call(
                ast.Attribute(ast.Name(owner), "next"), [ast.Attribute(ast.Name(of), target)], words
            ) if owner == of == me and callable(getattr(flow_class, target, None)):
                given = {word.arg: word.value for word in words}
                foreach = given.get("foreach", ast.Constant(None))
                if None in given or not isinstance(foreach, ast.Constant):
                    continue
                if problem := objection(flow_class, step, target, foreach.value is not None):
                    line = function.__code__.co_firstlineno + call.lineno - 1
                    where = f"{function.__code__.co_filename}:{line}"
                    raise FlowError(f"{where}: step {step!r} {problem}")
    # Only the certain case is refused here. The rest is caught when the step returns.
    owners = [node.value for node in nodes if isinstance(node, ast.Attribute)]
    escapes = any(
        isinstance(node, ast.Raise | ast.While)
        or getattr(node, "attr", None) in ("exit", "_exit", "kill", "abort")
        or (isinstance(node, ast.Name) and node.id in (me, "super") and node not in owners)
        for node in nodes
    )
    wrapped = function is not getattr(flow_class, step)
    if not (step == "end" or escapes or wrapped or "next" in names_used(flow_class, step)):
        raise FlowError(
            f"{location(flow_class, step)}: step {step!r} never calls self.next(...). Every step "
            "but `end` must name the next step, as in self.next(self.end)."
        )


def _tree(function: Any) -> ast.FunctionDef | None:
    try:
        source = inspect.getsource(function)
        tree = ast.parse(f"if 1:\n{textwrap.indent(source, ' ')}")
    except (OSError, TypeError, SyntaxError):
        return None
    found = ast.increment_lineno(tree, -1).body[0].body[0]  # type: ignore[attr-defined]
    return found if isinstance(found, ast.FunctionDef) else None


def _words(code: CodeType) -> set[str]:
    """The names in a piece of code, and the strings, which getattr can make names of."""
    return {
        word
        for each in nested_code(code)
        for word in (*each.co_names, *each.co_consts)
        if isinstance(word, str)
    }


def _definitions(flow_class: type, name: str) -> Iterator[FunctionType]:
    for base in flow_class.__mro__:
        if base is not FLSpec and name in vars(base):
            found = list(functions_in(vars(base)[name]))
            yield from found
            if not any("super" in _words(function.__code__) for function in found):
                return


def functions_used(flow_class: type, step: str) -> list[FunctionType]:
    """A step, and the methods and same-module functions that it may call."""
    found = list(_definitions(flow_class, step))
    for function in found:
        for word in sorted(_words(function.__code__)):
            more = [] if place_of(flow_class, word) else list(_definitions(flow_class, word))
            value = function.__globals__.get(word)
            if isinstance(value, FunctionType) and value.__globals__ is function.__globals__:
                more.append(value)
            found += [each for each in more if each not in found]
    return found


def names_used(flow_class: type, step: str) -> set[str]:
    return set().union(*(_words(each.__code__) for each in functions_used(flow_class, step)))


def reachable(flow_class: type, first: str, through: tuple[str, ...]) -> list[str]:
    """A step and those that may follow it, going on only from steps at the places in `through`."""
    steps, found = steps_of(flow_class), [first]
    for name in found:
        if name != "end" and steps[name] in through:
            found += sorted(names_used(flow_class, name) & steps.keys() - set(found))
    return found


def site_seed(flow: FLSpec) -> dict[str, Any]:
    """The constructor's underscore attributes that a site step names."""
    named = underscored_at_sites(type(flow))
    return {name: value for name, value in vars(flow).items() if name in named}


def underscored_at_sites(flow_class: type) -> set[str]:
    site_steps = [name for name, place in steps_of(flow_class).items() if place == "collaborator"]
    named = set().union(*(names_used(flow_class, name) for name in site_steps))
    if "checkpoint" in named:
        named.add("_checkpoint")
    return {name for name in named if name[:1] == "_"}
