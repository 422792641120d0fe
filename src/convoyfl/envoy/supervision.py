"""Starts and stops the site's worker, and passes on what it says."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from convoyfl.envoy.files import SiteFiles
from convoyfl.envoy.journal import Journal
from convoyfl.envoy.link import Link
from convoyfl.envoy.plan import EnvoyPlan
from convoyfl.node.supervisor.environment import Environment
from convoyfl.node.supervisor.loop import Listener, supervise
from convoyfl.node.supervisor.process import Worker, WorkerPaths, supervision_failure
from convoyfl.node.supervisor.turns import Turns
from convoyfl.protocol.jobs import Reply, Setup, TaskDone, Work
from convoyfl.protocol.messages import Output

log = logging.getLogger("convoyfl")


class Supervision:
    """Runs one worker at a time. A new one starts only when the last one has gone.

    Its replies go to `on_reply`. So does a `Failed` if the node itself could not run it.
    """

    def __init__(
        self,
        plan: EnvoyPlan,
        journal: Journal,
        files: SiteFiles,
        link: Link,
        turns: Turns,
        on_reply: Callable[[Reply], None],
    ) -> None:
        self._plan = plan
        self._journal = journal
        self._files = files
        self._link = link
        self._turns = turns
        self._on_reply = on_reply
        self._supervisor: asyncio.Future[None] | None = None
        self._worker: Worker | None = None  # from when its process has started
        self._last_setup: Setup | None = None  # also of a worker that has ended

    def start(self, setup: Setup, environment: Environment) -> None:
        self._supervisor = self._turns.add(partial(self._supervise, setup, environment))

    def send(self, work: Work) -> None:
        assert self._worker
        self._worker.send(work)

    def stop(self) -> None:
        """Dismiss the worker. Nothing more is heard of it, though it may take a moment to go."""
        if self._supervisor:
            self._supervisor.cancel()
        self._supervisor = None
        self._worker = None

    def take_new_acceptance(self, run: str) -> bool:
        """Whether the operator has accepted new data since the run's last worker was started.

        It says so once for each worker.
        """
        setup = self._last_setup
        if setup is None or setup.run != run:
            return False
        if self._journal.accepted_build(run, setup.own) == setup.accepted_build:
            return False
        self._last_setup = None
        return True

    async def _supervise(self, setup: Setup, environment: Environment) -> None:
        run = setup.run
        paths = WorkerPaths(
            self._plan.folder / "workers", self._files.work(run), environment.python
        )
        listener = Listener(
            on_start=self._started,
            on_output=partial(self._printed, run),
            on_notice=lambda text: self._link.send(Output(run, "notice", text)),
            on_reply=lambda reply: self._replied(run, environment.explained(reply)),
        )
        self._last_setup = setup
        try:
            await supervise(setup, paths, self._files.blobs(run), self._journal, listener)
        except Exception as error:
            if self._supervisor is asyncio.current_task():
                self._on_reply(supervision_failure(error))
            else:
                log.error("A dismissed worker could not be cleaned up.", exc_info=error)

    def _started(self, worker: Worker) -> None:
        self._worker = worker

    def _replied(self, run: str, reply: Reply) -> None:
        if isinstance(reply, TaskDone):
            # The run has moved on, so files that were found at the start without an owner may go.
            self._files.blobs(run).unclaimed.clear()
        self._on_reply(reply)

    def _printed(self, run: str, text: str) -> None:
        self._files.log_output(run, text)
        if self._plan.settings.share_output:
            self._link.send(Output(run, "output", text))
