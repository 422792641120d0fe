"""Reads a worker's signs of life from outside it."""

import mmap
from contextlib import suppress

import psutil

from convoyfl import jobs
from convoyfl.core.health import Work


class Probe:
    def __init__(self, keeper: int, pulse: mmap.mmap) -> None:
        self._keeper = psutil.Process(keeper)
        self._pulse = pulse
        self._worker: psutil.Process | None = None
        self._own = Work()
        self._others: list[Work] = []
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

    def work(self, busy: bool) -> Work:
        worker, before = self.worker(), self._own
        if worker:
            self._own = _work_of(worker, heartbeat=jobs.BEAT.unpack_from(self._pulse)[2])
            with suppress(psutil.Error):
                self.memory = worker.memory_info().rss
        if busy and self._own.cpu == before.cpu:  # else the search of all processes is spared
            with suppress(psutil.Error):
                family = self._keeper.children(recursive=True)
                self._others = [_work_of(each, 0) for each in family if each != worker]
        everyone = self._own, *self._others
        cpu, moved = sum(each.cpu for each in everyone), sum(each.moved for each in everyone)
        return Work(cpu, moved, self._own.wakeups)


def _work_of(process: psutil.Process, heartbeat: int) -> Work:
    try:
        with process.oneshot():
            threads = (thread for thread in process.threads() if thread.id != heartbeat)
            cpu = sum(thread.user_time + thread.system_time for thread in threads)
            times, io = process.cpu_times(), process.io_counters()
            cpu += times.children_user + times.children_system
            return Work(cpu, io.read_chars + io.write_chars, sum(process.num_ctx_switches()))
    except psutil.Error:
        return Work()
