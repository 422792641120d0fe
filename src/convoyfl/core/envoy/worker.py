"""The one worker that a site may have, as the Envoy's core sees it.

Loading the flow and the data is slow, so a worker stays from round to round. Its memory is the
site's state after the last task that it ran. It may take the next task only if that task's base is
that very task. Otherwise its work was not counted, and a new worker starts from the saved state.

    state       event       next state  commands
    ----------  ----------  ----------  -----------------------------------------------
    any         start       PREPARING   StopWorker (if any), StartWorker, SendHeartbeat
    PREPARING   ready       IDLE
    IDLE        run         BUSY        RunTask
    BUSY        finished    IDLE
    any         stop        ABSENT      StopWorker (if any)

A worker that has failed is stopped like any other.
"""

from collections.abc import Callable
from enum import StrEnum

from convoyfl.core.envoy.commands import (
    EnvoyCommand,
    RunTask,
    SendHeartbeat,
    StartWorker,
    StopWorker,
)
from convoyfl.protocol.messages import OwnState, Task, TaskId


class WorkerState(StrEnum):
    """What the site's worker is doing."""

    ABSENT = "absent"
    PREPARING = "preparing"  # loading the flow, the data and the saved state
    IDLE = "idle"
    BUSY = "busy"


class WorkerSlot:
    """Holds one worker at most. Its commands go to `emit`."""

    def __init__(self, emit: Callable[[EnvoyCommand], None]) -> None:
        self.state = WorkerState.ABSENT
        self._emit = emit
        self._last_task: TaskId | None = None  # the worker's memory is the state after this

    def can_go_on_from(self, base: TaskId | None) -> bool:
        """Whether there is a worker, and its memory is the state after `base`."""
        return self.state is not WorkerState.ABSENT and self._last_task == base

    def start(self, own: OwnState | None, base: TaskId | None) -> None:
        """Replace any worker by one that loads `own`, the state that was saved after `base`."""
        self.stop()
        self.state = WorkerState.PREPARING
        self._last_task = base
        self._emit(StartWorker(own))
        self._emit(SendHeartbeat())  # it tells the Director that the site is busy

    def ready(self) -> None:
        self.state = WorkerState.IDLE

    def run(self, task: Task, released: str | None) -> None:
        self.state = WorkerState.BUSY
        self._emit(RunTask(task, released))

    def finished(self, task: TaskId) -> None:
        self.state = WorkerState.IDLE
        self._last_task = task

    def stop(self) -> None:
        if self.state is not WorkerState.ABSENT:
            self.state = WorkerState.ABSENT
            self._emit(StopWorker())
