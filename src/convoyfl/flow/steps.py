"""The two decorators, and finding the steps that they marked."""

import inspect
from collections.abc import Callable
from typing import Literal, TypeVar, overload

Placement = Literal["aggregator", "collaborator"]
Step = TypeVar("Step", bound=Callable[..., object])

_MARK = "__convoy_place__"


@overload
def aggregator(step: Step, /) -> Step: ...
@overload
def aggregator(*, num_gpus: float = 0) -> Callable[[Step], Step]: ...
def aggregator(step: Step | None = None, /, *, num_gpus: float = 0) -> object:
    """Mark a method of a flow as a step that runs at the aggregator.

    `start` and `end` must be such steps, and only such a step can fan out to the sites. One that
    follows a `@collaborator` step is a *join*, and takes the sites' results as its parameter::

        @aggregator
        def join(self, inputs):
            self.loss = sum(each.loss for each in inputs) / len(inputs)
            self.next(self.end)

    While the step runs, the aggregator's private attributes are on `self`. If it raises, the run
    fails. The method itself is returned, so its name, signature and type stay as they are.

    `num_gpus`, as in `@aggregator(num_gpus=1)`, is accepted and has no effect. GPUs are reserved
    through the participants.
    """
    return aggregator if step is None else _marked(step, "aggregator")


@overload
def collaborator(step: Step, /) -> Step: ...
@overload
def collaborator(*, num_gpus: float = 0) -> Callable[[Step], Step]: ...
def collaborator(step: Step | None = None, /, *, num_gpus: float = 0) -> object:
    """Mark a method of a flow as a step that runs at each site of a round.

    The step takes no parameter but `self`, which is the site's own copy of the flow. That holds
    what the fan-out sent, the site's private attributes, and the site's name in `self.input`::

        @collaborator
        def train(self):
            self.loss = fit(self.model, self.records)  # `records` is private, and stays here
            self.next(self.join)

    The site's public attributes go to the join. If the step raises, a federation leaves the site
    out of the round, as far as the run's `Policy` allows, and `LocalRuntime` hands the exception
    to the caller. The method itself is returned, so its name, signature and type stay as they are.

    `num_gpus`, as in `@collaborator(num_gpus=1)`, is accepted and has no effect. GPUs are reserved
    with `Collaborator(num_gpus=...)`.
    """
    return collaborator if step is None else _marked(step, "collaborator")


def _marked(step: Step, place: Placement) -> Step:
    setattr(step, _MARK, place)
    return step


def place_of(flow_class: type, name: str) -> Placement | None:
    """Where the step of this name runs, or None if the class has no such step."""
    place: Placement | None = getattr(getattr(flow_class, name, None), _MARK, None)
    return place


def steps_of(flow_class: type) -> dict[str, Placement]:
    """Every step of a class, inherited ones included, and where it runs."""
    return {name: place for name in dir(flow_class) if (place := place_of(flow_class, name))}


def location(flow_class: type, name: str) -> str:
    """The `file:line` of a method's `def`, with which an error about it begins."""
    code = getattr(inspect.unwrap(getattr(flow_class, name)), "__code__", None)
    if code is None:
        return flow_class.__qualname__
    try:
        lines, first = inspect.getsourcelines(code)
    except OSError:
        return f"{code.co_filename}:{code.co_firstlineno}"
    decorator_lines = next((index for index, line in enumerate(lines) if "def " in line), 0)
    return f"{code.co_filename}:{first + decorator_lines}"


def accepts(flow_class: type, name: str, arguments: int) -> bool:
    """Whether the step can be called with this many arguments after `self`."""
    # Read from the code object because every `next` asks, and `inspect.signature` is slow.
    function = inspect.unwrap(getattr(flow_class, name))
    code = getattr(function, "__code__", None)
    if code is None:
        return True
    most = code.co_argcount - 1
    least = most - len(function.__defaults__ or ())
    takes_any_number = bool(code.co_flags & inspect.CO_VARARGS)
    return least <= arguments and (arguments <= most or takes_any_number)
