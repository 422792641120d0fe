"""The worker's side of the page that it shares with its supervisor."""

import itertools
import mmap
import os
import threading
import time

from convoyfl.protocol import jobs


class Pulse:
    """Shows the supervisor that this process is alive, and which step it is in."""

    def __init__(self, descriptor: int) -> None:
        self._page = mmap.mmap(descriptor, jobs.PULSE_BYTES)
        self._begun = 0
        self.step: str | None = None  # the step that an exception would be blamed on

    def start(self, period: float) -> None:
        """Beat every `period` seconds from here on."""
        thread = threading.Thread(target=self._beat_for_ever, args=(period,), daemon=True)
        thread.start()
        # At once, as user code may hold the GIL before the thread's first beat.
        jobs.BEAT.pack_into(self._page, 0, 0, os.getpid(), thread.native_id)

    def enter(self, step: str | None) -> None:
        """A step begins, and its time limit with it. None means that no step is running."""
        self._begun += 1
        self.step = step
        jobs.STEP.pack_into(self._page, jobs.BEAT.size, self._begun, (step or "").encode())

    def finish(self) -> None:
        """The step has returned, so its time limit stops.

        `step` keeps its name, since an error in encoding what it left is still that step's.
        """
        step = self.step
        self.enter(None)
        self.step = step

    def _beat_for_ever(self, period: float) -> None:
        for count in itertools.count(1):
            jobs.BEAT.pack_into(self._page, 0, count, os.getpid(), threading.get_native_id())
            time.sleep(period)
