"""What can go wrong, as data (`Failure`) and as exceptions."""

from typing import Any, Literal

from msgspec import Struct

AGGREGATOR = "aggregator"

Kind = Literal["exception", "crash", "unresponsive", "lost", "straggler", "storage", "policy"]


class Failure(Struct, frozen=True):
    """Something that went wrong in a run, whether or not the run survived it.

    `step` is None outside any step, and `round` is 0 before the first round.
    """

    origin: str
    kind: Kind
    step: str | None
    round: int
    error_traceback: str

    @property
    def summary(self) -> str:
        """One line that says what happened."""
        lines = [line for line in self.error_traceback.splitlines() if line[:1].strip()] or [""]
        cause = lines[-1] if self.kind == "exception" else lines[0]
        return f"{self.kind}{f' in step {self.step}' if self.step else ''}: {cause[:400]}"


class ConvoyError(Exception):
    """A problem whose message names its cause and its cure."""


class FlowError(ConvoyError, RuntimeError):
    """The flow breaks a rule of the Workflow API, or cannot be shipped as it is."""


class StorageError(ConvoyError):
    """Stored state is missing or damaged, or there is no room for more."""


class Unreachable(ConvoyError, ConnectionError):
    """The Director cannot be reached. `lasting` if trying again is unlikely to help."""

    def __init__(self, message: str, lasting: bool = False) -> None:
        super().__init__(message)
        self.lasting = lasting


class UnknownRun(ConvoyError, LookupError):
    """The Director has no run with this id."""


class NameInUse(ConvoyError):
    """Another live Envoy has this name."""


class ExperimentFailed(ConvoyError):
    """The run failed. The flow object holds its last known state."""

    def __init__(self, failure: Failure, run_id: str) -> None:
        super().__init__(
            f"Origin: [{failure.origin}]\n"
            f"Experiment could not run due to error: {failure.error_traceback}"
        )
        self.failure = failure
        self.run_id = run_id
        self.origin = failure.origin
        self.kind = failure.kind
        self.step = failure.step
        self.round = failure.round
        self.error_traceback = failure.error_traceback

    def __reduce__(self) -> tuple[Any, ...]:
        return ExperimentFailed, (self.failure, self.run_id)


class ExperimentStopped(ConvoyError):
    """The run was stopped. The flow object holds its last known state."""

    def __init__(self, run_id: str) -> None:
        super().__init__(run_id)
        self.run_id = run_id

    def __str__(self) -> str:
        return f"Run {self.run_id} was stopped."
