"""Reads a Director's journal of storage format 1, which had plain columns and no seals."""

import secrets

import msgspec
from msgspec import Raw

from convoyfl.core.director.state import RunState
from convoyfl.core.past import Recollection
from convoyfl.director import records
from convoyfl.director.history import History
from convoyfl.director.records import Admission, Deletion, Invited, Membership, SavedRun
from convoyfl.node.journal.database import Database
from convoyfl.protocol.messages import encode
from convoyfl.protocol.reports import RunInfo


def copy_format_1(journal: Database) -> None:
    for name, role, key, revoked in journal.query("SELECT * FROM old_members"):
        journal.put(records.MEMBERS, Membership(role, key, bool(revoked)), name)
    for key, name, role, used_by in journal.query("SELECT * FROM old_invitations"):
        journal.put(records.INVITATIONS, Invited(name, role, used_by), key)
    for run, experiment in journal.query("SELECT * FROM old_experiments"):
        journal.put(records.EXPERIMENTS, Raw(experiment), run)
    _copy_runs(journal)
    _copy_events(journal)
    _note_deletions(journal)


def _copy_runs(journal: Database) -> None:
    life = secrets.randbits(63)
    query = "SELECT queued, summary, state FROM old_runs ORDER BY rowid"
    for place, summary, stored in journal.query(query):
        state = msgspec.msgpack.decode(stored, type=RunState)
        info = summary and msgspec.msgpack.decode(summary, type=RunInfo)
        seal = journal.tally_of(records.EXPERIMENTS, state.id)
        admission = Admission(state.owner, state.flow, state.sites, state.submitted, place, seal)
        recollection = Recollection().after_saving(state, life)
        saved = SavedRun(state.owner, state.status, recollection, Raw(encode(info)), Raw(stored))
        journal.put(records.ADMISSIONS, admission, state.id)
        journal.put(records.RUNS, saved, state.id)


def _copy_events(journal: Database) -> None:
    history = History(journal)  # which caps the output, so that a flooded journal shrinks
    query = "SELECT run, number, kind, event FROM old_events ORDER BY run, number"
    for run, number, kind, event in journal.query(query):
        history.add(run, number, kind, Raw(event))


def _note_deletions(journal: Database) -> None:
    """Format 1 remembered them only in the audit trail, and a site may have yet to hear of one."""
    for (detail,) in journal.query("SELECT detail FROM old_audit WHERE action = 'deleted'"):
        run = detail.removeprefix("run ")
        if journal.get(records.RUNS, run) is None:
            journal.put(records.DELETIONS, Deletion(), run)
