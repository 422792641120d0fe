"""What an Envoy's core asks its shell to do.

The shell carries commands out in the order given, and that order matters: a `Commit` comes before
the `Deliver` that depends on it. Work that takes time is only begun, and its outcome returns to the
core as the event that the command names.
"""

from dataclasses import dataclass

from convoyfl.core.envoy.holding import Holding
from convoyfl.protocol.jobs import Failed
from convoyfl.protocol.messages import Assignment, OwnState, Task, TaskResult

# Towards the Director


@dataclass(slots=True)
class SendHeartbeat:
    """Send one now, without waiting for the timer, since the Director is waiting for the news."""


@dataclass(slots=True)
class FetchTask:
    """Drop the files that neither of these needs, and get the task's. Answer with `fetched`."""

    holding: Holding
    task: Task


@dataclass(slots=True)
class Deliver:
    """Upload the result's files and then send it. If they cannot be read, answer with `not_kept`.

    No result leaves the site in any other way.
    """

    result: TaskResult


@dataclass(slots=True)
class StopTransfers:
    """Give up any download, and any result that has yet to leave. Neither is answered."""


# Towards the worker


@dataclass(slots=True)
class StartWorker:
    """Start a worker from this state, or afresh. Answer with `worker_ready` or `worker_failed`."""

    own: OwnState | None


@dataclass(slots=True)
class RunTask:
    """Give the idle worker a task. Answer with `worker_finished` or `worker_failed`."""

    task: Task
    released: str | None  # the fingerprint in the `Release` from the task's base, if there is one


@dataclass(slots=True)
class StopWorker:
    """End the worker, and pass on nothing more that it says."""


# Towards the site's disk and its operator


@dataclass(slots=True)
class Review:
    """Fetch the experiment and judge it by the site's settings. Answer with `reviewed`."""

    assignment: Assignment


@dataclass(slots=True)
class Commit:
    """Make the holding durable before the next command.

    If that fails, answer with `not_kept`. If that returns True, drop the commands that were to
    follow this one.
    """

    holding: Holding


@dataclass(slots=True)
class Tidy:
    """The run has left this site, for now or for good. Remove the files that it does not need."""

    holding: Holding


@dataclass(slots=True)
class RecordRefusal:
    """Tell the operator why the site has refused a task."""

    failed: Failed


EnvoyCommand = (
    SendHeartbeat
    | FetchTask
    | Deliver
    | StopTransfers
    | StartWorker
    | RunTask
    | StopWorker
    | Review
    | Commit
    | Tidy
    | RecordRefusal
)
