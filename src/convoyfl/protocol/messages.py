"""What nodes say to each other and keep in their journals, as MessagePack.

Decoding checks every field against these types, so a value that names a file is constrained here.

Of a type that a journal holds, the names of the fields are part of the storage format, and so is
their order if it is `array_like`. A field that is added to one goes last, and has a default.
"""

import hashlib
import re
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec
import xxhash
from msgspec import Meta, Struct

from convoyfl import limits
from convoyfl.errors import Failure
from convoyfl.protocol.rules import Rules

DIGEST = re.compile(r"^[0-9a-f]{32}\Z")

Digest = Annotated[str, Meta(pattern=DIGEST.pattern)]
RunId = Annotated[str, Meta(pattern=r"^[0-9a-z][0-9a-z-]{0,63}\Z")]
ModuleName = Annotated[str, Meta(pattern=r"^\w+(\.\w+)*\Z", max_length=250)]
# No part of a file's path leads elsewhere, as `..` or one of a node's own hidden folders would. Nor
# is it compiled code, which an import could pick up and an operator could not read.
_PART = r"(?!\.\.?(/|\Z)|\.[^/]*convoyfl)[^/\\\x00-\x1f\x7f]{1,255}"
_PATH = rf"({_PART}/)*{_PART}(?<!\.pyc)(?<!\.so)\Z"
InnerPath = Annotated[str, Meta(pattern=f"^{_PATH}", max_length=1000)]
NearbyPath = Annotated[str, Meta(pattern=rf"^(\.\./){{0,20}}{_PATH}", max_length=1000)]
Count = Annotated[int, Meta(ge=0)]
Percent = Annotated[int, Meta(ge=0, le=100)]
Status = Literal["queued", "running", "completed", "failed", "stopped"]

KERNEL = "notebook.ipynb"  # stands for the file of a module that was read from a running kernel
ENDED = ("completed", "failed", "stopped")

encode = msgspec.msgpack.Encoder().encode
new_hash = xxhash.xxh3_128


def heartbeat_period(lost_after: float) -> float:
    """The seconds between an Envoy's heartbeats: short enough that losing a few does no harm."""
    return min(lost_after / 10, 3.0)


# State


class Blob(Struct, array_like=True, frozen=True):
    """Bytes known by their hash: carried along if small, else in a file named `digest`."""

    digest: Digest
    size: Annotated[int, Meta(ge=0, le=limits.BLOB_BYTES)]
    data: bytes | None = None


class Packed(Struct, array_like=True, frozen=True):
    """An encoded graph of objects. Only workers and the user's process ever look inside."""

    skeleton: Blob
    buffers: list[Blob]

    def files(self) -> Iterator[Blob]:
        """The blobs that are not carried along."""
        return (blob for blob in (self.skeleton, *self.buffers) if blob.data is None)


def files_of(*states: Packed | None) -> dict[str, Blob]:
    """The files that these states need, each once, by digest."""
    return {blob.digest: blob for state in states if state for blob in state.files()}


class OwnState(Struct, frozen=True):
    """What a worker needs to go on where it was. It never leaves its node."""

    graph: Packed
    changed: list[str]  # the private attributes in `graph`
    private_files: list[Digest]  # the part of `graph` that holds them
    unsaved: dict[str, str]  # attribute -> why it is missing from `graph`
    import_path: list[str] = []  # where the operator's own classes in `graph` came from
    source: str = ""  # the hash of the code that saved it
    layout: int = 1  # the storage format in which `graph` is laid out
    seed: bytes = b""  # secret; behind all that was left to chance while the node was built
    build: str = ""  # names what the imports and the callable first built

    def private_blobs(self) -> dict[str, Blob]:
        files = files_of(self.graph).items()
        return {digest: blob for digest, blob in files if digest in self.private_files}


# Experiments


class Module(Struct, frozen=True):
    """One source file of a bundle."""

    name: ModuleName
    filename: str  # as tracebacks show it
    source: str
    is_package: bool = False
    cells: list[tuple[int, int]] = []  # of a notebook: each cell's number and its first line here

    def with_cells(self, text: str) -> str:
        """Rewrite `file", line 12` and `file:12` in the text, to name the cell and its own line."""

        def in_cell(match: re.Match[str]) -> str:
            quote = match[1] or ""
            line = int(match[2])
            begun = (each for each in self.cells if each[1] <= line)
            cell, first_line = max(begun, default=(0, 1))
            return f"{self.filename}{quote}, cell {cell}, line {line - first_line + 1}"

        return re.sub(re.escape(self.filename) + r'(?:("), line |:)(\d+)', in_cell, text)


class File(Struct, frozen=True):
    """One of the files that `files=` names."""

    path: InnerPath  # in the steps' working folder
    beside: list[NearbyPath]  # from the folder of the modules, which a node nests to allow for `..`
    data: bytes


class Bundle(Struct, frozen=True):
    """The code of a run."""

    modules: list[Module]
    main: ModuleName
    flow_class: str
    imports: list[ModuleName] = []  # installed modules that the source or the state names
    needs: dict[ModuleName, str] = {}  # packages that the source must import -> what to install
    requirements: list[str] = []
    trusted_types: list[str] = []  # here, under the hash, since state can make a node call them
    values: dict[str, str] = {}  # "module:name" -> a literal, set from outside the top level
    numbers: dict[str, str] = {}  # "module:name" -> what the top level computed for the user
    files: list[File] = []
    generators: dict[str, str] = {}  # "module:name" -> a random generator's state after the import

    @property
    def source_hash(self) -> str:
        """Names the code for approval and the audit trail, so it must resist forgery.

        Stored approvals are found by it, so a field that format 1 lacks counts only if it is used.
        """
        fields = msgspec.structs.asdict(self)
        fields["numbers"] = {}
        # A kernel numbers a cell anew each time that it runs, and the code is the same.
        fields["modules"] = [
            msgspec.structs.replace(each, cells=[]) if each.filename == KERNEL else each
            for each in self.modules
        ]
        for name in ("files", "generators"):
            if not fields[name]:
                del fields[name]
        return hashlib.sha256(encode(fields)).hexdigest()

    def with_cells(self, text: str) -> str:
        """Turn a traceback's line numbers in a notebook's joined cells into cell and line."""
        for module in self.modules:
            if module.cells:
                text = module.with_cells(text)
        return text


class TypeRule(Struct, frozen=True):
    """Which types may leave a node, by `owner`'s data policy."""

    owner: str
    allowed: list[str] | None = None
    prohibited: list[str] | None = None


class Experiment(Struct, frozen=True):
    """All that a generation of a run executes, and under which rules."""

    bundle: Bundle
    sites: list[str]
    rules: Rules
    site_code: str  # a hash of the bundle less its aggregator steps
    type_rule: TypeRule | None = None
    keep_steps: bool = False  # the flow's `checkpoint=`
    underscored: list[str] | None = None  # the underscore attributes that site steps name
    positional: list[str] = []  # the site steps that may lead to a join that goes by position
    # The user's Python and NumPy. Not in the bundle, whose hash must not change with them.
    versions: dict[str, str] = {}


class Submission(Struct, frozen=True):
    """A user's request for a new run. The user's process draws the id, so it can ask twice."""

    run: RunId
    experiment: Experiment
    state: Packed
    seed: Packed | None  # the underscore attributes that a site's first copy starts with


class Resumption(Struct, frozen=True):
    """A user's request that a failed or stopped run go on, perhaps with changes."""

    run: RunId
    token: str  # makes a repeated request harmless
    experiment: Experiment | None = None  # in place of the stored one
    update: Packed | None = None  # attributes to set on the flow
    redo: bool = False  # drops the results of the unfinished round
    seeded: list[str] = []  # what a new run of this flow object would give its sites at the start


# Tasks


class TaskId(Struct, array_like=True, frozen=True, order=True):
    """Names one try at a task, at any site. A result with any other id is ignored."""

    run: RunId
    generation: int
    round: int
    attempt: int


class Filter(Struct, array_like=True, frozen=True):
    """The `include=` or `exclude=` of a transition."""

    include: list[str] | None = None
    exclude: list[str] | None = None


class Task(Struct, array_like=True, frozen=True):
    """One site's work in a round: to run from `step` to the next join, on `state`."""

    id: TaskId
    step: str
    filter: Filter
    state: Packed
    base: TaskId | None  # the site's last task that a join counted
    seed: Packed | None  # as in `Submission`, and only while there is no base

    def files(self) -> dict[str, Blob]:
        return files_of(self.state, self.seed)


class Metric(Struct, array_like=True, frozen=True):
    """One number that a step gave to `log_metrics`."""

    step: str
    name: str
    value: float
    opens_call: bool = False  # the first of one `log_metrics` call


class TaskResult(Struct, array_like=True, frozen=True, tag=1):
    """A site's state and the join that it names, or else a failure."""

    task: TaskId
    state: Packed | None = None
    join: str = ""
    metrics: Annotated[list[Metric], Meta(max_length=limits.METRICS_PER_TASK)] = []
    seconds: float = 0.0
    failure: Failure | None = None
    retry: bool = False  # whether the failure is of a kind that is tried again


class Output(Struct, array_like=True, frozen=True, tag=2):
    """What a site's steps printed, if it shares that, or a notice from its worker."""

    run: RunId
    kind: Literal["output", "notice"]
    text: str


class Assignment(Struct, array_like=True, frozen=True):
    """The run that has reserved a site. Each generation needs the site's consent anew."""

    run: RunId
    generation: int
    owner: str


class Consent(Struct, array_like=True, frozen=True):
    """A site's answer to an assignment."""

    assignment: Assignment
    answer: Literal["willing", "deciding", "refused"]
    reason: str = ""  # beside "willing": why its tasks are bound to fail


class Moment(Struct, array_like=True, frozen=True):
    """A point in a run's history at the Director. See `core/past.py`."""

    life: int  # drawn at each start of the Director
    saves: int  # how often the run has been saved in that life


class Settlement(Struct, array_like=True, frozen=True):
    """A run is over for good, so a site may drop what only resuming needed."""

    run: RunId
    base: TaskId | None  # the site's last task that a join counted
    past: list[Moment] = []  # as in `Orders`


class Load(Struct, array_like=True, frozen=True):
    """How busy a site's machine is, in percent."""

    cpu: Percent
    memory: Percent


class Heartbeat(Struct, array_like=True, frozen=True):
    """What an Envoy is doing. The Director answers each with `Orders`."""

    instance: str  # new at each start of the Envoy
    number: Count  # rises with each heartbeat of an instance
    consent: Consent | None = None
    task: TaskId | None = None  # the one whose details it has
    finished: bool = False  # it holds that task's result
    busy: bool = False
    unsettled: list[RunId] = []  # the runs that it holds, while it may have missed a settlement
    load: Load | None = None  # only every few seconds


class Orders(Struct, array_like=True, frozen=True):
    """All that an Envoy should be doing now, so any one of these makes up for all before it."""

    lost_after: float
    # The newest heartbeat heard, and a count of the orders sent to the site. The count starts again
    # with the Director, but then the heartbeat is newer, so later orders always compare greater.
    serial: tuple[int, int]
    assignment: Assignment | None = None
    task: TaskId | None = None
    details: Task | None = None  # left out once the Envoy has shown that it knows the task
    resend: bool = False  # the Envoy has finished the task, and the Director lacks the result
    settled: list[Settlement] = []
    answer: bool = False  # asks for a heartbeat at once
    past: list[Moment] = []  # of the assignment's run: the last moment of each life
    received: TaskId | None = None  # the site's last result, if no join has counted it

    @property
    def time_to_quit(self) -> bool:
        return self.assignment is None


# Transfers


class Fetch(Struct, frozen=True):
    """Opens a site's download of files that its task names."""

    task: TaskId
    wanted: list[tuple[Digest, Count]]  # each with the bytes already held
    chunk: Annotated[int, Meta(ge=limits.KIB, le=limits.MIB)]
    suspect: bool = False  # the last try failed its checksum, so check the files first


class Offer(Struct, frozen=True):
    """Opens an upload: by a site for `task`, or by a user for `run`."""

    run: RunId
    task: TaskId | None
    blobs: list[Blob]


class Wanted(Struct, frozen=True):
    """The Director's answer to an `Offer`: what it lacks, with the bytes that it has of each."""

    wanted: list[tuple[Digest, Count]]
    allowed: Count  # how many bytes may be sent before the Director allows more


# Small calls


class Certificate(Struct, frozen=True):
    """A signing request on its way to the Director, or the certificate on its way back."""

    pem: bytes


class Clock(Struct, frozen=True):
    """The Director's time, in seconds since the epoch."""

    time: float


class Empty(Struct, frozen=True):
    """A request or a reply that has nothing to say."""
