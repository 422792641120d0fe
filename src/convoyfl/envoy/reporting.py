"""What a running Envoy tells its operator: in the log, in the journal and in the metrics."""

import logging
from collections.abc import Callable
from contextlib import suppress

from convoyfl.core.envoy.site import EnvoyCore
from convoyfl.envoy.journal import Journal
from convoyfl.errors import Failure, StorageError
from convoyfl.node.supervisor.process import supervision_failure
from convoyfl.protocol.jobs import Failed, TaskDone

log = logging.getLogger("convoyfl")


class Reporter:
    """Names the core's current run and round in all that it reports.

    A report that the disk has no room for is dropped, since it must not stop the work.
    """

    def __init__(self, site: str, core: EnvoyCore, journal: Journal) -> None:
        self.observer: Callable[[TaskDone | Failed], None] | None = None  # the metrics, if served
        self._site = site
        self._core = core
        self._journal = journal

    def info(self, text: str) -> None:
        log.info(text, extra=self._context())

    def activity(self, run: str | None, doing: str) -> None:
        """Note what `convoy envoy status` shall say that the Envoy is doing."""
        with suppress(StorageError):
            self._journal.set_activity(run, doing)

    def finished(self, done: TaskDone) -> None:
        self.info("task finished")
        if self.observer:
            self.observer(done)

    def failure(self, failed: Failed) -> None:
        """Log a failure's summary, and keep its full text for `convoy envoy errors`."""
        if self.observer:
            self.observer(failed)
        if failed.kind == "storage":
            self._journal.spend_reserve()  # so that a full disk has room for this report
        round_ = self._round() or 0
        # The log gets only what the Director gets, since logs are often shipped elsewhere.
        shared = Failure(self._site, failed.kind, failed.step, round_, failed.text)
        log.warning(shared.summary, extra=self._context())
        with suppress(StorageError):
            text = failed.full_text or failed.text
            self._journal.add_error(self._run() or "", round_, failed.step, text)

    def own_failure(self, error: Exception) -> Failed:
        """Report an error of the Envoy itself, and return it in the form that the core takes."""
        failed = supervision_failure(error)
        self.failure(failed)
        return failed

    def _run(self) -> str | None:
        assignment = self._core.assignment
        return assignment.run if assignment else None

    def _round(self) -> int | None:
        task = self._core.task
        return task.id.round if task else None

    def _context(self) -> dict[str, object]:
        return {"run": self._run(), "round": self._round(), "site": self._site}
