"""Reads a worker's signs of life from outside it."""

import mmap
from collections.abc import Hashable
from contextlib import suppress

import psutil

from convoyfl import jobs


class Probe:
    def __init__(self, keeper: int, pulse: mmap.mmap) -> None:
        self._keeper = psutil.Process(keeper)
        self._pulse = pulse
        self._worker: psutil.Process | None = None
        self._own: Hashable = None
        self.memory = 0

    def beats(self) -> int:
        return int(jobs.BEAT.unpack_from(self._pulse)[0])

    def step(self) -> tuple[int, str | None]:
        begun, name = jobs.STEP.unpack_from(self._pulse, jobs.BEAT.size)
        return begun, name.decode(errors="replace") or None

    def worker(self) -> psutil.Process | None:
        pid = jobs.BEAT.unpack_from(self._pulse)[1]
        if self._worker is None and pid:
            with suppress(psutil.Error):
                self._worker = psutil.Process(pid)
        return self._worker

    def work(self, busy: bool) -> Hashable:
        """A value that changes whenever the worker, or anything that it started, does anything."""
        before, self._own = self._own, None
        if worker := self.worker():
            self._own = _activity(worker, heartbeat=jobs.BEAT.unpack_from(self._pulse)[2])
            with suppress(psutil.Error):
                self.memory = worker.memory_info().rss
            if self._own != before or not busy:  # spares the search of all processes
                return self._own
        try:
            family = self._keeper.children(recursive=True)
        except psutil.Error:
            family = []
        others = tuple(_activity(process, 0) for process in family if process != worker)
        return (self._own, others) if others else self._own


def _activity(process: psutil.Process, heartbeat: int) -> Hashable:
    try:
        with process.oneshot():
            threads = tuple(thread for thread in process.threads() if thread.id != heartbeat)
            # Wake-ups of the main thread show work that is too brief for the CPU clock's ticks.
            return threads, process.num_ctx_switches(), process.io_counters()
    except psutil.Error:
        return None
