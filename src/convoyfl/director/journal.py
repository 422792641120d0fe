"""The Director's journal: members, runs and their histories."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import msgspec
from msgspec import Raw

from convoyfl.core.director.recollection import Recollection
from convoyfl.core.director.state import RunState
from convoyfl.director import migration, records
from convoyfl.director.history import History
from convoyfl.director.records import (
    ADMISSIONS,
    DELETIONS,
    EVENTS,
    EXPERIMENTS,
    RUNS,
    Admission,
    Deletion,
    SavedRun,
)
from convoyfl.errors import AGGREGATOR, Failure, StorageError
from convoyfl.node.journal.database import Database
from convoyfl.protocol.messages import ENDED, Blob, Experiment, Packed, Settlement, encode
from convoyfl.protocol.reports import RunInfo
from convoyfl.protocol.rules import Rules

_read_state = msgspec.msgpack.Decoder(RunState).decode
_read_summary = msgspec.msgpack.Decoder(RunInfo | None).decode


class DamagedRun(RunState):
    """Stands in for a run whose row fails its checksum. It can only be shown and deleted."""


def require_sound(state: RunState) -> RunState:
    """Raises `StorageError` for a `DamagedRun`."""
    if isinstance(state, DamagedRun) and state.failure:
        raise StorageError(state.failure.error_traceback)
    return state


class Journal(Database):
    """The tables of `records.py`. A damaged run or source costs only that run."""

    ROLE = "Director"
    TABLES = records.ALL

    def __init__(self, folder: Path, *, is_node: bool = False) -> None:
        super().__init__(folder, is_node=is_node)
        self.history = History(self)

    def copy_format_1(self) -> None:
        migration.copy_format_1(self)

    def add_run(self, state: RunState, experiment: Experiment | None) -> None:
        """Put a new or resumed run at the end of the queue."""
        with self.transaction():
            if experiment:
                self.put(EXPERIMENTS, experiment, state.id)
            seal = self.tally_of(EXPERIMENTS, state.id)
            place = next(self._places)
            admission = Admission(
                state.owner, state.flow, state.sites, state.submitted, place, seal
            )
            self.put(ADMISSIONS, admission, state.id)

    def save_run(
        self, state: RunState, summary: RunInfo | None, recollection: Recollection
    ) -> None:
        """`summary` is for a run that has ended, so that listing it need not decode its state."""
        saved = SavedRun(
            state.owner, state.status, recollection, Raw(encode(summary)), Raw(encode(state))
        )
        self.put(RUNS, saved, state.id)

    def delete_run(self, state: RunState) -> None:
        """Remove all of a run but what its sites need in order to settle it."""
        bases = {site: member.base for site, member in state.members.items()}
        with self.transaction():
            self.put(DELETIONS, Deletion(bases, self.recollection(state.id).past), state.id)
            for table in (RUNS, ADMISSIONS, EXPERIMENTS, EVENTS):
                self.remove(table, state.id)
        self.history.forget(state.id)
        self.scrub()

    def was_deleted(self, run: str) -> bool:
        return self.get(DELETIONS, run) is not None

    def run(self, run: str) -> RunState | None:
        """The run as last saved, a `DamagedRun`, or None if there is no such run."""
        for _, saved in self.scan(RUNS, run):
            return _read_state(saved.state) if saved else self._stand_in(run)
        return None

    def recollection(self, run: str) -> Recollection:
        for _, saved in self.scan(RUNS, run):
            return saved.recollection if saved else Recollection()
        return Recollection((self.get(DELETIONS, run) or Deletion()).past)

    def settlement(self, run: str, site: str) -> Settlement | None:
        """What to tell a site of a run that has completed or was deleted, and else None.

        An unknown run is not settled: this journal may be a copy from before it was submitted.
        """
        state = self.run(run)
        if state and state.status == "completed":
            return Settlement(run, state.members[site].base if site in state.members else None)
        deletion = self.get(DELETIONS, run)
        return Settlement(run, deletion.bases.get(site)) if deletion else None

    def runs_to_recover(self) -> list[RunState]:
        """Those that are unfinished, in the order of the queue, and those that are damaged."""
        found = [
            _read_state(saved.state) if saved else self._stand_in(run)
            for run, saved in self.scan(RUNS)
            if saved is None or saved.status not in ENDED
        ]
        return sorted(found, key=lambda state: self._admission(state.id).place)

    def run_ids(self, owner: str | None) -> list[str]:
        """The latest 500, newest first."""
        admissions = reversed(self.all(ADMISSIONS).items())
        return [run for run, each in admissions if owner in (None, each.owner)][:500]

    def summaries(self, owner: str | None) -> dict[str, RunInfo | None]:
        """Every run, oldest first. Only one that has ended, and is sound, has a summary."""
        return {
            run: _read_summary(saved.summary) if saved else None
            for run, saved in self.scan(RUNS)
            if owner in (None, (saved or self._admission(run)).owner)
        }

    def experiment(self, run: str) -> Experiment:
        """Raises `StorageError` unless it is the very one that the run was admitted with."""
        for _, experiment in self.scan(EXPERIMENTS, run):
            if experiment and self.tally_of(EXPERIMENTS, run) == self._admission(run).experiment:
                return experiment
        raise StorageError(
            f"The stored source of run {run} is missing or damaged. Resume the run from its "
            "script, which sends the source again."
        )

    @cached_property
    def _places(self) -> Iterator[int]:
        last = max((each.place for each in self.all(ADMISSIONS).values()), default=0)
        return itertools.count(last + 1)

    def _admission(self, run: str) -> Admission:
        if admission := self.get(ADMISSIONS, run):
            return admission
        raise StorageError(
            f"The Director's journal is damaged: it has lost the submission of run {run}. Restore "
            "the Director's folder from a copy."
        )

    def _stand_in(self, run: str) -> DamagedRun:
        admission = self._admission(run)
        text = (
            f"The stored state of run {run} is damaged: it fails its checksum. Nothing was "
            "deleted. Restore the Director's folder from a copy, or start a new run."
        )
        return DamagedRun(
            id=run,
            owner=admission.owner,
            flow=admission.flow,
            submitted=admission.submitted,
            sites=admission.sites,
            rules=Rules(),
            site_code="",
            keep_steps=False,
            checkpoint=Packed(Blob("0" * 32, 0, b""), []),
            seed=None,
            members={},
            status="failed",
            failure=Failure(AGGREGATOR, "storage", None, 0, text),
        )
