"""What a waiting user sees. The aggregator's prints go to stdout, and all else to stderr."""

import shutil
import sys
import textwrap
import time
from collections import defaultdict
from types import ModuleType
from typing import Any, TextIO

from convoyfl.errors import AGGREGATOR
from convoyfl.flow.recording import write_anyhow
from convoyfl.protocol import events
from convoyfl.protocol.reports import Progress, RunInfo
from convoyfl.text import listing, one_line, printable, quoted, without_colours

# Where there is no live line, as in a log file, a wait is printed once it has lasted so many
# seconds, and again at this interval.
_WORTH_TELLING = 1.0
_REMINDER = 60.0


def say(text: str) -> None:
    """Print a line to stderr, in place of the live line if there is one."""
    _write(sys.stderr, f"{_erasure()}{printable(text)}\n")


def _write(stream: TextIO | None, text: str) -> None:
    """A program without a console, on Windows, has None for its streams."""
    if stream is not None:
        write_anyhow(stream, text)
        stream.flush()


def _has_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def _width() -> int:
    """One less than the terminal's, so that a full line does not wrap."""
    return shutil.get_terminal_size().columns - 1


def _erasure() -> str:
    """What clears the live line. Windows's old console would print an escape code as text."""
    if not _has_terminal():
        return ""
    return f"\r{' ' * _width()}\r" if sys.platform == "win32" else "\r\x1b[K"


def event_line(event: events.Event) -> str:
    """An event in one line, after the round and the site that it belongs to."""
    where = []
    if event.round and not isinstance(event, events.Queued | events.Started | events.Ended):
        where.append(f"round {event.round}")
    if event.site and not isinstance(event, events.Notice):  # a notice names its site itself
        where.append(event.site)
    return one_line(f"{', '.join(where)}: {event.sentence}" if where else event.sentence)


def output_lines(event: events.Event) -> str:
    """What steps printed. Each of a site's lines is marked, so none passes for the aggregator's."""
    text = printable(without_colours(event.text))
    if event.site == AGGREGATOR:
        return text
    return textwrap.indent(text, f"[{event.site}] ", predicate=lambda line: True)


class Display:
    """Shows one run: its events as they come, and below them a live line that says where it is."""

    def __init__(self) -> None:
        self.shown = 0  # the number of the last event
        self._missed: dict[str, dict[int, str]] = defaultdict(dict)  # site -> round -> why
        self._tracebacks: set[str] = set()  # each is shown once
        self._told_wait: object = None
        self._told_at = 0.0
        self._widget: Any = None  # IPython's handle of the live line in a notebook

    def update(self, progress: Progress) -> None:
        for event in progress.events:
            self.shown = event.number
            self._show(event, progress.run)
        if not progress.more:
            self._show_status(progress.run)

    def finish(self, run: RunInfo) -> None:
        """Sum the run up: how it ended, who missed rounds, and how to go on."""
        say(f"Run {run.id} {run.status} after {run.round} {_rounds(run.round)}.")
        for site, missed in sorted(self._missed.items()):
            last_reason = missed[max(missed)]
            which = f"{_rounds(len(missed))} {listing(missed)}"
            say(one_line(f"  {site} missed {which} ({last_reason})"))
        if run.status != "completed":
            say(f"To go on from here: flow.run(resume={run.id!r}), or convoy resume {run.id}")

    def _show(self, event: events.Event, run: RunInfo) -> None:
        match event:
            case events.Printed():
                _write(sys.stderr, _erasure())
                _write(sys.stdout, f"{output_lines(event)}\n")
            case events.FailureNoted():
                say(event_line(event))
                self._show_traceback(event.failure.error_traceback, run)
            case events.RoundJoined(attendance):
                for site, why in attendance.absent.items():
                    self._missed[site][event.round] = why
                if not (_has_terminal() or _notebook()):  # else the live line shows the rounds
                    say(event_line(event))
            case events.Notice() | events.Resumed() if event.text:
                say(event_line(event))

    def _show_traceback(self, text: str, run: RunInfo) -> None:
        if run.failure and run.failure.error_traceback.startswith(text.rstrip()):
            return  # it has ended the run, so it is in the error that is about to be raised
        if "\n" in text and text not in self._tracebacks:
            self._tracebacks.add(text)
            say(quoted(text))

    def _show_status(self, run: RunInfo) -> None:
        line = _status_line(run)
        if ipython := _notebook():
            content = {"text/plain": line}
            if self._widget is None:
                self._widget = ipython.display(content, raw=True, display_id=True)
            self._widget.update(content, raw=True)
        elif _has_terminal():
            _write(sys.stderr, _erasure() + line[: _width()])
        elif any(wait.waited >= _WORTH_TELLING for wait in run.waits):
            what = run.open_round, [(wait.names, wait.reason) for wait in run.waits]
            if what != self._told_wait or time.monotonic() - self._told_at > _REMINDER:
                self._told_wait = what
                self._told_at = time.monotonic()
                say(line)


def _rounds(count: int) -> str:
    return "round" if count == 1 else "rounds"


def _status_line(run: RunInfo) -> str:
    parts = [f"round {run.open_round}" if run.open_round else f"{run.status}, {run.round} joined"]
    if run.reported:
        parts.append(f"reported: {listing(run.reported, 4)}")
    if run.absent:
        parts.append(f"absent: {listing(run.absent, 4)}")
    parts.extend(wait.sentence for wait in run.waits)
    return one_line(" | ".join(parts))


def _notebook() -> ModuleType | None:
    """IPython's display module, if this is a notebook."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return sys.modules.get("IPython.display") if hasattr(shell, "kernel") else None
