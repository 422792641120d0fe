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
    VerdictWord,
)
from convoyfl.errors import StorageError
from convoyfl.node.journal.database import Database
from convoyfl.protocol.messages import Bundle

_ERRORS_KEPT = 1000
_ONLY_ROW = 1


class Journal(Database):
    """Each method that writes has committed when it returns, unless a transaction is open."""

    ROLE = "Envoy"
    TABLES = records.ALL

    def copy_format_1(self) -> None:
        migration.copy_format_1(self)

    # Holdings. A damaged one comes as a stand-in with `is_damaged`, and its row is left as it is.

    def keep(self, holding: Holding) -> None:
        """Store a holding in place of its run's last one."""
        if not holding.is_damaged:
            self.put(HOLDINGS, holding, holding.run)

    def holdings(self) -> list[Holding]:
        return [holding or _stand_in(run) for run, holding in self.scan(HOLDINGS)]

    def holding(self, run: str) -> Holding | None:
        for _, holding in self.scan(HOLDINGS, run):
            return holding or _stand_in(run)
        return None

    def sound_holding(self, run: str) -> Holding | None:
        """As `holding`, but a damaged one raises."""
        holding = self.holding(run)
        if holding and holding.is_damaged:
            raise StorageError(
                f"This site's stored record of run {run} is damaged. Nothing was deleted. Restore "
                f"{self.path.parent} from a copy."
            )
        return holding

    def delete_run(self, run: str) -> None:
        """Empty the run's holding and remove its errors, which may quote the site's data."""
        with self.transaction():
            if holding := self.holding(run):
                self.keep(holding.emptied())
            for number, error in list(self.scan(ERRORS)):
                if error is None or error.run == run:  # a damaged one may be this run's
                    self.remove(ERRORS, number)

    # Sources and decisions

    def add_request(self, run: str, owner: str, bundle: Bundle) -> None:
        """Record that a run has come with this source, which it did not have just before."""
        source = bundle.source_hash
        with self.transaction():
            if self._stored_bundle(source) is None:
                self.put(SOURCES, bundle, source)
            if request := self.get(REQUESTS, run):
                request.source = source
                request.times_offered += 1
            else:
                request = Request(owner, source, time.time())
            self.put(REQUESTS, request, run)
            self.audit(owner, "submitted", f"run {run}, source {source}")

    def source_of(self, run: str) -> str | None:
        request = self.get(REQUESTS, run)
        return request.source if request else None

    def times_offered(self, run: str) -> int:
        request = self.get(REQUESTS, run)
        return request.times_offered if request else 0

    def bundle(self, source: str) -> Bundle:
        """The code that has this hash. Raises if it is missing or damaged."""
        if bundle := self._stored_bundle(source):
            return bundle
        raise StorageError(
            f"The stored source {source[:12]} is missing or damaged. A new run with the same "
            f"source stores it again. Or restore {self.path.parent} from a copy."
        )

    def _stored_bundle(self, source: str) -> Bundle | None:
        """None also for a damaged one."""
        return dict(self.scan(SOURCES, source)).get(source)

    def verdict(self, source: str) -> VerdictWord | None:
        """None if nobody was ever asked."""
        verdict = self.get(VERDICTS, source)
        return verdict.word if verdict else None

    def sources_that_are(self, word: VerdictWord) -> list[str]:
        """Those with this verdict, in the order in which they got it."""
        verdicts = self.all(VERDICTS)
        sources = [source for source, verdict in verdicts.items() if verdict.word == word]
        return sorted(sources, key=lambda source: verdicts[source].decided)

    def set_verdict(self, source: str, word: VerdictWord) -> None:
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
        """Only the latest errors are kept, so this may remove the oldest."""
        with self.transaction():
            number = self.append(ERRORS, Error(time.time(), run, round_, step, text))
            self.remove(ERRORS, number - _ERRORS_KEPT)

    def errors(self) -> list[Error]:
        lost = Error(0.0, "?", 0, None, "This entry is damaged: it fails its checksum.")
        return [error or lost for _, error in self.scan(ERRORS)]

    def set_activity(self, run: str | None, doing: str) -> None:
        self.put(ACTIVITY, Activity(run, doing), _ONLY_ROW)

    def activity(self) -> Activity | None:
        """What an Envoy last noted. It holds only while that Envoy runs."""
        return self.get(ACTIVITY, _ONLY_ROW)


def _stand_in(run: str) -> Holding:
    return Holding(run, owner="?", is_damaged=True)
