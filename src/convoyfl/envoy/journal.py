"""The Envoy's journal: what it holds of each run, its errors, and its operator's decisions."""

import time

from convoyfl.core.envoy.holding import Holding
from convoyfl.envoy import migration, records
from convoyfl.envoy.records import (
    ACTIVITY,
    ERRORS,
    HOLDINGS,
    REQUESTS,
    SOURCES,
    VERDICTS,
    Activity,
    Error,
    Request,
    Verdict,
)
from convoyfl.errors import StorageError
from convoyfl.node.journal.database import Database
from convoyfl.protocol.messages import Bundle

_ERRORS_KEPT = 1000


class Journal(Database):
    ROLE = "Envoy"
    TABLES = records.ALL

    def copy_format_1(self) -> None:
        migration.copy_format_1(self)

    # Holdings. A damaged one comes as a stand-in with `is_damaged`, and its row is left as it is.

    def keep(self, holding: Holding) -> None:
        if not holding.is_damaged:
            self.put(HOLDINGS, holding, holding.run)

    def holdings(self, *run: str) -> list[Holding]:
        rows = self.scan(HOLDINGS, *run)
        return [holding or Holding(each, "?", is_damaged=True) for each, holding in rows]

    def holding(self, run: str) -> Holding | None:
        return next(iter(self.holdings(run)), None)

    def sound_holding(self, run: str) -> Holding | None:
        holding = self.holding(run)
        if holding and holding.is_damaged:
            raise StorageError(
                f"This site's stored record of run {run} is damaged. Nothing was deleted. Restore "
                f"{self.path.parent} from a copy."
            )
        return holding

    def delete_run(self, run: str) -> None:
        with self.transaction():
            if holding := self.holding(run):
                self.keep(holding.emptied())
            for number, error in list(self.scan(ERRORS)):
                if error is None or error.run == run:  # a damaged one may be this run's
                    self.remove(ERRORS, number)

    # Sources and decisions

    def add_request(self, run: str, owner: str, bundle: Bundle) -> None:
        source = bundle.source_hash
        with self.transaction():
            if not any(stored for _, stored in self.scan(SOURCES, source)):  # new, or damaged
                self.put(SOURCES, bundle, source)
            request = self.get(REQUESTS, run) or Request(owner, source, time.time(), False, 0)
            request.source = source
            request.times_offered += 1
            self.put(REQUESTS, request, run)
            self.audit(owner, "submitted", f"run {run}, source {source}")

    def source_of(self, run: str) -> str | None:
        request = self.get(REQUESTS, run)
        return request.source if request else None

    def times_offered(self, run: str) -> int:
        request = self.get(REQUESTS, run)
        return request.times_offered if request else 0

    def bundle(self, source: str) -> Bundle:
        for _, bundle in self.scan(SOURCES, source):
            if bundle:
                return bundle
        raise StorageError(
            f"The stored source {source[:12]} is missing or damaged. A new run with the same "
            f"source stores it again. Or restore {self.path.parent} from a copy."
        )

    def verdict(self, source: str) -> str | None:
        """`pending`, `approved`, `rejected`, or None if nobody was ever asked."""
        verdict = self.get(VERDICTS, source)
        return verdict.word if verdict else None

    def sources_that_are(self, word: str) -> list[str]:
        """Those with this verdict, in the order in which they got it."""
        verdicts = sorted(self.all(VERDICTS).items(), key=lambda each: each[1].decided)
        return [source for source, verdict in verdicts if verdict.word == word]

    def set_verdict(self, source: str, word: str) -> None:
        self.put(VERDICTS, Verdict(word, time.time()), source)

    def withdraw(self, run: str) -> None:
        with self.transaction():
            if request := self.get(REQUESTS, run):
                request.withdrawn = True
                self.put(REQUESTS, request, run)

    def has_left(self, run: str) -> bool:
        request = self.get(REQUESTS, run)
        return request is not None and request.withdrawn

    # For the operator to read

    def add_error(self, run: str, round_: int, step: str | None, text: str) -> None:
        with self.transaction():
            number = self.append(ERRORS, Error(time.time(), run, round_, step, text))
            self.remove(ERRORS, number - _ERRORS_KEPT)

    def errors(self) -> list[Error]:
        lost = Error(0.0, "?", 0, None, "This entry is damaged: it fails its checksum.")
        return [error or lost for _, error in self.scan(ERRORS)]

    def set_activity(self, run: str | None, doing: str) -> None:
        self.put(ACTIVITY, Activity(run, doing), 1)
