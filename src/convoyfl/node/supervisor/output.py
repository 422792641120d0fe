"""What a worker prints, in whole lines and at a bounded rate."""

import codecs
import time
from collections.abc import Callable

from convoyfl import limits

_LONGEST_LINE = 16 * limits.KIB
# Once dropping has begun, it goes on until this much may pass, so that what passes can be read.
_RESUME_AT = 64 * limits.KIB


class OutputMeter:
    """Passes on at most a burst and then a steady rate, and says how much it dropped."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self._emit = emit
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""
        self._allowance: float = limits.OUTPUT_BURST_BYTES
        self._at = time.monotonic()
        self._dropped = 0

    def feed(self, data: bytes) -> None:
        """Take the next bytes. An unfinished line is kept back until its end comes."""
        now = time.monotonic()
        earned = (now - self._at) * limits.OUTPUT_BYTES_PER_SECOND
        self._at = now
        self._allowance = min(self._allowance + earned, limits.OUTPUT_BURST_BYTES)
        if len(data) > self._allowance or (self._dropped and self._allowance < _RESUME_AT):
            self._dropped += len(data)
            return
        if self._dropped:
            self.flush()
        self._allowance -= len(data)
        text = self._unfinished + self._decoder.decode(data)
        lines, newline, self._unfinished = text.rpartition("\n")
        if newline:
            self._pass(lines)
        if len(self._unfinished) > _LONGEST_LINE:
            self.flush()

    def flush(self) -> None:
        """Pass on the unfinished line, and say how much was dropped."""
        if self._unfinished:
            self._pass(self._unfinished)
        if self._dropped:
            self._pass(f"[{self._dropped} bytes of output dropped: the limit is 256 KiB a second]")
        self._unfinished = ""
        self._dropped = 0

    def _pass(self, text: str) -> None:
        # A progress bar redraws its line after a carriage return. Only its last form is kept.
        self._emit("\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")))
