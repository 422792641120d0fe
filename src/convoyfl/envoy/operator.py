"""What a site's operator can see and decide. It works on the folder, with or without its Envoy."""

from pathlib import Path
from typing import TypedDict

from convoyfl.core.envoy.holding import Holding
from convoyfl.disk.files import files_under
from convoyfl.envoy.files import SiteFiles
from convoyfl.envoy.journal import Journal
from convoyfl.envoy.records import REQUESTS, SOURCES, Request, VerdictWord
from convoyfl.envoy.source_text import as_text, changes
from convoyfl.errors import ConvoyError
from convoyfl.node.folder import is_running, operator_name, ring
from convoyfl.node.journal import sqlite, witness
from convoyfl.text import nearest_run
from convoyfl.transport.identity import AUTHORITY_KEY, CARD, Identity

_SHORTEST_HASH = 6  # characters that may name a source


class RunRow(TypedDict):
    """A run as `convoy envoy status` shows it."""

    run: str
    owner: str
    source: str | None
    state: str
    results_sent: int
    bytes_sent: int
    attributes_sent: dict[str, str]
    private_attributes_kept: list[str]
    files_kept: int


class ErrorRow(TypedDict):
    """An error as `convoy envoy errors` shows it."""

    time: float
    run: str
    round: int
    step: str | None
    text: str


class PendingRow(TypedDict):
    """A source as `convoy envoy pending` shows it."""

    run: str
    is_waiting: bool  # the run is waiting for the site at this moment
    owner: str
    flow: str
    source: str
    text: str
    diff: str | None  # from the source that was last approved, if there is one


class Site:
    """An Envoy's folder, opened by one of the operator's commands.

    A decision is committed to the journal, and then the folder's doorbell is rung. A running Envoy
    follows it at once, and any other when it starts. Bad input raises a `ConvoyError`.
    """

    def __init__(self, folder: Path) -> None:
        has_run = any((folder / name).exists() for name in (sqlite.FILE, witness.NAME))
        if not has_run and not (folder / CARD).exists():
            raise ConvoyError(f"{folder} is not an Envoy's folder. `convoy join` makes one.")
        if (folder / AUTHORITY_KEY).exists():
            raise ConvoyError(f"{folder} belongs to a Director, not to an Envoy.")
        if not has_run and Identity.load(folder).role != "envoy":
            raise ConvoyError(f"{folder} belongs to a user, not to an Envoy.")
        self.files = SiteFiles(folder)
        self.journal = Journal(folder)
        self.folder = folder

    def close(self) -> None:
        self.journal.close()

    # Seeing

    def activity(self) -> tuple[str | None, str]:
        """The run that the Envoy is assigned to, if any, and what it is doing, in words."""
        found = self.journal.activity() if is_running(self.folder) else None
        return (found.run, found.doing) if found else (None, "not running")

    def current_run(self) -> str | None:
        run, _ = self.activity()
        return run

    def require(self, run: str) -> str:
        """The hash of the run's latest source. Raises if the site has had no such run."""
        source = self.journal.source_of(run)
        if source is None:
            runs = list(self.journal.all(REQUESTS))
            hint = nearest_run(run, runs) or f" `convoy envoy status {self.folder}` lists them."
            raise ConvoyError(f"This site has had no run {run!r}.{hint}")
        return source

    def runs(self) -> list[RunRow]:
        """Every run that the site has taken part in and has not deleted, the oldest first."""
        current = self.current_run()
        holdings = [holding for holding in self.journal.holdings() if not holding.is_deleted]
        return [self._run_row(holding, holding.run == current) for holding in holdings]

    def _run_row(self, holding: Holding, is_current: bool) -> RunRow:
        own = holding.last_state()
        return RunRow(
            run=holding.run,
            owner=holding.owner,
            source=self.journal.source_of(holding.run),
            state="running" if is_current else _state_of(holding),
            results_sent=holding.results_sent,
            bytes_sent=holding.bytes_sent,
            attributes_sent=holding.attributes_sent,
            private_attributes_kept=own.changed if own else [],
            files_kept=len(files_under(self.files.work(holding.run))),
        )

    def errors(self, run: str | None) -> list[ErrorRow]:
        """The errors of one run, or of all, the oldest first."""
        errors = [each for each in self.journal.errors() if run is None or each.run == run]
        if run is not None and not errors:
            self.require(run)  # a mistyped id must not pass for a run without errors
        return [
            ErrorRow(time=each.time, run=each.run, round=each.round, step=each.step, text=each.text)
            for each in errors
        ]

    def pending(self) -> list[PendingRow]:
        """Each source that awaits a decision, in full and as changed from the last approved."""
        approved = self.journal.sources_that_are("approved")
        last_approved = self.journal.bundle(approved[-1]) if approved else None
        current = self.current_run()
        rows = []
        for source, (run, request) in self._awaiting().items():
            bundle = self.journal.bundle(source)
            diff = None
            if last_approved:
                diff = changes(last_approved, bundle, approved[-1][:12], source[:12])
            row = PendingRow(
                run=run,
                is_waiting=run == current,
                owner=request.owner,
                flow=bundle.flow_class,
                source=source,
                text=as_text(bundle),
                diff=diff,
            )
            rows.append(row)
        return rows

    def _awaiting(self) -> dict[str, tuple[str, Request]]:
        """One run for each pending source: that which waits now, or else the latest."""
        current = self.current_run()
        pending = self.journal.sources_that_are("pending")
        requests = self.journal.all(REQUESTS)
        by_source = {}
        # The preferred run comes last, and so takes the place of any other with its source.
        for run in sorted(requests, key=lambda run: (run == current, requests[run].time)):
            request = requests[run]
            if request.source in pending and not request.withdrawn:
                by_source[request.source] = (run, request)
        return by_source

    # Deciding

    def decide(self, which: str | None, verdict: VerdictWord) -> str:
        """Approve or reject a source, and return its hash.

        `which` is a run's id or the start of a hash. None means the one source that waits.
        """
        sources = self._sources_named(which)
        if len(sources) != 1:
            raise ConvoyError(
                f"{len(sources) or 'No'} sources match. Name one by the hash that "
                f"`convoy envoy pending {self.folder}` shows."
            )
        (source,) = sources
        if verdict == "approved" and self._may_have_been_replaced(which):
            raise ConvoyError(
                "More than one source has been offered, and this may not be the one that you read. "
                f"Name it by the hash that `convoy envoy pending {self.folder}` shows."
            )
        with self.journal.transaction():
            self.journal.set_verdict(source, verdict)
            self.journal.audit(operator_name(), verdict, f"source {source}")
        ring(self.folder)
        return source

    def _sources_named(self, which: str | None) -> set[str]:
        if which is None:
            return set(self._awaiting())
        sources = set()
        if len(which) >= _SHORTEST_HASH:
            known = (source for source, _ in self.journal.scan(SOURCES))
            sources = {source for source in known if source.startswith(which)}
        if of_run := self.journal.source_of(which):
            sources.add(of_run)
        return sources

    def _may_have_been_replaced(self, which: str | None) -> bool:
        """Whether `which` could have meant another source when the operator read it."""
        if which is not None:
            return self.journal.times_offered(which) > 1
        return len(self.journal.sources_that_are("pending")) > 1

    def leave(self, run: str | None) -> str:
        """Withdraw the site from a run for good, and return its id. None means the current one."""
        run = run or self.current_run()
        if run is None:
            raise ConvoyError("This site is in no run now. Name the run to leave.")
        self.require(run)
        with self.journal.transaction():
            self.journal.withdraw(run)
            self.journal.audit(operator_name(), "left", f"run {run}")
        ring(self.folder)
        return run

    def accept(self, run: str) -> None:
        """Let the run go on from the states that the site holds, with the data as it is now."""
        self.require(run)
        holding = self.journal.sound_holding(run)
        if holding and holding.settled:
            raise ConvoyError(f"Run {run} is over, so there is nothing to accept.")
        self.journal.accept_new_data(run, [own for _, own in holding.states] if holding else [])
        ring(self.folder)

    def delete(self, run: str) -> bool:
        """Remove the run's states, files and errors. Raises while the site takes part in it.

        Returns whether their last traces have gone from the journal's files too. Another reader of
        the journal can delay that.
        """
        self.require(run)
        if run == self.current_run() and not self.journal.has_left(run):
            raise ConvoyError(
                f"Run {run} is going on here. First: convoy envoy leave {self.folder} {run}"
            )
        with self.journal.transaction():
            self.journal.delete_run(run)
            self.journal.audit(operator_name(), "deleted", f"run {run}")
        is_scrubbed = self.journal.scrub()
        self.files.delete(run)
        ring(self.folder)
        return is_scrubbed


def _state_of(holding: Holding) -> str:
    """In words, for a run that is not the current one."""
    if holding.is_damaged:
        return "damaged"
    if holding.lacks_last_state and holding.states:
        return "over, outdated"
    return "over" if holding.settled else "resumable"
