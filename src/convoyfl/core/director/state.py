"""What the Director knows of a run. The journal holds all of it, so the fields are a format."""

from enum import Enum, auto

from msgspec import Struct

from convoyfl.errors import Failure
from convoyfl.protocol.jobs import Cursor
from convoyfl.protocol.messages import (
    Assignment,
    Blob,
    OwnState,
    Packed,
    Status,
    Task,
    TaskId,
    TaskResult,
    files_of,
)
from convoyfl.protocol.rules import Rules


class Phase(Enum):
    """Whom a round is waiting for. `rounds.py` has the theory."""

    COLLECTING = "collecting"  # the sites
    JOINING = "joining"  # the Aggregator


class Trigger(Enum):
    """What moves a round from one phase to another."""

    CLOSED = auto()
    JOIN_REFUSED = auto()
    RESUMED_SHORT = auto()  # with too few results to join


TRANSITIONS = {
    (Phase.COLLECTING, Trigger.CLOSED): Phase.JOINING,
    (Phase.COLLECTING, Trigger.RESUMED_SHORT): Phase.COLLECTING,
    (Phase.JOINING, Trigger.JOIN_REFUSED): Phase.COLLECTING,
    (Phase.JOINING, Trigger.RESUMED_SHORT): Phase.COLLECTING,
}


class Part(Struct, array_like=True):
    """One site's part in a round: what it is asked, and what has come of that."""

    task: TaskId
    result: TaskResult | None = None
    absent: Failure | None = None
    restarts: int = 0  # of the site's Envoy, during this task
    took: float = 0.0  # seconds from the round's opening to the result
    message: Packed | None = None  # for this site alone, in place of the round's broadcast

    @property
    def is_pending(self) -> bool:
        return self.result is None and self.absent is None


class Round(Struct):
    """A round, from its opening until its join has finished."""

    number: int
    required: list[str]  # the sites that the flow has said it cannot join without
    state: Packed  # the broadcast, stored once for all the parts that have no message of their own
    parts: dict[str, Part]
    phase: Phase = Phase.COLLECTING
    # The join needs every site, though the flow has not said so. Lost and slow sites are waited
    # for. After an error the round closes as usual, and it is the join that gives the reason.
    awaits_all: bool = False

    def move(self, trigger: Trigger) -> None:
        """Go to the next phase. A trigger that this phase has no row for is a bug, and raises."""
        self.phase = TRANSITIONS[self.phase, trigger]

    def results(self) -> dict[str, TaskResult]:
        return {site: part.result for site, part in self.parts.items() if part.result}

    def absences(self) -> dict[str, Failure]:
        return {site: part.absent for site, part in self.parts.items() if part.absent}

    def absence_summaries(self) -> dict[str, str]:
        return {site: failure.summary for site, failure in self.absences().items()}

    def messages(self) -> list[Packed]:
        """All that the round's sites are sent."""
        return [self.state, *(part.message for part in self.parts.values() if part.message)]


class Member(Struct, array_like=True):
    """A site over the whole run."""

    base: TaskId | None = None  # its last task that a join counted
    instance: str = ""  # of its Envoy, by which a restart is noticed
    errors_in_a_row: int = 0
    rests_until: int = 0  # the first round in which it is invited again
    last_error: Failure | None = None
    refusal: Failure | None = None  # it takes no part until the run is resumed
    # Each of these two keeps the history from telling the same thing again and again.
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
    site_code: str  # as in `Experiment`
    keep_steps: bool
    checkpoint: Packed  # the flow's attributes after the last aggregator step
    seed: Packed | None  # as in `Submission`
    members: dict[str, Member]  # also the sites that a resume has dropped
    status: Status = "queued"
    generation: int = 1  # one more for each resume
    token: str = ""  # of the latest resume
    joined: int = 0  # how many rounds
    cursor: Cursor = Cursor("start")
    left_out: list[str] = []  # attributes that the checkpoint does not hold
    own: OwnState | None = None  # the Aggregator's
    round: Round | None = None
    revise: bool = False  # the Aggregator's next job is to apply `updates`, and to run no step
    updates: list[Packed] = []
    tries: int = 0  # the retries that the present aggregator step has used
    restarts: int = 0  # of the Director, during the present aggregator step
    failure: Failure | None = None  # the one that ended the run
    # Site steps whose join has refused to run in an absence, each with the reason that it gave.
    refused_joins: dict[str, str] = {}

    @property
    def assignment(self) -> Assignment:
        return Assignment(self.id, self.generation, self.owner)

    @property
    def current_round(self) -> int:
        return self.round.number if self.round else self.joined

    @property
    def collecting(self) -> Round | None:
        """The round, if it is waiting for sites. Otherwise it is the Aggregator's turn."""
        return self.round if self.round and self.round.phase is Phase.COLLECTING else None

    def task_of(self, site: str) -> TaskId | None:
        """The task whose result the run is waiting for from this site."""
        part = self.round.parts.get(site) if self.round and self.status == "running" else None
        return part.task if part and part.is_pending else None

    def task_details(self, site: str) -> Task | None:
        """All that the site needs to carry out `task_of(site)`."""
        task = self.task_of(site)
        if task is None or self.round is None or self.cursor.step is None:
            return None
        message = self.round.parts[site].message or self.round.state
        base = self.members[site].base
        seed = None if base else self.seed
        return Task(task, self.cursor.step, self.cursor.filter, message, base, seed)

    def aggregator_files(self) -> dict[str, Blob]:
        """The files in the aggregator's folder that the run still needs."""
        if self.status == "completed":
            return files_of(self.checkpoint) | (self.own.private_blobs() if self.own else {})
        own = self.own.graph if self.own else None
        messages = self.round.messages() if self.round else []
        return files_of(self.checkpoint, self.seed, own, *messages, *self.updates)
