"""The runs' Aggregators: a worker process for each run, started when it is first given a job."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from convoyfl.core.director.state import RunState
from convoyfl.director.files import RunFiles
from convoyfl.director.journal import Journal
from convoyfl.node import crashpoints
from convoyfl.node.settings import DirectorSettings
from convoyfl.node.supervisor import environment
from convoyfl.node.supervisor.loop import Listener, supervise
from convoyfl.node.supervisor.process import Worker, WorkerPaths, supervision_failure
from convoyfl.node.supervisor.turns import Turns
from convoyfl.protocol.events import Notice, Printed
from convoyfl.protocol.jobs import Advance, Failed, PrivateSource, Reply, Setup, StepDone
from convoyfl.protocol.messages import Experiment
from convoyfl.text import bounded


class Aggregators:
    """Starts, feeds and ends the workers. What follows from their replies is the core's to say.

    A run's workers, and whatever comes after them, take turns, so two never share its folder.
    """

    def __init__(
        self,
        journal: Journal,
        files: RunFiles,
        settings: DirectorSettings,
        private: PrivateSource,
        *,
        experiment_of: Callable[[str], Experiment],
        on_text: Callable[[RunState, type[Notice | Printed], str], None],
        on_reply: Callable[[RunState, StepDone | Failed], None],
    ) -> None:
        self._journal = journal
        self._files = files
        self._settings = settings
        self._private = private
        self._experiment_of = experiment_of
        self._on_text = on_text
        self._on_reply = on_reply
        self._turns: dict[str, Turns] = {}  # until the run's last turn has ended
        self._supervising: dict[str, asyncio.Future[None]] = {}  # until dismissed
        self._workers: dict[str, Worker] = {}  # from their start until dismissed
        # The latest runs, with their generation, whose owners have heard of this node's packages.
        self._told: deque[tuple[str, int]] = deque(maxlen=1000)

    @property
    def is_busy(self) -> bool:
        """Whether any worker is running, or has yet to be cleaned up after."""
        return bool(self._turns)

    def drive(self, state: RunState, job: Advance) -> None:
        """Give the run's worker a job. A worker that cannot be started replies with `Failed`."""
        if crashpoints.RESTARTS_WORKERS:
            self.dismiss(state.id)
        if worker := self._workers.get(state.id):
            worker.send(job)
        else:
            supervising = self.when_gone(state.id, lambda: self._supervise(state, job))
            self._supervising[state.id] = supervising

    def dismiss(self, run: str) -> None:
        """Begin to end the run's worker, if it has one. No further reply of it is passed on."""
        self._workers.pop(run, None)
        if supervising := self._supervising.pop(run, None):
            supervising.cancel()

    def when_gone(self, run: str, work: Callable[[], Awaitable[None]]) -> asyncio.Future[None]:
        """Do `work` once the run's worker is gone, and all earlier work is done."""
        if run not in self._turns:
            self._turns[run] = Turns(on_idle=lambda: self._turns.pop(run))
        return self._turns[run].add(work)

    async def wait_until_gone(self, run: str) -> None:
        """Wait for the run's worker to be gone, and for all that was to follow it."""
        if turns := self._turns.get(run):
            await turns.wait()

    async def close(self) -> None:
        """End every worker, and pass nothing on: their runs are to go on after the next start."""
        self._supervising.clear()
        await asyncio.gather(*(turns.cancel() for turns in self._turns.values()))

    async def _supervise(self, state: RunState, first_job: Advance) -> None:
        try:
            failed = await self._run_worker(state, first_job)
        except Exception as error:
            failed = supervision_failure(error)
        self._replied(state, failed)

    async def _run_worker(self, state: RunState, first_job: Advance) -> Failed:
        """Returns only if the worker cannot be started. Otherwise it goes on until cancelled."""
        files = self._files
        experiment = self._experiment_of(state.id)
        blobs = files.blobs(state.id)
        found = await environment.prepare(
            experiment.bundle,
            "the Director",
            self._settings.install_requirements,
            files.root / "environments",
            sent_with=experiment.versions,
        )
        if (state.id, state.generation) not in self._told:  # a run may have many workers
            self._told.append((state.id, state.generation))
            for notice in found.notices:
                self._on_text(state, Notice, notice)
        if found.problem and found.cannot_import:
            return Failed("exception", None, found.problem)
        setup = Setup(state.id, None, experiment, str(blobs.path), self._private, state.own)
        paths = WorkerPaths(files.root / "workers", files.work(state.id), found.python)

        def started(worker: Worker) -> None:
            self._workers[state.id] = worker
            worker.send(first_job)

        listener = Listener(
            on_start=started,
            on_output=lambda text: self._on_text(state, Printed, text),
            on_notice=lambda text: self._on_text(state, Notice, bounded(text)),
            on_reply=lambda reply: self._replied(state, found.explained(reply)),
        )
        return await supervise(setup, paths, blobs, self._journal, listener)

    def _replied(self, state: RunState, reply: Reply) -> None:
        if not isinstance(reply, StepDone | Failed):
            return  # that it is ready changes nothing, as its first job is waiting for it
        if self._supervising.get(state.id) is not asyncio.current_task():
            return  # dismissed meanwhile
        self._on_reply(state, reply)
