"""What the Director knows of a run, and the commands by which its core acts."""

from dataclasses import dataclass

from msgspec import Struct

from convoyfl.errors import Failure
from convoyfl.protocol.jobs import Advance, Cursor
from convoyfl.protocol.messages import (
    Assignment,
    Blob,
    Orders,
    OwnState,
    Packed,
    Status,
    TaskId,
    TaskResult,
    files_of,
)
from convoyfl.protocol.reports import Event
from convoyfl.protocol.rules import Rules


class Part(Struct, array_like=True):
    """One site's part in the open round. It is pending until it has a result or is absent."""

    task: TaskId
    result: TaskResult | None = None
    absent: Failure | None = None
    restarts: int = 0
    took: float = 0.0


class Round(Struct):
    number: int
    required: list[str]
    state: Packed
    parts: dict[str, Part]
    closed: bool = False
    # The join needs every site, though the flow has not said so. Lost and slow sites are waited
    # for. After an error the round closes as usual, and it is the join that gives the reason.
    awaits_all: bool = False

    def absences(self) -> dict[str, Failure]:
        return {site: part.absent for site, part in self.parts.items() if part.absent}


class Member(Struct, array_like=True):
    """A site over the whole run."""

    base: TaskId | None = None
    instance: str = ""
    errors_in_a_row: int = 0
    rests_until: int = 0  # the first round in which it is invited again
    last_error: Failure | None = None
    refusal: Failure | None = None
    reported_lost: bool = False
    reported_unfit: bool = False


class RunState(Struct):
    """All of this is in the journal before any command that follows from it is carried out."""

    id: str
    owner: str
    flow: str
    submitted: float
    sites: list[str]
    rules: Rules
    site_code: str
    keep_steps: bool
    checkpoint: Packed
    seed: Packed | None
    members: dict[str, Member]
    status: Status = "queued"
    generation: int = 1
    token: str = ""
    joined: int = 0
    cursor: Cursor = Cursor("start")
    left_out: list[str] = []
    own: OwnState | None = None
    round: Round | None = None
    revise: bool = False
    updates: list[Packed] = []
    tries: int = 0
    restarts: int = 0
    failure: Failure | None = None
    # Site steps whose join has refused to run in an absence, each with the reason that it gave.
    refused_joins: dict[str, str] = {}

    @property
    def assignment(self) -> Assignment:
        return Assignment(self.id, self.generation, self.owner)

    @property
    def current_round(self) -> int:
        return self.round.number if self.round else self.joined

    def aggregator_files(self) -> dict[str, Blob]:
        """The files in the aggregator's folder that the run still needs."""
        if self.status == "completed":
            return files_of(self.checkpoint) | (self.own.private_blobs() if self.own else {})
        own = self.own.graph if self.own else None
        broadcast = self.round.state if self.round else None
        return files_of(self.checkpoint, self.seed, own, broadcast, *self.updates)


@dataclass(slots=True)
class Save:
    run: RunState


@dataclass(slots=True)
class Record:
    """Log an event and, with `keep`, add it to the run's history."""

    run: str
    event: Event
    keep: bool = True


@dataclass(slots=True)
class Send:
    site: str
    orders: Orders


@dataclass(slots=True)
class Drive:
    """Give the run's Aggregator a job, starting the worker from `run.own` if there is none."""

    run: RunState
    job: Advance


@dataclass(slots=True)
class Dismiss:
    """End the run's Aggregator. Nothing more is heard from it."""

    run: RunState


Command = Save | Record | Send | Drive | Dismiss
