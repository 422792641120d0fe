"""The shell around the Envoy's core: it passes events in, and carries the commands out.

All of it runs on one event loop, and no command waits. What takes time is handed to a part that
does it in the background (`Reviewer`, `Transfers`, `Supervision`) and reports back as an event.
"""

import asyncio
import logging
import secrets
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import assert_never

from msgspec.structs import replace

from convoyfl.core.envoy import commands
from convoyfl.core.envoy.holding import Holding, Safeguards
from convoyfl.core.envoy.site import EnvoyCore
from convoyfl.disk.blobs import BlobFolder
from convoyfl.envoy.bulk import BulkLink
from convoyfl.envoy.files import SiteFiles
from convoyfl.envoy.journal import Journal
from convoyfl.envoy.link import Link
from convoyfl.envoy.load import LoadMeter
from convoyfl.envoy.plan import EnvoyPlan
from convoyfl.envoy.reporting import Reporter
from convoyfl.envoy.review import Reviewer
from convoyfl.envoy.supervision import Supervision
from convoyfl.envoy.transfers import Transfers
from convoyfl.errors import StorageError
from convoyfl.node import background, crashpoints
from convoyfl.node.supervisor.turns import Turns
from convoyfl.protocol.jobs import Failed, Ready, Reply, Setup, TaskDone, Work
from convoyfl.protocol.messages import Blob, Consent, Heartbeat, Orders, OwnState, Task, TaskId

log = logging.getLogger("convoyfl")


class Envoy:
    """A site's core, wired to its disk, its links and its worker.

    It goes on from whatever the journal holds. It does nothing until `link.hold()` is awaited.
    """

    def __init__(self, plan: EnvoyPlan, journal: Journal) -> None:
        self._plan = plan
        self._journal = journal
        self._files = SiteFiles.create(plan.folder, plan.work_root)
        site = plan.identity.name
        self._safeguards = Safeguards(
            types=plan.settings.type_rule(site), safe_errors=plan.settings.error_detail == "safe"
        )
        self.core = EnvoyCore(site, secrets.token_hex(8), self._recover(), self._safeguards)

        self.reporter = Reporter(site, self.core, journal)
        self.load = LoadMeter()
        self.link = Link(plan.identity, self._heartbeat, self._ordered)
        self._bulk = BulkLink(plan.identity, self.link)
        self._transfers = Transfers(
            self.link, self._bulk, self._files, self._fetched, self._upload_failed
        )
        self._reviewer = Reviewer(plan, journal, self.link, self._bulk, self._decided)
        # Workers and tidying take turns, so that no file is removed under a live worker.
        self._turns = Turns(on_idle=self.link.beat)
        self._supervision = Supervision(
            plan, journal, self._files, self.link, self._turns, self._replied
        )
        self.reporter.activity(None, "waiting")

    def _recover(self) -> list[Holding]:
        """Read the holdings, and clear away what a crash may have left beside them."""
        holdings = self._journal.holdings()
        for holding in holdings:
            if holding.is_damaged:
                text = "This site's stored record of the run is damaged."
                log.error(text, extra={"run": holding.run})
        self._files.sweep_at_start(holdings)
        self._journal.hold_reserve()
        return holdings

    async def close(self) -> None:
        """End all work. When this returns, the worker and all that it started are gone."""
        await asyncio.gather(
            self._turns.cancel(),
            self._reviewer.close(),
            self._transfers.close(),
            return_exceptions=True,
        )
        await self._bulk.close()

    # Events

    def _heartbeat(self, first: bool) -> Heartbeat:
        # The site is busy until a dismissed worker has really gone, and its GPU memory with it.
        return replace(self.core.heartbeat(first), busy=self._turns.is_busy, load=self.load.take())

    @background.vital()
    def _ordered(self, orders: Orders) -> None:
        if orders.time_to_quit and self.core.assignment:
            self.reporter.info("The run has ended; waiting for the next.")
            self.reporter.activity(None, "waiting")
            self._reviewer.forget()
        self.core.ordered(orders)
        self._act()

    def _decided(self, consent: Consent) -> None:
        if consent.assignment != self.core.assignment:
            return
        doing = "taking part" if consent.answer == "willing" else consent.reason
        self.reporter.info(f"Invited by {consent.assignment.owner}: {doing}")
        self.reporter.activity(consent.assignment.run, doing)
        self.core.reviewed(consent)
        self._act()

    def _fetched(self, task: TaskId, error: Exception | None) -> None:
        self.core.fetched(task, self.reporter.own_failure(error) if error else None)
        self._act()

    def _upload_failed(self, run: str, error: Exception) -> None:
        self.core.not_kept(self.reporter.own_failure(error), run)
        self._act()

    def _replied(self, reply: Reply) -> None:
        match reply:
            case TaskDone():
                self.reporter.finished(reply)
                self.core.worker_finished(reply)
                if crashpoints.RESTARTS_WORKERS:
                    self.core.retire_worker()
            case Ready():
                self.core.worker_ready()
            case Failed():
                self.reporter.failure(reply)
                self.core.worker_failed(reply)
        self._act()

    def operator_decided(self) -> None:
        """One of the operator's commands has changed the journal. Find out what, and follow it."""
        assignment = self.core.assignment
        active_run = assignment.run if assignment and self.core.is_willing() else None
        for run in list(self.core.holdings):
            if run != active_run and (stored := self._journal.holding(run)) and stored.is_deleted:
                self.core.forget(stored)
        self._journal.scrub()  # a reader may have kept the command from doing so
        if active_run and self._supervision.take_new_acceptance(active_run):
            self.core.data_accepted()
            self._act()
        if assignment:
            self._reviewer.start(assignment, is_taking_part=active_run is not None)

    # Commands

    @background.vital()  # commands that were taken from the core and then lost would hang the run
    def _act(self) -> None:
        # A command that is answered at once may lead to more.
        while decided := self.core.take_commands():
            for command in decided:
                if not self._carry_out(command):
                    break

    def _carry_out(self, command: commands.EnvoyCommand) -> bool:
        """Returns whether the commands that were decided along with this one still stand."""
        match command:
            case commands.FetchTask(holding, task):
                self._fetch(holding, task)
            case commands.RunTask(task, released):
                self._supervision.send(Work(task, released))
            case commands.Commit(holding):
                return self._commit(holding)
            case commands.Deliver(result):
                self._transfers.deliver(result)
            case commands.StopTransfers():
                self._transfers.stop()
            case commands.SendHeartbeat():
                self.link.beat()
            case commands.StartWorker(own):
                self._supervision.start(self._setup(own), self._reviewer.python)
            case commands.StopWorker():
                self._supervision.stop()
            case commands.Review(assignment):
                self._reviewer.forget()
                self._reviewer.start(assignment)
            case commands.Tidy(holding):
                self._turns.add(partial(self._tidy, holding))
            case commands.RecordRefusal(failed):
                self.reporter.failure(failed)
            case _:
                assert_never(command)
        return True

    def _fetch(self, holding: Holding, task: Task) -> None:
        self.reporter.info("task received")
        crashpoints.reach("envoy.after_task")
        folder = self._files.blobs(holding.run)
        incoming = task.files()
        # Commit before any file goes, or the journal could name one that is gone.
        commit = partial(self._journal.keep, holding)
        with suppress(StorageError, OSError):  # the download will report what is wrong
            folder.make_spares(holding.files() | incoming, commit)
        if _has_all(folder, incoming.values()):
            self.core.fetched(task.id)
        else:
            self._transfers.download(task)

    def _commit(self, holding: Holding) -> bool:
        """False if a result that was about to be delivered has been replaced by a failure."""
        try:
            crashpoints.reach("envoy.before_commit")
            self._journal.keep(holding)
            crashpoints.reach("envoy.after_commit")
        except StorageError as error:
            return not self.core.not_kept(self.reporter.own_failure(error), holding.run)
        return True

    async def _tidy(self, holding: Holding) -> None:
        assignment = self.core.assignment
        if assignment and assignment.run == holding.run:
            return  # the run has come back while this waited for its turn
        try:
            self._journal.keep(holding)  # first, or the journal could name a file that is gone
            self._files.tidy(holding)
            self._journal.hold_reserve()
        except (StorageError, OSError) as error:
            log.warning(f"The folder of run {holding.run} could not be tidied: {error}")

    def _setup(self, own: OwnState | None) -> Setup:
        assert self.core.assignment and self._reviewer.experiment
        run = self.core.assignment.run
        return Setup(
            run,
            self._plan.identity.name,
            self._reviewer.experiment,
            str(self._files.blobs(run).path),
            self._plan.private,
            own,
            safe_errors=self._safeguards.safe_errors,
            site_rule=self._safeguards.types,
            seed=self.core.holdings[run].seed,
        )


def _has_all(folder: BlobFolder, blobs: Iterable[Blob]) -> bool:
    try:
        return all(map(folder.has, blobs))
    except OSError:
        return False  # the download will report what is wrong
