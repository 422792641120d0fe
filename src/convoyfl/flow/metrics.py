"""Numbers that steps want on the run's record."""

from contextvars import ContextVar
from numbers import Real
from typing import Any

from convoyfl import limits
from convoyfl.errors import FlowError
from convoyfl.flow.transitions import ActiveStep
from convoyfl.protocol.messages import Metric

running_step: ContextVar[ActiveStep | None] = ContextVar("running_step", default=None)


def log_metrics(**numbers: Any) -> None:
    """Record numbers for `run.metrics()`. They count when the step does, so never twice."""
    step = running_step.get()
    if step is None:
        raise FlowError("log_metrics works only inside a running step, on the step's own thread.")
    for index, (name, value) in enumerate(numbers.items()):
        number = value.item() if getattr(value, "ndim", None) == 0 else value
        if not isinstance(number, Real):
            raise FlowError(
                f"log_metrics takes numbers only, and {name} is a {type(value).__name__}."
            )
        if len(name) > 200 or len(step.metrics) >= limits.METRICS_PER_TASK:
            raise FlowError(
                f"log_metrics takes names of up to 200 characters, and {limits.METRICS_PER_TASK} "
                "values in one round."
            )
        step.metrics.append(Metric(step.name, name, float(number), index == 0))
