"""A run's events, folded one at a time into what the pages show.

Numbers lie in arrays, so that many rounds take little room and a range of them is summed at once.
"""

from array import array
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from convoyfl.errors import AGGREGATOR, Failure
from convoyfl.protocol.messages import ENDED
from convoyfl.protocol.reports import Event
from convoyfl.text import bounded, without_colours

KINDS = [
    *("submitted", "resumed", "started", "round_opened", "round_joined"),
    *("output", "metrics", "notice", "failure", *ENDED),
]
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
        for index, (column, value) in enumerate(zip(self._columns, (*seconds, 1), strict=True)):
            column.extend([0.0] * (round_ - 1 - len(column)))
            column.append(value)
            self._sums[index] += value

    def mean(self, rounds: range | None = None) -> Split | None:
        *sums, count = (
            self._sums
            if rounds is None
            else [sum(column[rounds.start - 1 : rounds.stop - 1]) for column in self._columns]
        )
        return Split(*(each / count for each in sums)) if count else None


@dataclass
class SiteRecord:
    times: Times = field(default_factory=Times)
    absences: dict[int, str] = field(default_factory=dict)
    retries: Counter[int] = field(default_factory=Counter)
    came_last: int = 0


class Curve:
    """What was logged under one name: for each round, its count, sum, least and greatest."""

    def __init__(self) -> None:
        self.rounds, self.counts, self.sums, self.lows, self.highs = (_floats() for _ in range(5))

    def add(self, round_: int, value: float) -> None:
        if self.rounds and self.rounds[-1] == round_:
            self.counts[-1] += 1
            self.sums[-1] += value
            self.lows[-1], self.highs[-1] = min(self.lows[-1], value), max(self.highs[-1], value)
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
    time: float
    origin: str
    text: str
    is_output: bool


class History:
    def __init__(self, site_count: int) -> None:
        self.last_event = 0
        self.ended: float | None = None
        self.sites: dict[str, SiteRecord] = defaultdict(SiteRecord)
        self.rounds = Times()  # of the mean site
        self.last_to_report: list[str] = []  # of each round
        self.curves: dict[str, dict[str, Curve]] = defaultdict(lambda: defaultdict(Curve))
        self.undrawable: Counter[str] = Counter()
        self.troubles: dict[tuple[object, ...], Trouble] = {}  # the latest last
        self.failure_count = 0
        self.log: deque[Line] = deque(maxlen=LOG_LINES)
        self.line_count = 0
        self._share_curves = site_count > OWN_CURVES
        self._opened = 0.0

    def add(self, event: Event) -> None:
        self.last_event = event.number
        if event.kind in ("started", "round_opened"):  # a resumed run may join without opening
            self._opened = event.time
        if event.kind in (*ENDED, "resumed"):
            self.ended = None if event.kind == "resumed" else event.time
        if event.failure:
            self._failed(event.failure, event.text)
        elif event.kind == "round_joined":
            self._joined(event)
        elif event.kind == "metrics":
            self._logged(event)
        elif event.kind != "round_opened":
            lines = without_colours(event.sentence).split("\n")
            self.line_count += len(lines)
            self.log.extend(
                Line(event.time, event.site or "", bounded(line, 1000), event.kind == "output")
                for line in lines[-LOG_LINES:]
            )

    def _failed(self, failure: Failure, note: str) -> None:
        self.failure_count += 1
        key = failure.origin, failure.kind, failure.step, failure.error_traceback, note
        known = self.troubles.pop(key, None)
        self.troubles[key] = known or Trouble(self.failure_count, failure, note, [])
        self.troubles[key].rounds.append(failure.round)
        if note == "trying again" and failure.origin != AGGREGATOR:
            self.sites[failure.origin].retries[failure.round] += 1

    def _joined(self, event: Event) -> None:
        reported: dict[str, list[float]] = event.data["reported"]
        last = max(reported, key=lambda site: reported[site][0], default="")
        # A result that was kept across a resume can be older than the round's last opening.
        span = max(event.time - self._opened, reported[last][0] if last else 0)
        splits = []
        for site, (took, claimed) in reported.items():
            compute = min(took, max(0.0, claimed))  # the site's own word, so perhaps even NaN
            splits.append((compute, took - compute, span - took))
            self.sites[site].times.put(event.round, *splits[-1])
        for site, why in event.data["absent"].items():
            self.sites[site].absences[event.round] = why
        self.last_to_report.append(last)
        if last:
            self.sites[last].came_last += 1
            means = (sum(each) / len(splits) for each in zip(*splits, strict=True))
            self.rounds.put(event.round, *means)

    def _logged(self, event: Event) -> None:
        shared = self._share_curves and event.site != AGGREGATOR
        for _, name, value in event.data["values"]:
            curves = self.curves[name]
            if abs(value) < _LARGEST:
                curves[ALL_SITES if shared else event.site or ""].add(event.round, value)
            else:
                self.undrawable[name] += 1
