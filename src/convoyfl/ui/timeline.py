"""Sites by rounds. However long the run, there are few columns: each may stand for many rounds."""

import math
from collections import Counter
from dataclasses import dataclass

from convoyfl.protocol.reports import RunInfo
from convoyfl.ui.history import History, SiteRecord, Split

COLUMNS = 40
_FEWEST_COLUMNS = 8  # or a young run's cells would fill the page


@dataclass(frozen=True)
class Column:
    """Some joined rounds that follow each other, or else the open round."""

    rounds: range
    x: float  # in percent of the width
    is_open: bool
    is_labelled: bool
    split: Split | None  # of the mean site
    last_to_report: str

    @property
    def label(self) -> str:
        first, last = self.rounds[0], self.rounds[-1]
        return str(first) if first == last else f"{first}\N{EN DASH}{last}"


@dataclass(frozen=True)
class Cell:
    """One site in one column."""

    column: Column
    split: Split | None
    absences: list[str]
    retries: int
    now: str  # in the open round: "reported", "pending" or "unfinished"


class Timeline:
    """The rounds from `first` to `last`, or on to the latest."""

    def __init__(self, info: RunInfo, history: History, first: int, last: int | None) -> None:
        self._info = info
        self._history = history
        self._reported = set(info.reported)
        self._awaited = {name for wait in info.waits for name in wait.names}
        joined = range(first, min(last or info.round, info.round) + 1)
        self.rounds_per_column = step = math.ceil(len(joined) / COLUMNS) or 1
        groups = [joined[start : start + step] for start in range(0, len(joined), step)]
        if info.open_round and first <= info.open_round <= (last or info.open_round):
            groups.append(range(info.open_round, info.open_round + 1))
        self.width = 100 / max(len(groups), _FEWEST_COLUMNS)
        most_labels = 21 if info.round < 100 else 11  # longer numbers need more room
        label_every = math.ceil(len(groups) / most_labels)
        self.columns = [
            Column(
                rounds,
                x=index * self.width,
                is_open=rounds[0] == info.open_round,
                is_labelled=index % label_every == 0,
                split=history.rounds.mean(rounds),
                last_to_report=_commonest(
                    history.last_to_report[rounds.start - 1 : rounds.stop - 1]
                ),
            )
            for index, rounds in enumerate(groups)
        ]
        self.longest = max((each.split.total for each in self.columns if each.split), default=0)

    def worst_first(self) -> list[str]:
        """Those with most trouble first, then the slowest, so the first page is the one to read."""

        def trouble(site: str) -> tuple[bool, int, int, float]:
            record = self._history.sites[site]
            split = record.times.mean()
            busy = split.compute + split.transfer if split else 0
            return site in self._info.absent, len(record.absences), record.retries.total(), busy

        return sorted(self.names(), key=trouble, reverse=True)

    def names(self) -> list[str]:
        # A resume can drop a site, whose earlier rounds still belong here.
        return list(dict.fromkeys([*self._info.sites, *self._history.sites]))

    def row(self, site: str) -> list[Cell]:
        record = self._history.sites[site]
        return [self._cell(site, record, column) for column in self.columns]

    def _cell(self, site: str, record: SiteRecord, column: Column) -> Cell:
        retries = sum(record.retries[each] for each in _among(record.retries, column.rounds))
        if not column.is_open:
            absences = [record.absences[each] for each in _among(record.absences, column.rounds)]
            return Cell(column, record.times.mean(column.rounds), absences, retries, "")
        if site in self._info.absent:
            return Cell(column, None, [self._info.absent[site]], retries, "")
        if site in self._reported:
            return Cell(column, None, [], retries, "reported")
        return Cell(column, None, [], retries, "pending" if site in self._awaited else "unfinished")


def slowest_first(history: History) -> list[tuple[str, Split, SiteRecord]]:
    """The sites that have reported, each with its mean split. Waiting is not a site's own time."""
    found = ((site, record.times.mean(), record) for site, record in history.sites.items())
    timed = [(site, split, record) for site, split, record in found if split]
    return sorted(timed, key=lambda each: each[1].compute + each[1].transfer, reverse=True)


def _among(by_round: dict[int, int] | dict[int, str], rounds: range) -> list[int]:
    """The rounds that have an entry. Most sites have none, and then no range is gone through."""
    return [each for each in rounds if each in by_round] if by_round else []


def _commonest(names: list[str]) -> str:
    return Counter(names).most_common(1)[0][0] if names else ""
