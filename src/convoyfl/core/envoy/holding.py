"""What a site keeps of a run, and what it will not do with that on any Director's word."""

from msgspec import Struct

from convoyfl.core.past import includes
from convoyfl.protocol.messages import (
    Blob,
    Moment,
    Orders,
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
        if result.state:
            return self.types in (None, made_under.types)
        return made_under.safe_errors or not self.safe_errors


class Release(Struct, frozen=True, array_like=True):
    """The first result that left the site from one base, counted or not.

    Its random numbers are spent. Any other task from that base must draw new ones, or the
    difference of the two results would cancel the noise that protects them.
    """

    base: TaskId | None
    fingerprint: str


class Holding(Struct):
    """What a site keeps of a run."""

    run: str
    owner: str
    states: list[tuple[TaskId, OwnState]] = []  # after the base task, and after any since
    result: TaskResult | None = None
    settled: bool = False
    results_sent: int = 0
    bytes_sent: int = 0
    attributes_sent: dict[str, str] = {}
    made_under: Safeguards | None = None  # of `result`
    releases: list[Release] = []  # from the bases that the site still holds
    seed: bytes = b""  # as in `OwnState`; it outlives the states that no join counted
    told_of: TaskId | None = None  # the latest task that the site took on
    told_at: Moment | None = None  # when it first heard of that
    finished: TaskId | None = None  # the latest task that made a result
    lacks_last_state: bool = False  # at the settlement, so `states` is not the run's outcome
    is_deleted: bool = False  # by the operator
    is_damaged: bool = False  # this only stands in for the journal's row, and is never stored

    def released_from(self, base: TaskId | None) -> str | None:
        return next((each.fingerprint for each in self.releases if each.base == base), None)

    def files(self) -> dict[str, Blob]:
        if self.settled:
            return {d: blob for _, own in self.states for d, blob in own.private_blobs().items()}
        result = self.result.state if self.result else None
        return files_of(result, *(own.graph for _, own in self.states))

    def objection_to_director(self, past: list[Moment]) -> str | None:
        """Why the site does nothing in this run for a Director with this past, if there is cause.

        The text follows the site's name.
        """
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

    def objection(self, task: Task, orders: Orders) -> str | None:
        """The same for a task, given the latest orders."""
        if objection := self.objection_to_director(orders.past):
            return objection
        # A task from before the journal's migration has no moment, but its id tells most.
        if self.finished and (task.id < self.finished or task.id.round < self.finished.round):
            return f"has already finished round {self.finished.round}, so {_OLD_DIRECTOR}"
        if task.base and all(task.base != after for after, _ in self.states):
            return (
                f"lacks its own state from round {task.base.round}, and will not start afresh in "
                "the middle of a run. Restore its folder, or start a new run."
            )
        if orders.received and (self.finished is None or self.finished < orders.received):
            return (
                f"has no record of the result that it sent in round {orders.received.round}, so "
                "its folder is an old copy, and it would draw the same random numbers again. "
                "Restore its latest folder, or start a new run."
            )
        return None

    def settle(self, settlement: Settlement) -> None:
        """Keep only the site's own results."""
        counted = [each for each in self.states if each[0] == settlement.base]
        self.lacks_last_state = settlement.base is not None and not counted
        self.states = [each for each in counted or self.states[-1:] if each[1].changed]
        self.result = None
        self.releases = []
        self.seed = b""
        self.settled = True

    def emptied(self) -> "Holding":
        """What stays after the operator's `delete`: no data, but all that objections rest on."""
        return Holding(
            self.run,
            self.owner,
            settled=self.settled,
            releases=[Release(None, UNKNOWN_TASK)] if self.is_damaged else self.releases,
            seed=self.seed,
            told_of=self.told_of,
            told_at=self.told_at,
            finished=self.finished,
            is_deleted=True,
        )
