"""The entries of a run's history, with a class for each kind.

Code in this package branches on an event's class and fields, never on its wording, which is free
to improve. Users see the same events through `kind`, `text` and `data`.

An event is stored and sent as a map in which `kind` names its class. The kinds and the names of
the fields are part of the storage format.
"""

from typing import Any, get_args

from msgspec import Struct, field, msgpack

from convoyfl.errors import Failure
from convoyfl.protocol.messages import Metric, Packed, encode
from convoyfl.text import listing


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind"):
    """One entry of a run's history.

    `number` counts a run's events from 1, and `time` is in seconds since the epoch. `round` is 0
    before the first round. `site` is a site's name, "aggregator", or None for the run as a whole.

        for event in run.events():
            if event.kind == "round_joined":
                print(event.round, list(event.data["absent"]))
    """

    round: int
    text: str = ""
    site: str | None = None
    failure: Failure | None = None
    number: int = 0
    time: float = 0.0

    @property
    def kind(self) -> str:
        """What sort of event this is, such as "round_joined"."""
        return str(self.__struct_config__.tag)

    @property
    def data(self) -> dict[str, Any]:
        """What only this kind of event has, as plain values."""
        return {}

    @property
    def sentence(self) -> str:
        """What happened, for a log or a terminal, which add the round and the site."""
        return f"{self.kind.replace('_', ' ')} {self.text}".strip()


# The run as a whole


class Source(Struct, frozen=True):
    hash: str = field(name="source")  # as `Bundle.source_hash` gives it


class Queued(Event, frozen=True):
    """The run has entered the queue, to run this source."""

    source: Source | None = field(default=None, name="data")

    @property
    def data(self) -> dict[str, Any]:
        return {"source": self.source.hash} if self.source else {}

    @property
    def sentence(self) -> str:
        return super().sentence + (f" (source {self.source.hash[:12]})" if self.source else "")


class Submitted(Queued, frozen=True, tag="submitted"):
    """A user has submitted the run. `text` says who."""


class Resumed(Queued, frozen=True, tag="resumed"):
    """A user has resumed the run. It has a `text` only if there is something to point out."""


class Started(Event, frozen=True, tag="started"):
    """The run has the sites that it needs, after it was submitted or resumed."""


class Ended(Event, frozen=True):
    """The run is over. Its `kind` is the run's status."""


class RunCompleted(Ended, frozen=True, tag="completed"):
    """The flow has reached its end."""


class RunFailed(Ended, frozen=True, tag="failed"):
    """A failure has ended the run."""


class RunStopped(Ended, frozen=True, tag="stopped"):
    """A user has stopped the run."""


# Rounds


class RoundOpened(Event, frozen=True, tag="round_opened"):
    """Sites have been given their tasks. A round that asks again has more than one of these."""


class SiteReported(Event, frozen=True, tag="reported"):
    """A site's result has been accepted. This goes to the log, and not into the history."""


class Timing(Struct, array_like=True, frozen=True):
    """How long a site took in a round, in seconds."""

    took: float  # from the round's opening to the result's arrival
    computed: float  # the part spent in its steps; the site's own word, so perhaps even NaN


class Attendance(Struct, frozen=True):
    reported: dict[str, Timing | None]  # a local run times nothing
    absent: dict[str, str]  # each with the summary of its failure


class RoundJoined(Event, frozen=True, tag="round_joined"):
    """The join has finished, and so the round counts."""

    attendance: Attendance = field(name="data")

    @property
    def data(self) -> dict[str, Any]:
        reported = {
            site: [timing.took, timing.computed] if timing else ()
            for site, timing in self.attendance.reported.items()
        }
        return {"reported": reported, "absent": self.attendance.absent}

    @property
    def sentence(self) -> str:
        reported = len(self.attendance.reported)
        absent = self.attendance.absent
        missing = f"; absent: {listing(absent)}" if absent else ""
        return f"joined {reported} of {reported + len(absent)} sites{missing}"


# What steps leave behind


class Printed(Event, frozen=True, tag="output"):
    """What the steps at `site` printed."""

    @property
    def sentence(self) -> str:
        return self.text


class Logged(Struct, frozen=True, omit_defaults=True):
    """The numbers that an aggregator step or a site's task gave to `log_metrics`."""

    values: list[tuple[str, str, float]]  # step, name and value
    calls: list[int] | None = None  # where in `values` each call begins; format 1 may lack them

    @classmethod
    def of(cls, metrics: list[Metric]) -> "Logged":
        return cls(
            [(each.step, each.name, each.value) for each in metrics],
            [index for index, each in enumerate(metrics) if each.opens_call],
        )


class MetricsLogged(Event, frozen=True, tag="metrics"):
    """Steps at `site` have called `log_metrics`."""

    logged: Logged = field(name="data")

    @property
    def data(self) -> dict[str, Any]:
        values = [list(each) for each in self.logged.values]
        if self.logged.calls is None:
            return {"values": values}
        return {"values": values, "calls": self.logged.calls}

    @property
    def sentence(self) -> str:
        return ", ".join(f"{name}={value:.6g}" for _, name, value in self.logged.values[-10:])


class KeptState(Struct, frozen=True):
    """Names the state that a step handed on. Only a reader who asks for the state decodes it."""

    encoded: bytes = field(name="state")

    @classmethod
    def of(cls, state: Packed | None) -> "KeptState":
        return cls(encode(state))

    def packed(self) -> Packed:
        return msgpack.decode(self.encoded, type=Packed)


class StepKept(Event, frozen=True, tag="step"):
    """With `checkpoint=True`, the step named by `text` has finished, and its state is kept."""

    state: KeptState | None = field(default=None, name="data")  # a local run keeps it elsewhere

    @property
    def data(self) -> dict[str, Any]:
        return {"state": self.state.encoded} if self.state else {}


# Trouble


class Notice(Event, frozen=True, tag="notice"):
    """Something that the user should know, though nothing has failed."""

    @property
    def sentence(self) -> str:
        return self.text


class FailureNoted(Event, frozen=True, kw_only=True, tag="failure"):
    """Something has failed, and the run may well survive it. `text` says what follows from it."""

    failure: Failure
    is_retried: bool = False

    @property
    def sentence(self) -> str:
        return self.failure.summary + (f" ({self.text})" if self.text else "")


# What a history can hold, and so the type by which one is decoded.
HistoryEvent = (
    Submitted
    | Resumed
    | Started
    | RoundOpened
    | RoundJoined
    | Printed
    | MetricsLogged
    | StepKept
    | Notice
    | FailureNoted
    | RunCompleted
    | RunFailed
    | RunStopped
)


def kinds_of(*classes: type[Event]) -> list[str]:
    """The `kind` of each class, which is how a history is asked for events of that class."""
    return [str(each.__struct_config__.tag) for each in classes]


EVENT_KINDS = kinds_of(*get_args(HistoryEvent))
