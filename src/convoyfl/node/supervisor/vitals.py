"""Reads a worker's signs of life from outside it.

Kernels and sandboxes differ in what they tell, and psutil has many ways to say so: a missing
method, `AccessDenied`, `NotImplementedError`, an error in parsing. So each reading is taken by
itself, has a coarser one to fall back on, and is None if there is neither.
"""

import functools
import logging
import mmap
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import psutil

from convoyfl.core.watchdog import Usage
from convoyfl.linux import processes
from convoyfl.protocol import jobs

T = TypeVar("T")


class Probe:
    """Takes the readings of one worker. None of them raises."""

    def __init__(self, reaper: int, pulse: mmap.mmap) -> None:
        self._reaper = reaper
        self._pulse = pulse
        self._worker: psutil.Process | None = None
        self._own = Usage()
        self._others: list[Usage] = []
        self._seen_running = Counter[int]()
        self.memory = 0  # bytes, when last seen

    def beats(self) -> int:
        """How many heartbeats there have been."""
        count, _, _ = jobs.BEAT.unpack_from(self._pulse)
        return int(count)

    def step(self) -> tuple[int, str | None]:
        """How many steps have begun, and the one that is running."""
        begun, name = jobs.STEP.unpack_from(self._pulse, jobs.BEAT.size)
        return begun, name.decode(errors="replace") or None

    def worker(self) -> psutil.Process | None:
        """None until it has said which process it is."""
        _, pid, _ = jobs.BEAT.unpack_from(self._pulse)
        if self._worker is None and pid:
            self._worker = _first(lambda: psutil.Process(pid))
        return self._worker

    def work(self, busy: bool) -> Usage:
        """The work done so far by the worker and all that it started. `busy` if it has a job."""
        before = self._own
        if worker := self.worker():
            _, _, heartbeat = jobs.BEAT.unpack_from(self._pulse)
            self._own = self._work_of(worker, heartbeat)
            self.memory = _first(lambda: worker.memory_info().rss) or self.memory
        # Finding its children means reading every process, so only if the worker itself is still.
        if busy and self._own.cpu == before.cpu:
            family = _first(lambda: psutil.Process(self._reaper).children(recursive=True))
            if family is None:
                self._others = [Usage(None, None)]
            else:
                self._others = [self._work_of(each, 0) for each in family if each != worker]
        everyone = self._own, *self._others
        # A total that leaves somebody out is no reading at all.
        cpus = [each.cpu for each in everyone if each.cpu is not None]
        moves = [each.moved for each in everyone if each.moved is not None]
        cpu = sum(cpus) if len(cpus) == len(everyone) else None
        moved = sum(moves) if len(moves) == len(everyone) else None
        if (cpu is None or moved is None) and processes.exists(self._reaper):
            _warn_once("stall_timeout" if cpu is not None else "stall_timeout and lost_after")
        return Usage(cpu, moved, self._own.wakeups)

    def _work_of(self, process: psutil.Process, heartbeat: int) -> Usage:
        """Without the work of the thread `heartbeat`, where the readings can tell it apart."""
        cpu = _first(
            lambda: _cpu_of_threads(process, heartbeat) + (_first(lambda: _reaped(process)) or 0),
            lambda: sum(process.cpu_times()[:4]),  # which counts the heartbeat's trickle too
            lambda: self._times_seen_running(process),
        )
        moved = _first(
            lambda: _bytes_moved(process),
            # No slow read or write goes by without a thread waking for it.
            lambda: sum(map(_wakeups, processes.thread_ids(process.pid) - {heartbeat})),
        )
        if (cpu is None or moved is None) and not processes.exists(process.pid):
            return Usage()
        return Usage(cpu, moved, _first(lambda: _wakeups(process.pid)) or 0)

    def _times_seen_running(self, process: psutil.Process) -> float:
        """The last resort for CPU time: a count that rises whenever we find the process at work."""
        if process.status() == psutil.STATUS_RUNNING:
            self._seen_running[process.pid] += 1
        return self._seen_running[process.pid]


def _first(*readings: Callable[[], T]) -> T | None:
    """The value of the first reading that does not raise."""
    for reading in readings:
        with suppress(Exception):
            return reading()
    return None


def _cpu_of_threads(process: psutil.Process, heartbeat: int) -> float:
    threads = (thread for thread in process.threads() if thread.id != heartbeat)
    return sum(thread.user_time + thread.system_time for thread in threads)


def _reaped(process: psutil.Process) -> float:
    """The CPU time of its children that have ended."""
    times = process.cpu_times()
    return times.children_user + times.children_system


def _bytes_moved(process: psutil.Process) -> int:
    counters = process.io_counters()
    return counters.read_chars + counters.write_chars


def _wakeups(thread: int) -> int:
    try:
        return sum(psutil.Process(thread).num_ctx_switches())
    except Exception:
        return processes.times_scheduled(thread)


@functools.cache
def _warn_once(rules: str) -> None:
    logging.getLogger("convoyfl").warning(
        f"This system does not tell whether a worker is working, so {rules} may not end one that "
        "hangs. Set step_timeout in the run's policy."
    )
