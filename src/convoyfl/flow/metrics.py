"""Numbers that steps want on the run's record."""

from contextvars import ContextVar
from numbers import Real
from typing import Any, SupportsFloat

from convoyfl import limits
from convoyfl.errors import FlowError
from convoyfl.flow.transitions import ActiveStep
from convoyfl.protocol.messages import Metric

running_step: ContextVar[ActiveStep | None] = ContextVar("running_step", default=None)


def log_metrics(**numbers: SupportsFloat) -> None:
    """Record numbers for `Run.metrics`, the dashboard and the report. Any step may call it::

        log_metrics(loss=loss, accuracy=correct / total)

    Each call makes one row, which also has the round, the node and the step. A value is a real
    number, or an array or tensor without dimensions. Numbers that a site logs leave the site.

    Values count when their step does. So a step that is run again logs once, and a site that is
    absent from a round logs nothing for it.

    Raises `FlowError` outside a running step or on another thread than the step's, for a value
    that is no number, for a name of over 200 characters, and past 100,000 values in one task.
    """
    step = running_step.get()
    if step is None:
        raise FlowError("log_metrics works only inside a running step, on the step's own thread.")
    value: Any
    for index, (name, value) in enumerate(numbers.items()):
        number = value.item() if getattr(value, "ndim", None) == 0 else value
        if not isinstance(number, Real):
            raise FlowError(
                f"log_metrics takes numbers only, and {name} is a {type(value).__name__}."
            )
        if len(name) > limits.METRIC_NAME_CHARS or len(step.metrics) >= limits.METRICS_PER_TASK:
            raise FlowError(
                f"log_metrics takes names of up to {limits.METRIC_NAME_CHARS} characters, and "
                f"{limits.METRICS_PER_TASK} values in one round."
            )
        starts_row = index == 0
        step.metrics.append(Metric(step.name, name, float(number), starts_row))
