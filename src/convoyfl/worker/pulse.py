"""The worker's side of the page that it shares with its supervisor."""

import itertools
import mmap
import os
import threading
import time

from convoyfl.protocol import jobs


class Pulse:
    def __init__(self, descriptor: int) -> None:
        self._page = mmap.mmap(descriptor, jobs.PULSE_BYTES)
        self._begun = 0
        self.step: str | None = None

    def start(self, period: float) -> None:
        thread = threading.Thread(target=self._beat_for_ever, args=(period,), daemon=True)
        thread.start()
        # At once, as user code may hold the GIL before the thread's first beat.
        jobs.BEAT.pack_into(self._page, 0, 0, os.getpid(), thread.native_id)

    def enter(self, step: str | None) -> None:
        self._begun += 1
        self.step = step
        jobs.STEP.pack_into(self._page, jobs.BEAT.size, self._begun, (step or "").encode())

    def finish(self) -> None:
        """The step has returned. Handing its state over is still its affair, but not its time."""
        step = self.step
        self.enter(None)
        self.step = step

    def _beat_for_ever(self, period: float) -> None:
        for count in itertools.count(1):
            jobs.BEAT.pack_into(self._page, 0, count, os.getpid(), threading.get_native_id())
            time.sleep(period)
