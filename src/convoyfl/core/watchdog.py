"""Judges a worker from samples of its signs of life."""

from dataclasses import dataclass
from typing import NamedTuple

from convoyfl.protocol.rules import Rules
from convoyfl.text import duration


class Usage(NamedTuple):
    """Running totals, which leave out the heartbeat's own work. None if there is no reading."""

    cpu: float | None = 0.0  # seconds, of the worker and all that it started
    moved: int | None = 0  # bytes that they read and wrote
    wakeups: int = 0  # of the worker's main thread: they show work too brief for the CPU clock


@dataclass(frozen=True, slots=True)
class Vitals:
    beats: int
    work: Usage
    steps_begun: int
    in_step: bool
    busy: bool  # has a job, which includes loading the flow


class Watchdog:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._last: Vitals | None = None
        self._progressed = Usage()
        self._silent = self._stalled = self._in_step = 0.0
        limits = (rules.lost_after, rules.stall_timeout, rules.step_timeout)
        self.period = min(min(limit for limit in limits if limit is not None) / 10, 1.0)

    def judge(self, vitals: Vitals, elapsed: float) -> str | None:
        """Why the worker must be ended, if it must. `elapsed` is the time since the last sample."""
        last, self._last, rules = self._last, vitals, self._rules
        if last is None:
            self._progressed = vitals.work
            return None
        worked = vitals.work != last.work or vitals.work.cpu is None
        same_step = vitals.in_step and vitals.steps_begun == last.steps_begun
        # A C call that holds the GIL silences the heartbeat, but still uses the CPU.
        self._silent = 0 if worked or vitals.beats != last.beats else self._silent + elapsed
        self._stalled += elapsed
        waiting = not (vitals.busy and last.busy) or vitals.steps_begun != last.steps_begun
        if waiting or self._has_progressed(vitals.work):
            self._stalled, self._progressed = 0, vitals.work
        self._in_step = self._in_step + elapsed if same_step else 0
        if self._silent >= rules.lost_after:
            return (
                f"The worker froze: no heartbeat and no CPU use for {duration(rules.lost_after)} "
                "(lost_after)."
            )
        if rules.stall_timeout is not None and self._stalled >= rules.stall_timeout:
            return (
                f"The worker used no CPU and did no I/O for {duration(rules.stall_timeout)} "
                "(stall_timeout), so it was taken to be deadlocked."
            )
        if rules.step_timeout is not None and self._in_step >= rules.step_timeout:
            return f"The step ran for longer than {duration(rules.step_timeout)} (step_timeout)."
        return None

    def _has_progressed(self, work: Usage) -> bool:
        """A deadlocked data loader still wakes every few seconds, so a trickle does not count."""
        since, window = self._progressed, self._rules.stall_timeout or 0
        if work.cpu is None or since.cpu is None or work.moved is None:
            return True  # "could not tell" must not end a healthy worker
        return (
            work.moved != since.moved
            or abs(work.cpu - since.cpu) > window / 1000
            or work.wakeups - since.wakeups > max(window / 2, 2)
        )


class AwakeClock:
    """Monotonic time less the gaps in which this process was paused, starved or blocked."""

    def __init__(self, reading: float, longest_gap: float) -> None:
        self._reading = reading
        self._longest_gap = longest_gap
        self._awake = 0.0

    def at(self, reading: float) -> float:
        """Must be called more often than `longest_gap` while the process is well."""
        self._awake += min(reading - self._reading, self._longest_gap)
        self._reading = reading
        return self._awake
