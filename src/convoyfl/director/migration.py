"""Reads a Director's journal of storage format 1.

That had plain columns and no seals. A round had a flag where it has a phase, and only the wording
of a failure's event said whether it was tried again.
"""

import secrets

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from convoyfl.core.director.recollection import Recollection
from convoyfl.core.director.state import Phase, RunState
from convoyfl.director import records
from convoyfl.director.history import History
from convoyfl.director.records import Admission, Deletion, Invited, Membership, SavedRun
from convoyfl.node.journal.database import Database
from convoyfl.protocol.events import FailureNoted
from convoyfl.protocol.messages import encode
from convoyfl.protocol.reports import RunInfo


class _OldRound(Struct):
    closed: bool = False


class _OldState(Struct):
    """What format 1 stored of a run that a `RunState` has no field for."""

    round: _OldRound | None = None


def copy_format_1(journal: Database) -> None:
    """Fill the tables from those of format 1, whose names begin with `old_`."""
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
        state = _read_state(stored)
        info = summary and msgspec.msgpack.decode(summary, type=RunInfo)
        seal = journal.tally_of(records.EXPERIMENTS, state.id)
        admission = Admission(state.owner, state.flow, state.sites, state.submitted, place, seal)
        recollection = Recollection().after_saving(state, life)
        saved = SavedRun(
            state.owner, state.status, recollection, Raw(encode(info)), Raw(encode(state))
        )
        journal.put(records.ADMISSIONS, admission, state.id)
        journal.put(records.RUNS, saved, state.id)


def _read_state(stored: bytes) -> RunState:
    """A run as format 1 stored it."""
    state = msgspec.msgpack.decode(stored, type=RunState)
    old = msgspec.msgpack.decode(stored, type=_OldState)
    if state.round and old.round and old.round.closed:
        state.round.phase = Phase.JOINING
    return state


def _copy_events(journal: Database) -> None:
    history = History(journal)  # which caps the output, so that a flooded journal shrinks
    query = "SELECT run, number, kind, event FROM old_events ORDER BY run, number"
    for run, number, kind, event in journal.query(query):
        history.add(run, number, kind, _convert_event(kind, event))


def _convert_event(kind: str, stored: bytes) -> FailureNoted | Raw:
    """An event as format 1 stored it. Only a failure's needs to change."""
    if kind != "failure":
        return Raw(stored)
    try:
        event = msgspec.msgpack.decode(stored, type=FailureNoted)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return Raw(stored)  # it will read as damaged, and must not keep the journal from opening
    return replace(event, is_retried=event.text == "trying again")


def _note_deletions(journal: Database) -> None:
    """Format 1 remembered them only in the audit trail, and a site may have yet to hear of one."""
    for (detail,) in journal.query("SELECT detail FROM old_audit WHERE action = 'deleted'"):
        run = detail.removeprefix("run ")
        if journal.get(records.RUNS, run) is None:
            journal.put(records.DELETIONS, Deletion(), run)
