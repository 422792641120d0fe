"""Tells a worker that is stuck from one that is only slow.

Training may rightly take hours, so time alone proves little. The supervisor samples the worker's
signs of life, and the watchdog keeps three timers over those samples. Each sample either resets a
timer, or adds the time since the sample before. The first timer to reach its limit gives the
verdict, and the supervisor then ends the worker.

    timer     a sample resets it if                           limit           verdict
    --------  ----------------------------------------------  --------------  ----------
    silent    a heartbeat came, or any work at all was done   lost_after      frozen
    stalled   the worker has no job, has begun another step,  stall_timeout   deadlocked
              or has done more than a trickle of work
    in step   the worker is not in the same step as before    step_timeout    too slow

Two kinds of doubt count in the worker's favour. A reading that the kernel does not give is taken
for work. And time in which the judge itself was held up is left out: see `AwakeClock`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from convoyfl.protocol.rules import Rules
from convoyfl.text import duration

_SAMPLES_PER_LIMIT = 10
_LONGEST_PERIOD = 1.0  # seconds between samples


class Usage(NamedTuple):
    """Running totals, which leave out the heartbeat's own work. None if there is no reading."""

    cpu: float | None = 0.0  # seconds, of the worker and all that it started
    moved: int | None = 0  # bytes that they read and wrote
    wakeups: int = 0  # of the worker's main thread: they show work too brief for the CPU clock


@dataclass(frozen=True, slots=True)
class Vitals:
    """One sample of a worker's signs of life."""

    beats: int  # heartbeats so far
    work: Usage
    steps_begun: int
    in_step: bool
    busy: bool  # has a job, which includes loading the flow


class Watchdog:
    """Judges one worker. Give `judge` a sample every `period` seconds."""

    def __init__(self, rules: Rules) -> None:
        limits = (rules.lost_after, rules.stall_timeout, rules.step_timeout)
        shortest = min(limit for limit in limits if limit is not None)
        self.period = min(shortest / _SAMPLES_PER_LIMIT, _LONGEST_PERIOD)
        self._rules = rules
        self._last: Vitals | None = None
        self._work_before_stall = Usage()  # the totals when `_stalled_for` was last reset
        self._silent_for = 0.0
        self._stalled_for = 0.0
        self._in_step_for = 0.0

    def judge(self, vitals: Vitals, elapsed: float) -> str | None:
        """Why the worker must be ended, if it must. `elapsed` is the time since the last sample."""
        last = self._last
        self._last = vitals
        if last is None:
            self._work_before_stall = vitals.work
            return None

        if _is_silent(last, vitals):
            self._silent_for += elapsed
        else:
            self._silent_for = 0.0

        if self._is_stalled(last, vitals):
            self._stalled_for += elapsed
        else:
            self._stalled_for = 0.0
            self._work_before_stall = vitals.work

        if vitals.in_step and vitals.steps_begun == last.steps_begun:
            self._in_step_for += elapsed
        else:
            self._in_step_for = 0.0

        return self._verdict()

    def _is_stalled(self, last: Vitals, vitals: Vitals) -> bool:
        has_a_job = vitals.busy and last.busy
        began_a_step = vitals.steps_begun != last.steps_begun
        return has_a_job and not began_a_step and not self._has_progressed(vitals.work)

    def _has_progressed(self, work: Usage) -> bool:
        """A deadlocked data loader still wakes every few seconds, so a trickle does not count."""
        before = self._work_before_stall
        if work.cpu is None or before.cpu is None or work.moved is None:
            return True  # "could not tell" must not end a healthy worker
        window = self._rules.stall_timeout or 0
        trickle_of_cpu = window / 1000  # a thousandth of one core
        trickle_of_wakeups = max(window / 2, 2)  # one in two seconds
        return (
            work.moved != before.moved
            or abs(work.cpu - before.cpu) > trickle_of_cpu
            or work.wakeups - before.wakeups > trickle_of_wakeups
        )

    def _verdict(self) -> str | None:
        rules = self._rules
        if self._silent_for >= rules.lost_after:
            return (
                f"The worker froze: no heartbeat and no CPU use for {duration(rules.lost_after)} "
                "(lost_after)."
            )
        if rules.stall_timeout is not None and self._stalled_for >= rules.stall_timeout:
            return (
                f"The worker used no CPU and did no I/O for {duration(rules.stall_timeout)} "
                "(stall_timeout), so it was taken to be deadlocked."
            )
        if rules.step_timeout is not None and self._in_step_for >= rules.step_timeout:
            return f"The step ran for longer than {duration(rules.step_timeout)} (step_timeout)."
        return None


def _is_silent(last: Vitals, vitals: Vitals) -> bool:
    """A C call that holds the GIL stops the heartbeat but uses the CPU, so that is no silence."""
    may_have_worked = vitals.work != last.work or vitals.work.cpu is None
    return vitals.beats == last.beats and not may_have_worked


class AwakeClock:
    """Monotonic time less the gaps in which this process was paused, starved or blocked.

    Whoever judges others by their silence needs this, since it hears nothing during such a gap.
    """

    def __init__(self, reading: float, longest_gap: float) -> None:
        self._reading = reading
        self._longest_gap = longest_gap
        self._awake = 0.0

    def at(self, reading: float) -> float:
        """The seconds awake so far, given a reading of the monotonic clock.

        Call it more often than every `longest_gap`, or the time between counts as a pause.
        """
        self._awake += min(reading - self._reading, self._longest_gap)
        self._reading = reading
        return self._awake
