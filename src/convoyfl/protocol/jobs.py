"""What a supervisor and its worker say to each other, and the memory that they share.

| job       | sent to        | reply      |
| --------- | -------------- | ---------- |
| `Setup`   | either, first  | `Ready`    |
| `Advance` | an Aggregator  | `StepDone` |
| `Work`    | a Collaborator | `TaskDone` |

Any job may get `Failed` instead, which is the worker's last reply.
"""

import struct
from pathlib import Path
from typing import Any

from msgspec import Struct

from convoyfl.errors import Failure, Kind
from convoyfl.protocol.messages import (
    Blob,
    Experiment,
    Filter,
    Metric,
    OwnState,
    Packed,
    Task,
    TypeRule,
    encode,
    files_of,
    new_hash,
)

FRAME = struct.Struct("!Q")  # the length before each message

# The shared page. A crashed or frozen worker cannot send a message, but this stays readable.
PULSE_BYTES = 4096
BEAT = struct.Struct("QQQ")  # the count of heartbeats, the process id, the heartbeat's thread id
STEP = struct.Struct("Q200p")  # the count of steps begun, and the one running; follows BEAT

SENT_FILES = "sent-files"  # a worker's note on the flow's `files=`; see `put_in_place`
FIRST_FILES = "first-files"  # a worker's note on its data, beside its folder of blobs


def site_folder(blobs: Path, site: str) -> Path:
    """Where a site's results lie, given the aggregator's folder. No site can touch another's."""
    return blobs.parent / f"site-{new_hash(site.encode()).hexdigest()[:16]}"


class PrivateSource(Struct, frozen=True):
    """Where a node's private attributes come from, as its operator configured it."""

    import_path: list[str] = []
    mapping: str | None = None  # the dotted path of a dict
    function: str | None = None  # the dotted path of a callable
    arguments: dict[str, Any] = {}
    pickled: str | None = None  # a file in which `testing.Federation` left a participant


class Setup(Struct, tag=True):
    """The first message: load the flow, and become the node that `own` describes."""

    run: str
    site: str | None  # None at the aggregator
    experiment: Experiment
    blobs: str
    private: PrivateSource
    own: OwnState | None
    safe_errors: bool = False
    site_rule: TypeRule | None = None
    seed: bytes = b""  # of an earlier worker in this run, for when none of its states counted
    # The operator lets `own` go on with other data than it had: that of the build with this name,
    # or, if the name is empty, whatever this worker finds.
    accepted_build: str | None = None


class Cursor(Struct, frozen=True):
    """Where the flow goes next: to an aggregator step, to the sites, or (no step) nowhere."""

    step: str | None
    foreach: str | None = None
    filter: Filter = Filter()
    withheld: list[str] = []
    require: list[str] | str | None = None
    made_by: str = ""  # the step that fanned out, in which a resume looks for a new `require=`


class SiteInput(Struct, array_like=True):
    """One site's result, with the step that its flow chose to go on to."""

    site: str
    join: str
    state: Packed


class Advance(Struct, tag=True):
    """Run one aggregator step: a join if there are `inputs`.

    With `revise`, run none, but apply `updates` and hand the state over again.
    """

    cursor: Cursor
    initial: Packed | None = None
    inputs: list[SiteInput] | None = None
    absent: dict[str, Failure] = {}
    revise: bool = False
    updates: list[Packed] = []


class Work(Struct, tag=True):
    """Run a site's steps for one task, up to the join."""

    task: Task
    # The fingerprint of the first task whose result left the site from this same saved state. Any
    # other task must not draw the same random numbers.
    released: str | None = None


class Ready(Struct, tag=True):
    """The flow is loaded and the node's own state restored. `notices` are for the run's owner."""

    notices: list[str]
    build: str  # as in `OwnState`


class FanOut(Struct):
    """A round to open: the sites, those that it cannot do without, and the state to send them."""

    sites: list[str]
    required: list[str]
    state: Packed
    awaits_all: bool = False  # with no `require=`: the join goes by position


class StepDone(Struct, tag=True):
    """An aggregator step has run, or with no `step`, the state was only revised.

    `left_out` names the underscore attributes that cannot travel, which the checkpoint lacks.
    """

    step: str | None
    cursor: Cursor
    checkpoint: Packed
    left_out: list[str]
    own: OwnState
    fan_out: FanOut | None = None
    metrics: list[Metric] = []
    notices: list[str] = []

    def files(self) -> dict[str, Blob]:
        broadcast = self.fan_out.state if self.fan_out else None
        return files_of(self.checkpoint, self.own.graph, broadcast)


class TaskDone(Struct, tag=True):
    """A site's steps have run. `state` is what they hand on, and `own` stays at the site."""

    join: str
    state: Packed
    own: OwnState
    metrics: list[Metric]
    seconds: float
    attributes: dict[str, str]  # what is handed on, with its type, for the site's own record
    notices: list[str] = []
    fingerprint: str = ""  # the same for tasks with the same code, data and input

    def files(self) -> dict[str, Blob]:
        return files_of(self.state, self.own.graph)


class Failed(Struct, tag=True):
    """The end of a worker, told by itself or by its supervisor."""

    kind: Kind
    step: str | None
    text: str
    retry: bool = False
    full_text: str | None = None  # stays at the site
    origin: str | None = None  # the site whose result the aggregator could not load
    needs_absent_sites: bool = False  # the join was not shown to be safe without them


Job = Setup | Advance | Work
Reply = Ready | StepDone | TaskDone | Failed


def framed(message: Job | Reply) -> bytes:
    """The message as it goes over the socket."""
    body = encode(message)
    return FRAME.pack(len(body)) + body
