"""Reads an Envoy's journal of storage format 1, which had plain columns and no seals."""

from collections import Counter

import msgspec
from msgspec import Raw

from convoyfl.core.envoy.holding import UNKNOWN_TASK, Holding, Release
from convoyfl.envoy import records
from convoyfl.envoy.records import Error, Request, Verdict
from convoyfl.node.journal.database import Database


def copy_format_1(journal: Database) -> None:
    for (stored,) in journal.query("SELECT holding FROM old_holdings ORDER BY rowid"):
        holding = msgspec.msgpack.decode(stored, type=Holding)
        _infer_what_has_left(holding)
        journal.put(records.HOLDINGS, holding, holding.run)
    for source, bundle, word, decided in journal.query("SELECT * FROM old_sources"):
        journal.put(records.SOURCES, Raw(bundle), source)
        if word:
            journal.put(records.VERDICTS, Verdict(word, decided), source)
    submissions = journal.query("SELECT detail FROM old_audit WHERE action = 'submitted'")
    offers = Counter(detail.removeprefix("run ").partition(",")[0] for (detail,) in submissions)
    for run, owner, source, time, withdrawn in journal.query("SELECT * FROM old_requests"):
        request = Request(owner, source, time, bool(withdrawn), offers[run])
        journal.put(records.REQUESTS, request, run)
    for row in journal.query("SELECT * FROM old_errors ORDER BY rowid"):
        journal.append(records.ERRORS, Error(*row))


def _infer_what_has_left(holding: Holding) -> None:
    """Format 1 did not note which task a result came from, so no later task is its equal.

    The last finished task began from the state before it, or from none.
    """
    finished = {task for task, _ in holding.states}
    if holding.result and holding.result.state:
        finished.add(holding.result.task)
    if finished:
        *earlier, holding.finished = sorted(finished)
        if not (holding.settled or holding.releases):
            holding.releases = [Release(earlier[-1] if earlier else None, UNKNOWN_TASK)]
