"""Recognises readings of the clock, which no second build would repeat."""

import functools
import re
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import PurePath
from typing import Any

Period = tuple[float, float, float, float]  # from and until, by the wall and the monotonic clock

_NAMES_A_TIME = re.compile(r"time|start|began|clock|stamp|since|last|created|_at$|^_?(t0?|tic)$")
_NAMES_A_DURATION = re.compile(r"elapsed|load\w*_(seconds|time)|(fit|score)_time_?$")
_DATE_AND_TIME = re.compile(r"(20\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)")
_SECONDS = re.compile(r"(?<!\d)\d{10}")


class Clock:
    """Make it before the build.

    `first` is when the constants that a restart puts back were computed. They count too.
    """

    def __init__(self, first: Period | None) -> None:
        self._began = time.time() - 1, time.monotonic() - 1
        self._periods = [*filter(None, [first]), self.so_far()]
        moments = [moment for period in self._periods for moment in period[:2]]
        starts = {str(time.gmtime(each).tm_year) for each in moments}
        starts |= {str(int(each))[:3] for each in moments}
        self._hint = re.compile("|".join(starts))

    def so_far(self) -> Period:
        return self._began[0], time.time() + 1, self._began[1], time.monotonic()

    def wind(self) -> None:
        """Take in the time up to now. Call before looking at a build."""
        self._periods[-1] = self.so_far()

    def is_reading(self, name: object, value: Any) -> bool:
        """As a number, a `datetime`, or part of a text or path."""
        kind = type(value)
        if kind is float or kind is int:
            return self._is_number(name, value)
        if kind is str:
            return len(value) >= 10 and self._is_in_text(value)
        if kind is datetime:
            return 2000 < value.year < 3000 and self._is_recent(value.timestamp())
        return issubclass(kind, PurePath) and self._is_in_text(str(value))

    def _is_number(self, name: object, value: float) -> bool:
        if 1e9 < value < 1e19 and any(self._is_recent(value / unit) for unit in (1, 1e3, 1e9)):
            return True
        # A monotonic one looks like any number, so its name must agree.
        if type(name) is not str or not _names_a_time(name) or not 0 < value < 1e19:
            return False
        seconds = value if type(value) is float else value / 1e9
        return any(period[2] <= seconds <= period[3] for period in self._periods)

    def _is_in_text(self, text: str) -> bool:
        if not self._hint.search(text):
            return False
        for found in _DATE_AND_TIME.finditer(text):
            year, month, day, hour, minute = map(int, found.groups())
            for zone in (None, UTC):
                with suppress(ValueError):  # digits that are no date
                    moment = datetime(year, month, day, hour, minute, tzinfo=zone)
                    if self._is_recent(moment.timestamp(), rounded_by=60):
                        return True
        return any(self._is_recent(int(digits), rounded_by=1) for digits in _SECONDS.findall(text))

    def _is_recent(self, seconds: float, rounded_by: float = 0) -> bool:
        return any(period[0] - rounded_by <= seconds <= period[1] for period in self._periods)


@functools.lru_cache(1024)
def _names_a_time(name: str) -> bool:
    return bool(_NAMES_A_TIME.search(name))


@functools.lru_cache(1024)
def names_a_duration(name: str) -> bool:
    """Such as how long loading took, or scikit-learn's `mean_fit_time`."""
    return bool(_NAMES_A_DURATION.search(name))
