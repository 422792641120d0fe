"""The two decorators, and finding the steps that they marked."""

import inspect
from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

Placement = Literal["aggregator", "collaborator"]
Step = TypeVar("Step", bound=Callable[..., Any])

_MARK = "__convoy_place__"


class _Placement:
    def __init__(self, place: Placement) -> None:
        self._place = place

    @overload
    def __call__(self, step: Step, /) -> Step: ...
    @overload
    def __call__(self, /, *, num_gpus: float = 0) -> Callable[[Step], Step]: ...
    def __call__(self, step: Any = None, /, *, num_gpus: float = 0) -> Any:
        """Mark a method as a step. `num_gpus` is accepted; participants reserve the GPUs."""
        if step is None:
            return self
        setattr(step, _MARK, self._place)
        return step


aggregator = _Placement("aggregator")
collaborator = _Placement("collaborator")


def place_of(flow_class: type, name: str) -> Placement | None:
    place: Placement | None = getattr(getattr(flow_class, name, None), _MARK, None)
    return place


def steps_of(flow_class: type) -> dict[str, Placement]:
    return {name: place for name in dir(flow_class) if (place := place_of(flow_class, name))}


def location(flow_class: type, name: str) -> str:
    code = getattr(inspect.unwrap(getattr(flow_class, name)), "__code__", None)
    if code is None:
        return flow_class.__qualname__
    try:
        lines, first = inspect.getsourcelines(code)
    except OSError:
        lines, first = [], code.co_firstlineno
    below_decorators = next((i for i, line in enumerate(lines) if "def " in line), 0)
    return f"{code.co_filename}:{first + below_decorators}"


def accepts(flow_class: type, name: str, arguments: int) -> bool:
    """Whether the step can be called with this many arguments after `self`."""
    function = inspect.unwrap(getattr(flow_class, name))
    code = getattr(function, "__code__", None)
    if code is None:
        return True
    most = code.co_argcount - 1
    least = most - len(function.__defaults__ or ())
    return least <= arguments and (arguments <= most or bool(code.co_flags & inspect.CO_VARARGS))
