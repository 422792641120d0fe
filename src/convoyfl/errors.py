"""What can go wrong, as data (`Failure`) and as exceptions."""

from typing import Literal

from msgspec import Struct

AGGREGATOR = "aggregator"  # stands wherever a site's name could, so no site may have it

Kind = Literal["exception", "crash", "unresponsive", "lost", "straggler", "storage", "policy"]


class Failure(Struct, frozen=True):
    """Something that went wrong in a run, whether or not the run survived it.

    You meet one in `Run.failures`, in a join's `inputs.absent`, and in `ExperimentFailed`::

        for failure in run.failures:
            print(f"round {failure.round}, {failure.origin}: {failure.summary}")

    Attributes:
        origin: A site's name, or `"aggregator"`.
        kind: What happened. Branch on this, as the wording of the text may change.

            - `"exception"`: a step, an import or a participant's callable raised.
            - `"crash"`: the process that ran the step died.
            - `"unresponsive"`: that process froze, deadlocked or ran out of time.
            - `"lost"`: the site was silent or offline for too long.
            - `"straggler"`: the round closed without the site, or it was skipped.
            - `"storage"`: a disk was full, or stored state could not be brought back.
            - `"policy"`: a rule on what may travel or run was broken.
        step: The step that was running, or None outside any step.
        round: Counted from 1, and 0 before the first round.
        error_traceback: The traceback, or else a description. A site sends an exception's frames
            and type, and its message only if the site's settings have `error_detail: full`.
    """

    origin: str
    kind: Kind
    step: str | None
    round: int
    error_traceback: str

    @property
    def summary(self) -> str:
        """One line that says what happened, such as "exception in step train: KeyError: 'age'"."""
        # A traceback's frames are indented, and its cause comes last. A description begins with it.
        lines = [line for line in self.error_traceback.splitlines() if line[:1].strip()] or [""]
        cause = lines[-1] if self.kind == "exception" else lines[0]
        where = f" in step {self.step}" if self.step else ""
        return f"{self.kind}{where}: {cause[:400]}"


class ConvoyError(Exception):
    """The base of convoyfl's own exceptions. The message names the cause and the cure.

    Where Python has an exception for the case, that is raised: `ValueError` or `TypeError` for a
    bad argument, `PermissionError` for a call with the wrong role, and `TimeoutError` from a
    wait. The error for a Director that is out of reach is also a `ConnectionError`.
    """


class FlowError(ConvoyError, RuntimeError):
    """The flow breaks a rule of the Workflow API, or cannot be sent as it is.

    The cure is a change to the flow, and the message says which::

        study.py:12: step 'start' gives both include and exclude. Keep one of them.

    `FLSpec.run` raises it before anything runs, where the source shows the mistake. Otherwise it
    is raised in the step, and in a federation reaches you as the text of an `ExperimentFailed`.
    """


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
    """A run in a federation failed. `FLSpec.run` and `Run.wait` raise it.

    The flow that submitted the run holds the last known state, which is the flow as the last
    aggregator step that finished left it. Once the cause is mended, the run can go on::

        try:
            flow.run()
        except ExperimentFailed as failed:
            print(failed.origin, failed.kind, failed.error_traceback)
            flow.run(resume=failed.run_id)

    Attributes:
        run_id: The run's id.
        failure: The `Failure` that ended the run. Its `origin`, `kind`, `step`, `round` and
            `error_traceback` are attributes of the exception too.
    """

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

    def __reduce__(self) -> tuple[type["ExperimentFailed"], tuple[Failure, str]]:
        """By default, unpickling would call the constructor with the message alone."""
        return ExperimentFailed, (self.failure, self.run_id)


class ExperimentStopped(ConvoyError):
    """The run was stopped before its end. `FLSpec.run` and `Run.wait` raise it.

    Someone called `Run.stop` or `FLSpec.stop`, or used `convoy stop` or the dashboard. The flow
    that submitted the run holds the last known state. In a federation the run goes on from there
    with `flow.run(resume=stopped.run_id)`.

    Attributes:
        run_id: The run's id.
    """

    def __init__(self, run_id: str) -> None:
        super().__init__(run_id)
        self.run_id = run_id

    def __str__(self) -> str:
        return f"Run {self.run_id} was stopped."
