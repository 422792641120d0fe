"""What a site keeps of a run, and what it will not do with that on any Director's word.

A task's *base* is the site's last task that a join counted. The site cannot know whether its latest
result was counted until the next task names its base, so it holds both possibilities:

    event                               states held
    ----------------------------------  ------------------------------------------
    task 5 comes, with base 4           after 4
    task 5 finishes                     after 4, after 5
    task 6 comes, with base 5           after 5 (or after 4, if it names base 4)
    the run is settled, with base 6     after 6, and of that only the private part

A `Holding` is stored as it stands here, so its fields' names are part of the storage format.
"""

from msgspec import Struct

from convoyfl.core.past import includes
from convoyfl.protocol.jobs import TaskDone
from convoyfl.protocol.messages import (
    Blob,
    Moment,
    OwnState,
    Settlement,
    Task,
    TaskId,
    TaskResult,
    TypeRule,
    files_of,
)

UNKNOWN_TASK = "unknown"  # a fingerprint that no task has

_OLD_DIRECTOR = (
    "the Director's folder is an old copy. The site keeps all that it holds. Restore the "
    "Director's latest folder, or start a new run."
)


class Safeguards(Struct, frozen=True, array_like=True):
    """The site's settings that decide what a result may hold."""

    types: TypeRule | None = None
    safe_errors: bool = True

    def admit(self, result: TaskResult, made_under: "Safeguards") -> bool:
        """Whether a result that was made under other safeguards may leave under these."""
        if result.state:
            return self.types is None or self.types == made_under.types
        return made_under.safe_errors or not self.safe_errors


class Release(Struct, frozen=True, array_like=True):
    """The first result that left the site from one base, counted or not.

    Its random numbers are spent. Any other task from that base must draw new ones, or the
    difference of the two results would cancel the noise that protects them.
    """

    base: TaskId | None
    fingerprint: str


class Holding(Struct):
    """What a site keeps of a run: one row of its journal, which is replaced whole."""

    run: str
    owner: str
    # The site's state after the base task, and after any task since. The oldest comes first.
    states: list[tuple[TaskId, OwnState]] = []
    result: TaskResult | None = None  # the latest, kept in case it is asked for again
    settled: bool = False  # the run is over for good
    results_sent: int = 0
    bytes_sent: int = 0
    attributes_sent: dict[str, str] = {}  # name -> type
    made_under: Safeguards | None = None  # those in force when `result` was made
    releases: list[Release] = []  # from the bases that the site still holds
    seed: bytes = b""  # as in `OwnState`; it outlives the states that no join counted
    told_of: TaskId | None = None  # the latest task that the site took on
    told_at: Moment | None = None  # when it first heard of that task; see `core/past.py`
    finished: TaskId | None = None  # the latest task that made a result
    # The settlement named a state that the site did not have, so `states` is not the run's outcome.
    lacks_last_state: bool = False
    is_deleted: bool = False  # by the operator
    is_damaged: bool = False  # this only stands in for the journal's row, and is never stored

    # What it holds

    def state_after(self, task: TaskId | None) -> OwnState | None:
        for after, own in self.states:
            if after == task:
                return own
        return None

    def last_state(self) -> OwnState | None:
        """The newest state, whether or not a join has counted its task."""
        if not self.states:
            return None
        _, own = self.states[-1]
        return own

    def result_of(self, task: TaskId) -> TaskResult | None:
        return self.result if self.result and self.result.task == task else None

    def released_from(self, base: TaskId | None) -> str | None:
        """The fingerprint of the first task whose result left from this base, if any did."""
        for release in self.releases:
            if release.base == base:
                return release.fingerprint
        return None

    def files(self) -> dict[str, Blob]:
        """The blob files that must stay, by digest. A settled run needs only the private ones."""
        if self.settled:
            private: dict[str, Blob] = {}
            for _, own in self.states:
                private |= own.private_blobs()
            return private
        result = self.result.state if self.result else None
        return files_of(result, *(own.graph for _, own in self.states))

    # Objections. Each text follows the site's name in a sentence.

    def objection_to_director(self, past: list[Moment]) -> str | None:
        """Why the site must do nothing in this run for a Director with this past, if it must."""
        if self.is_damaged:
            return (
                "cannot go on: its stored record of this run is damaged. Nothing was deleted. "
                "Restore its folder from a copy, or start a new run."
            )
        if self.settled:
            return f"has seen this run end for good, so {_OLD_DIRECTOR}"
        if not includes(past, self.told_at):
            return f"has had a task that this Director knows nothing of, so {_OLD_DIRECTOR}"
        return None

    def objection(self, task: Task, past: list[Moment], received: TaskId | None) -> str | None:
        """Why the site must not run this task, if it must not. The rest is as in `Orders`."""
        if objection := self.objection_to_director(past):
            return objection
        # A holding from storage format 1 has no `told_at`, but task ids betray most old copies too.
        if self.finished and (task.id < self.finished or task.id.round < self.finished.round):
            return f"has already finished round {self.finished.round}, so {_OLD_DIRECTOR}"
        if task.base and self.state_after(task.base) is None:
            return (
                f"lacks its own state from round {task.base.round}, and will not start afresh in "
                "the middle of a run. Restore its folder, or start a new run."
            )
        if received and (self.finished is None or self.finished < received):
            return (
                f"has no record of the result that it sent in round {received.round}, so "
                "its folder is an old copy, and it would draw the same random numbers again. "
                "Restore its latest folder, or start a new run."
            )
        return None

    # Changes. They are durable only once the holding has been committed.

    def note_told_of(self, task: TaskId, past: list[Moment]) -> None:
        """Remember the moment at which the site first heard of this task."""
        if past and self.told_of != task:
            self.told_of = task
            self.told_at = past[-1]

    def go_back_to(self, base: TaskId | None) -> OwnState | None:
        """Drop every state but that after `base`, and return that one. None means afresh."""
        self.states = [(after, own) for after, own in self.states if after == base]
        return self.state_after(base)

    def drop_state_after(self, task: TaskId) -> None:
        self.states = [(after, own) for after, own in self.states if after != task]

    def add_finished(self, task: Task, done: TaskDone) -> None:
        """Take in the state that a task has left behind, and record that its result is leaving."""
        self.states.append((task.id, done.own))
        self.seed = done.own.seed
        self.finished = task.id
        self.note_release(task.base, done.fingerprint)
        self.results_sent += 1
        self.bytes_sent += done.state.skeleton.size + sum(blob.size for blob in done.state.buffers)
        self.attributes_sent |= done.attributes

    def note_release(self, base: TaskId | None, fingerprint: str) -> None:
        """Only the first from a base is noted: it alone drew that base's own random numbers."""
        if self.released_from(base) is None:
            self.releases = [Release(base, fingerprint)]

    def hold(self, result: TaskResult, made_under: Safeguards) -> None:
        self.result = result
        self.made_under = made_under

    def settle(self, settlement: Settlement) -> None:
        """Drop all that only resuming needed, and keep the site's own results for its export.

        Those are the private attributes that the run changed, as of the last counted task. If the
        site lacks that state, its newest is better than none.
        """
        if self.state_after(settlement.base):
            self.go_back_to(settlement.base)
            self.lacks_last_state = False
        else:
            self.states = self.states[-1:]
            self.lacks_last_state = settlement.base is not None
        self.states = [(after, own) for after, own in self.states if own.changed]
        self.result = None
        self.releases = []
        self.seed = b""
        self.settled = True

    def emptied(self) -> "Holding":
        """What stays after the operator's `delete`: no data, but all that objections rest on."""
        # Nobody can tell what had left from a damaged holding, so every task must draw anew.
        releases = [Release(None, UNKNOWN_TASK)] if self.is_damaged else self.releases
        return Holding(
            self.run,
            self.owner,
            settled=self.settled,
            releases=releases,
            seed=self.seed,
            told_of=self.told_of,
            told_at=self.told_at,
            finished=self.finished,
            is_deleted=True,
        )
