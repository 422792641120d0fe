"""The shell around the Envoy's core."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from convoyfl.core.envoy import site as core
from convoyfl.core.envoy.holding import Holding, Safeguards
from convoyfl.envoy.files import SiteFiles
from convoyfl.envoy.journal import Journal
from convoyfl.envoy.link import Link
from convoyfl.envoy.load import LoadMeter
from convoyfl.envoy.plan import EnvoyPlan
from convoyfl.envoy.review import Reviewer
from convoyfl.errors import Failure, StorageError
from convoyfl.node import background, crashpoints
from convoyfl.node.supervisor.loop import Listener, supervise
from convoyfl.node.supervisor.process import Worker, WorkerPaths, supervision_failure
from convoyfl.node.supervisor.turns import Turns
from convoyfl.protocol.jobs import Failed, Ready, Reply, Setup, TaskDone, Work
from convoyfl.protocol.messages import (
    Consent,
    Heartbeat,
    Orders,
    Output,
    OwnState,
    Task,
    TaskResult,
    files_of,
)

log = logging.getLogger("convoyfl")


class Envoy:
    def __init__(self, plan: EnvoyPlan, journal: Journal) -> None:
        self._plan = plan
        self._site = plan.identity.name
        self._journal = journal
        self._files = SiteFiles.create(plan.folder, plan.work_root)
        holdings = journal.holdings()
        for run in (holding.run for holding in holdings if holding.is_damaged):
            log.error("This site's stored record of the run is damaged.", extra={"run": run})
        self._files.sweep_at_start(holdings)
        journal.hold_reserve()
        self._safeguards = Safeguards(
            plan.settings.type_rule(self._site), plan.settings.error_detail == "safe"
        )
        self.core = core.EnvoyCore(self._site, secrets.token_hex(8), holdings, self._safeguards)
        self.load = LoadMeter(self._heartbeat)
        self.link = Link(plan.identity, self.load.heartbeat, self._ordered)
        self.observer: Callable[[TaskDone | Failed], None] | None = None
        self._reviewer = Reviewer(plan, journal, self.link, self._decided)
        self._worker: Worker | None = None
        self._supervisor: asyncio.Future[None] | None = None
        self._turns = Turns(on_idle=self.link.beat)
        self._transfer: asyncio.Future[None] | None = None
        self._last_setup: Setup | None = None
        self._note_activity(None, "waiting")

    async def close(self) -> None:
        tasks = [t for t in (self._reviewer.task, self._transfer) if t]
        for task in tasks:
            task.cancel()
        await asyncio.gather(self._turns.cancel(), *tasks, return_exceptions=True)

    def operator_decided(self) -> None:
        assignment = self.core.assignment
        current = assignment.run if assignment and self.core.is_willing() else None
        for run in [run for run in self.core.holdings if run != current]:
            if (stored := self._journal.holding(run)) and stored.is_deleted:
                self.core.forget(stored)
        self._journal.scrub()  # in case a reader held the command's own up
        setup = self._last_setup
        if setup and setup.run == current and self._accepted(setup) != setup.accepted_build:
            self._last_setup = None
            self.core.data_accepted()
            self._act()
        if assignment:
            self._reviewer.start(assignment, is_taking_part=current is not None)

    def _accepted(self, setup: Setup) -> str | None:
        return self._journal.accepted_build(setup.run, setup.own)

    def _heartbeat(self, first: bool) -> Heartbeat:
        # Not waiting until a dismissed worker has really gone, and its GPU memory with it.
        return replace(self.core.heartbeat(first), busy=self._turns.is_busy)

    @background.vital()
    def _ordered(self, orders: Orders) -> None:
        if orders.time_to_quit and self.core.assignment:
            log.info("The run has ended; waiting for the next.", extra=self._context())
            self._note_activity(None, "waiting")
            self._reviewer.forget()
        self.core.ordered(orders)
        self._act()

    @background.vital()  # commands that were taken from the core and then lost would hang the run
    def _act(self) -> None:
        for command in self.core.take_commands():
            match command:
                case core.RunTask(task, released):
                    assert self._worker
                    self._worker.send(Work(task, released))
                case core.FetchTask(holding, task):
                    self._fetch(holding, task)
                case core.Keep(holding):
                    if not self._keep(holding):
                        self._act()
                        return
                case core.Deliver(result):
                    self._deliver(result)
                case core.Complain(failed):
                    self._record_error(failed)
                case "stop_transfers":
                    if self._transfer:
                        self._transfer.cancel()
                    self._transfer = None
                    self.link.drop_results()
                case "beat":
                    self.link.beat()
                case "stop_worker":
                    if self._supervisor:
                        self._supervisor.cancel()
                    self._supervisor = self._worker = None
                case core.StartWorker(own):
                    self._start_worker(own)
                case core.Review(assignment):
                    self._reviewer.forget()
                    self._reviewer.start(assignment)
                case core.Tidy(holding):
                    self._turns.add(partial(self._tidy, holding))

    def _decided(self, consent: Consent) -> None:
        if consent.assignment != self.core.assignment:
            return
        doing = consent.reason if consent.answer != "willing" else "taking part"
        log.info(f"Invited by {consent.assignment.owner}: {doing}", extra=self._context())
        self._note_activity(consent.assignment.run, doing)
        self.core.reviewed(consent)
        self._act()

    # Transfers

    def _fetch(self, holding: Holding, task: Task) -> None:
        log.info("task received", extra=self._context())
        crashpoints.reach("envoy.after_task")
        folder = self._files.blobs(task.id.run)
        is_here = False
        with suppress(StorageError, OSError):  # the download will report what is wrong
            # Commit first, or the journal could name a file that is gone.
            folder.make_spares(holding.files() | task.files(), partial(self._journal.keep, holding))
        with suppress(OSError):
            is_here = all(map(folder.has, task.files().values()))
        if is_here:
            self.core.fetched(task.id)
            self._act()
            return

        async def fetch() -> None:
            try:
                await self.link.download(task, folder)
                failed = None
            except Exception as error:
                failed = self._own_failure(error)
            self._transfer = None
            self.core.fetched(task.id, failed)
            self._act()

        self._transfer = background.start(fetch())

    def _deliver(self, result: TaskResult) -> None:
        async def upload() -> None:
            try:
                await self.link.upload(result, self._files.blobs(result.task.run))
                crashpoints.reach("envoy.after_upload")
                self.link.send(result)
            except Exception as error:
                self.core.not_kept(self._own_failure(error), result.task.run)
            self._transfer = None
            self._act()

        if not files_of(result.state):
            self.link.send(result)
        elif self._transfer is None:
            self._transfer = background.start(upload())

    # Storage

    def _keep(self, holding: Holding) -> bool:
        """False if a result that was about to be delivered has been replaced by a failure."""
        try:
            crashpoints.reach("envoy.before_commit")
            self._journal.keep(holding)
            crashpoints.reach("envoy.after_commit")
        except StorageError as error:
            self._journal.spend_reserve()
            return not self.core.not_kept(self._own_failure(error), holding.run)
        return True

    async def _tidy(self, holding: Holding) -> None:
        assignment = self.core.assignment
        if assignment is None or assignment.run != holding.run:
            try:
                self._journal.keep(holding)  # first, or the journal could name a file that is gone
                self._files.tidy(holding)
                self._journal.hold_reserve()
            except (StorageError, OSError) as error:
                log.warning(f"The folder of run {holding.run} could not be tidied: {error}")

    def _own_failure(self, error: Exception) -> Failed:
        failed = supervision_failure(error)
        self._record_error(failed)
        return failed

    def _record_error(self, failed: Failed) -> None:
        if self.observer:
            self.observer(failed)
        # The log gets what the Director gets, since logs are often shipped elsewhere.
        context = self._context()
        failure = Failure(self._site, failed.kind, failed.step, context["round"] or 0, failed.text)
        log.warning(failure.summary, extra=context)
        if failed.kind == "storage":
            self._journal.spend_reserve()
        with suppress(StorageError):
            text = failed.full_text or failed.text
            self._journal.add_error(context["run"] or "", failure.round, failed.step, text)

    def _note_activity(self, run: str | None, doing: str) -> None:
        with suppress(StorageError):
            self._journal.set_activity(run, doing)

    def _context(self) -> dict[str, Any]:
        assignment, task = self.core.assignment, self.core.task
        run = assignment.run if assignment else None
        return {"run": run, "round": task.id.round if task else None, "site": self._site}

    # The Collaborator

    def _start_worker(self, own: OwnState | None) -> None:
        assert self.core.assignment and self._reviewer.experiment
        run = self.core.assignment.run
        setup = Setup(
            run,
            self._site,
            self._reviewer.experiment,
            str(self._files.blobs(run).path),
            self._plan.private,
            own,
            safe_errors=self._safeguards.safe_errors,
            site_rule=self._safeguards.types,
            seed=self.core.holdings[run].seed,
        )
        self._supervisor = self._turns.add(partial(self._supervise, setup))

    async def _supervise(self, setup: Setup) -> None:
        blobs, work = self._files.blobs(setup.run), self._files.work(setup.run)
        paths = WorkerPaths(self._plan.folder / "workers", work, self._reviewer.python)
        listener = Listener(
            on_start=self._worker_started,
            on_output=partial(self._output, setup.run),
            on_notice=lambda text: self.link.send(Output(setup.run, "notice", text)),
            on_reply=partial(self._replied, setup.run),
        )
        self._last_setup = setup
        try:
            await supervise(setup, paths, blobs, self._journal, listener)
        except Exception as error:
            if self._supervisor is asyncio.current_task():
                self.core.worker_failed(self._own_failure(error))
                self._act()
            else:
                log.error("A dismissed worker could not be cleaned up.", exc_info=error)

    def _worker_started(self, worker: Worker) -> None:
        self._worker = worker

    def _replied(self, run: str, reply: Reply) -> None:
        if isinstance(reply, TaskDone):
            log.info("task finished", extra=self._context())
            if self.observer:
                self.observer(reply)
            self._files.blobs(run).unclaimed.clear()
            self.core.worker_finished(reply)
            if crashpoints.RESTARTS_WORKERS:
                self.core.retire_worker()
        elif isinstance(reply, Ready):
            self.core.worker_ready()
        elif isinstance(reply, Failed):
            self._record_error(reply)
            self.core.worker_failed(reply)
        self._act()

    def _output(self, run: str, text: str) -> None:
        self._files.log_output(run, text)
        if self._plan.settings.share_output:
            self.link.send(Output(run, "output", text))
