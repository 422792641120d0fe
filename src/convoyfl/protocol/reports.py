"""What users ask the Director, and what it tells them of runs and sites."""

from typing import Any, Literal

from msgspec import Struct

from convoyfl.errors import Failure
from convoyfl.protocol.messages import ENDED, Bundle, Load, Metric, OwnState, Packed, Status
from convoyfl.text import duration, listing, table

EVENT_KINDS = (
    *("submitted", "resumed", "started", "round_opened", "round_joined"),
    *("output", "metrics", "step", "notice", "failure", *ENDED),
)


class Event(Struct, frozen=True, omit_defaults=True):
    """One entry of a run's history."""

    kind: str
    round: int
    text: str = ""
    site: str | None = None
    failure: Failure | None = None
    data: dict[str, Any] = {}
    number: int = 0
    time: float = 0.0

    @property
    def sentence(self) -> str:
        """What happened, for a log or a terminal, which add the round and the site."""
        if self.failure:
            return self.failure.summary + (f" ({self.text})" if self.text else "")
        if self.kind in ("notice", "output"):
            return self.text
        if self.kind == "round_joined":
            reported, absent = len(self.data["reported"]), self.data["absent"]
            missing = f"; absent: {listing(absent)}" if absent else ""
            return f"joined {reported} of {reported + len(absent)} sites{missing}"
        if self.kind == "metrics":
            return ", ".join(f"{name}={value:.6g}" for _, name, value in self.data["values"][-10:])
        source = f" (source {self.data['source'][:12]})" if "source" in self.data else ""
        return f"{self.kind.replace('_', ' ')} {self.text}".strip() + source


def metrics_data(metrics: list[Metric]) -> dict[str, Any]:
    """The `data` of a "metrics" event."""
    return {
        "values": [(each.step, each.name, each.value) for each in metrics],
        "calls": [index for index, each in enumerate(metrics) if each.opens_call],
    }


class Wait(Struct, frozen=True):
    """Something that a run is waiting for. `left` is None where there is no deadline."""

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
    id: str
    flow: str
    owner: str
    status: Status
    generation: int
    round: int
    sites: list[str]
    submitted: float
    failure: Failure | None = None
    open_round: int | None = None
    reported: list[str] = []
    absent: dict[str, str] = {}
    waits: list[Wait] = []
    next_step: str | None = None  # where a resume would go on


class Progress(Struct, frozen=True):
    run: RunInfo
    events: list[Event]
    more: bool


class RunQuery(Struct, frozen=True):
    run: str
    after: int = 0
    kinds: list[str] | None = None
    site: str = ""


class FlowState(Struct, frozen=True):
    """Opens the reply of `get_flow_state`; the bytes of the state's files follow."""

    run: RunInfo
    state: Packed
    main: str
    modules: list[str]
    left_out: list[str]


class OwnResults(Struct, frozen=True):
    """Opens the reply of `get_results`; the bytes of the state's files follow, then `files`."""

    bundle: Bundle
    own: OwnState | None
    files: list[tuple[str, int]]  # what the aggregator's steps wrote: path and size


class EnvoyInfo(Struct, frozen=True):
    name: str
    state: Literal["waiting", "running", "offline"]
    last_heard: float | None  # seconds ago
    version: str
    run: str | None
    load: Load | None = None


class FederationInfo(Struct, frozen=True):
    director: Literal["waiting", "running"]
    envoys: list[EnvoyInfo]

    def table(self) -> str:
        rows = (
            (
                e.name,
                e.state,
                e.last_heard and f"{duration(e.last_heard)} ago",
                e.version or None,
                e.run,
            )
            for e in self.envoys
        )
        return table(["NAME", "STATE", "LAST HEARD", "VERSION", "RUN"], rows)
