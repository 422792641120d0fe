"""A run's events, folded one at a time into what the pages show.

Numbers lie in arrays, so that many rounds take little room and a range of them is summed at once.
"""

from array import array
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from convoyfl.errors import AGGREGATOR, Failure
from convoyfl.protocol import events
from convoyfl.text import bounded, without_colours

# The kinds of event that the pages have a use for.
KINDS = [kind for kind in events.EVENT_KINDS if kind not in events.kinds_of(events.StepKept)]
LOG_LINES = 300
OWN_CURVES = 7  # with more sites than this, they share one curve
ALL_SITES = "all sites (mean)"

_LARGEST = 1e200  # beyond it, the sums and spans of a chart could overflow


def _floats() -> "array[float]":
    return array("d")


@dataclass(frozen=True)
class Split:
    """Where a site's time went, in seconds."""

    compute: float
    transfer: float
    waiting: float

    @property
    def total(self) -> float:
        return self.compute + self.transfer + self.waiting


class Times:
    """A `Split` for each joined round. A round without a result counts for nothing."""

    def __init__(self) -> None:
        self._columns = [_floats() for _ in range(4)]  # the three of a split, and a count
        self._sums = [0.0] * 4

    def put(self, round_: int, *seconds: float) -> None:
        """Add a round's compute, transfer and waiting. Rounds must come in order."""
        for index, (column, value) in enumerate(zip(self._columns, (*seconds, 1), strict=True)):
            column.extend([0.0] * (round_ - 1 - len(column)))  # for the rounds that were missed
            column.append(value)
            self._sums[index] += value

    def mean(self, rounds: range | None = None) -> Split | None:
        """Over these rounds, or over all. None if there was no result in any of them."""
        if rounds is None:
            *sums, count = self._sums
        else:
            chosen = slice(rounds.start - 1, rounds.stop - 1)
            *sums, count = (sum(column[chosen]) for column in self._columns)
        return Split(*(each / count for each in sums)) if count else None


@dataclass
class SiteRecord:
    """How one site has fared. `absences` and `retries` are by round."""

    times: Times = field(default_factory=Times)
    absences: dict[int, str] = field(default_factory=dict)
    retries: Counter[int] = field(default_factory=Counter)
    came_last: int = 0  # in how many rounds


class Curve:
    """What was logged under one name: for each round, its count, sum, least and greatest."""

    def __init__(self) -> None:
        self.rounds = _floats()
        self.counts = _floats()
        self.sums = _floats()
        self.lows = _floats()
        self.highs = _floats()

    def add(self, round_: int, value: float) -> None:
        if self.rounds and self.rounds[-1] == round_:
            self.counts[-1] += 1
            self.sums[-1] += value
            self.lows[-1] = min(self.lows[-1], value)
            self.highs[-1] = max(self.highs[-1], value)
        else:
            self.rounds.append(round_)
            self.counts.append(1)
            for column in self.sums, self.lows, self.highs:
                column.append(value)


@dataclass
class Trouble:
    """One failure, and every round in which it came again in the same words."""

    number: int
    failure: Failure
    note: str
    rounds: list[int]


@dataclass(frozen=True)
class Line:
    """One line of the log."""

    time: float
    origin: str
    text: str
    is_output: bool


class History:
    """All that the pages show of a run's past. Give `add` each event once, in order."""

    def __init__(self, site_count: int) -> None:
        self.last_event = 0
        self.ended: float | None = None
        self.sites: dict[str, SiteRecord] = defaultdict(SiteRecord)
        self.rounds = Times()  # of the mean site
        self.last_to_report: list[str] = []  # of each round
        # By the metric's name, and then by who logged it.
        self.curves: dict[str, dict[str, Curve]] = defaultdict(lambda: defaultdict(Curve))
        self.undrawable: Counter[str] = Counter()  # for each name, values such as NaN
        self.troubles: dict[tuple[object, ...], Trouble] = {}  # the latest last
        self.failure_count = 0
        self.log: deque[Line] = deque(maxlen=LOG_LINES)
        self.line_count = 0
        self._share_curves = site_count > OWN_CURVES
        self._opened = 0.0  # when the present round began

    def add(self, event: events.Event) -> None:
        self.last_event = event.number
        match event:
            case events.RoundOpened():
                self._opened = event.time
            case events.RoundJoined():
                self._joined(event)
            case events.MetricsLogged():
                self._logged(event)
            case events.FailureNoted():
                self._failed(event)
            case events.Started():
                self._opened = event.time  # a resumed run may join a round without opening it
                self._log(event)
            case events.Resumed():
                self.ended = None
                self._log(event)
            case events.Ended():
                self.ended = event.time
                self._log(event)
            case _:
                self._log(event)

    def _log(self, event: events.Event) -> None:
        lines = without_colours(event.sentence).split("\n")
        is_output = isinstance(event, events.Printed)
        self.line_count += len(lines)
        for line in lines[-LOG_LINES:]:
            self.log.append(Line(event.time, event.site or "", bounded(line, 1000), is_output))

    def _failed(self, event: events.FailureNoted) -> None:
        failure = event.failure
        self.failure_count += 1
        key = failure.origin, failure.kind, failure.step, failure.error_traceback, event.text
        known = self.troubles.pop(key, None)  # and put back, so that the latest comes last
        self.troubles[key] = known or Trouble(self.failure_count, failure, event.text, [])
        self.troubles[key].rounds.append(failure.round)
        if event.is_retried and failure.origin != AGGREGATOR:
            self.sites[failure.origin].retries[failure.round] += 1

    def _joined(self, event: events.RoundJoined) -> None:
        timings = {site: timing for site, timing in event.attendance.reported.items() if timing}
        last = max(timings, key=lambda site: timings[site].took, default="")
        # A result that was kept across a resume can be older than the round's last opening.
        span = max(event.time - self._opened, timings[last].took if last else 0)
        splits = []
        for site, timing in timings.items():
            compute = min(timing.took, max(0.0, timing.computed))  # in this order, NaN gives 0
            split = (compute, timing.took - compute, span - timing.took)
            self.sites[site].times.put(event.round, *split)
            splits.append(split)
        for site, why in event.attendance.absent.items():
            self.sites[site].absences[event.round] = why
        self.last_to_report.append(last)
        if last:
            self.sites[last].came_last += 1
            means = (sum(each) / len(splits) for each in zip(*splits, strict=True))
            self.rounds.put(event.round, *means)

    def _logged(self, event: events.MetricsLogged) -> None:
        is_shared = self._share_curves and event.site != AGGREGATOR
        origin = ALL_SITES if is_shared else event.site or ""
        for _, name, value in event.logged.values:
            curves = self.curves[name]  # made in any case, so that the page can say what is missing
            if abs(value) < _LARGEST:
                curves[origin].add(event.round, value)
            else:
                self.undrawable[name] += 1
