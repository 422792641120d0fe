"""What users ask the Director, and what it tells them of runs and sites."""

from typing import Literal

from msgspec import Struct

from convoyfl.errors import Failure
from convoyfl.protocol.events import HistoryEvent
from convoyfl.protocol.messages import Bundle, Load, OwnState, Packed, Status
from convoyfl.text import duration, listing, table


class Wait(Struct, frozen=True):
    """Something that a run is waiting for: who, why, for how long so far, and how much longer.

    Times are in seconds. `left` is None where there is no deadline.
    """

    names: list[str]
    reason: str
    waited: float
    left: float | None

    @property
    def sentence(self) -> str:
        deadline = "no deadline" if self.left is None else f"{duration(max(self.left, 0))} left"
        waited = f"{duration(self.waited)} so far"
        return f"waiting for {listing(self.names)} ({self.reason}): {waited}, {deadline}"


class RunInfo(Struct, frozen=True):
    """Where a run stood at one moment. `Run.info()` gives a fresh one at each call."""

    id: str
    flow: str  # the name of its class
    owner: str
    status: Status
    generation: int  # 1, and one more for each resume
    round: int  # how many have been joined
    sites: list[str]
    submitted: float  # in seconds since the epoch
    failure: Failure | None = None  # the one that ended it
    open_round: int | None = None  # the round that has begun and is not yet joined
    reported: list[str] = []  # in the open round
    absent: dict[str, str] = {}  # from the open round, each with the reason
    waits: list[Wait] = []
    next_step: str | None = None  # where a resume would go on


class RunQuery(Struct, frozen=True):
    """Names a run. Each call reads only the other fields that it needs."""

    run: str
    after: int = 0  # the number of the last event that the caller has
    kinds: list[str] | None = None  # of the events that it wants; None for all
    site: str = ""  # the one to skip


class Progress(Struct, frozen=True):
    """A run as it stands, with one page of the events that a `RunQuery` asked for."""

    run: RunInfo
    events: list[HistoryEvent]
    more: bool  # whether further pages are ready


class FlowState(Struct, frozen=True):
    """Opens the reply of `get_flow_state`; the bytes of the state's files follow."""

    run: RunInfo
    state: Packed
    main: str  # the module that defines the flow
    modules: list[str]  # all that were shipped with the run
    left_out: list[str]  # attributes of the flow that `state` does not hold


class OwnResults(Struct, frozen=True):
    """Opens the reply of `get_results`; the bytes of the state's files follow, then `files`."""

    bundle: Bundle
    own: OwnState | None
    files: list[tuple[str, int]]  # what the aggregator's steps wrote: path and size


class EnvoyInfo(Struct, frozen=True):
    """A site, as the Director sees it."""

    name: str
    state: Literal["waiting", "running", "offline"]
    last_heard: float | None  # seconds ago
    version: str
    run: str | None  # the run that has reserved it, if the caller may see that run
    load: Load | None


class FederationInfo(Struct, frozen=True):
    """The Director and every enrolled site."""

    director: Literal["waiting", "running"]
    envoys: list[EnvoyInfo]

    def table(self) -> str:
        rows = []
        for envoy in self.envoys:
            heard = envoy.last_heard and f"{duration(envoy.last_heard)} ago"
            rows.append((envoy.name, envoy.state, heard, envoy.version or None, envoy.run))
        return table(["NAME", "STATE", "LAST HEARD", "VERSION", "RUN"], rows)
