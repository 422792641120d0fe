"""Reads an Envoy's journal of storage format 1, which had plain columns and no seals."""

from collections import Counter

import msgspec
from msgspec import Raw

from convoyfl.core.envoy.holding import UNKNOWN_TASK, Holding, Release
from convoyfl.envoy import records
from convoyfl.envoy.records import Error, Request, Verdict
from convoyfl.node.journal.database import Database


def copy_format_1(journal: Database) -> None:
    """Fill the tables from those of format 1, whose names begin with `old_` at this point."""
    _copy_holdings(journal)
    _copy_sources(journal)
    _copy_requests(journal)
    for row in journal.query("SELECT * FROM old_errors ORDER BY rowid"):
        journal.append(records.ERRORS, Error(*row))


def _copy_holdings(journal: Database) -> None:
    for (stored,) in journal.query("SELECT holding FROM old_holdings ORDER BY rowid"):
        holding = msgspec.msgpack.decode(stored, type=Holding)
        _infer_what_has_left(holding)
        journal.put(records.HOLDINGS, holding, holding.run)


def _copy_sources(journal: Database) -> None:
    """Format 1 kept a source and its verdict in one row."""
    for source, bundle, word, decided in journal.query("SELECT * FROM old_sources"):
        journal.put(records.SOURCES, Raw(bundle), source)
        if word:
            journal.put(records.VERDICTS, Verdict(word, decided), source)


def _copy_requests(journal: Database) -> None:
    """Format 1 did not count a run's sources, but its audit trail has "run ID, ..." for each."""
    submissions = journal.query("SELECT detail FROM old_audit WHERE action = 'submitted'")
    offers = Counter(detail.removeprefix("run ").partition(",")[0] for (detail,) in submissions)
    for run, owner, source, time, withdrawn in journal.query("SELECT * FROM old_requests"):
        request = Request(owner, source, time, bool(withdrawn), offers[run])
        journal.put(records.REQUESTS, request, run)


def _infer_what_has_left(holding: Holding) -> None:
    """Fill in `finished` and `releases`, which format 1 may lack.

    It kept no fingerprints, so the release gets one that no task has, and every later task from
    that base draws new random numbers. The base of the last finished task is the one before it.
    """
    finished = {task for task, _ in holding.states}
    if holding.result and holding.result.state:
        finished.add(holding.result.task)
    if finished:
        *earlier, holding.finished = sorted(finished)
        if not (holding.settled or holding.releases):
            base = earlier[-1] if earlier else None
            holding.releases = [Release(base, UNKNOWN_TASK)]
