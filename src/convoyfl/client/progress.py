"""What a waiting user sees. The aggregator's prints go to stdout, and all else to stderr."""

import shutil
import sys
import textwrap
import time
from collections import defaultdict
from typing import Any

from convoyfl.errors import AGGREGATOR
from convoyfl.protocol.reports import Event, Progress, RunInfo
from convoyfl.text import listing, one_line, printable, quoted, without_colours

_WORTH_TELLING = 1.0  # seconds that a wait has lasted
_REMINDER = 60.0


def say(text: str) -> None:
    clear = "\r\x1b[K" if sys.stderr.isatty() else ""
    print(clear + printable(text), file=sys.stderr, flush=True)


def event_line(event: Event) -> str:
    where = [f"round {event.round}"] if event.round and event.kind not in _OF_THE_RUN else []
    where += [event.site] if event.site and event.kind != "notice" else []
    return one_line(f"{', '.join(where)}: {event.sentence}" if where else event.sentence)


def output_lines(event: Event) -> str:
    text = printable(without_colours(event.text))
    return (
        text
        if event.site == AGGREGATOR
        else textwrap.indent(text, f"[{event.site}] ", lambda _: True)
    )


_OF_THE_RUN = ("submitted", "started", "resumed", "completed", "failed", "stopped")


class Display:
    def __init__(self) -> None:
        self.shown = 0  # the number of the last event
        self._missed: dict[str, dict[int, str]] = defaultdict(dict)
        self._tracebacks: set[str] = set()
        self._last_wait: tuple[object, float] = None, 0.0
        self._widget: Any = None

    def update(self, progress: Progress) -> None:
        for event in progress.events:
            self.shown = event.number
            self._show(event, progress.run)
        if not progress.more:
            self._show_status(progress.run)

    def finish(self, run: RunInfo) -> None:
        rounds = f"{run.round} round{'s' * (run.round != 1)}"
        say(f"Run {run.id} {run.status} after {rounds}.")
        for site, missed in sorted(self._missed.items()):
            label = f"round{'s' * (len(missed) != 1)} {listing(missed)}"
            say(one_line(f"  {site} missed {label} ({missed[max(missed)]})"))
        if run.status != "completed":
            say(f"To go on from here: flow.run(resume={run.id!r}), or convoy resume {run.id}")

    def _show(self, event: Event, run: RunInfo) -> None:
        if event.kind == "output":
            if sys.stderr.isatty():
                print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            print(output_lines(event), flush=True)
        elif event.failure:
            say(event_line(event))
            text = event.failure.error_traceback
            # What ends the run is in the error that is raised.
            fatal = run.failure is not None and run.failure.error_traceback.startswith(
                text.rstrip()
            )
            if "\n" in text and text not in self._tracebacks and not fatal:
                self._tracebacks.add(text)
                say(quoted(text))
        elif event.kind == "round_joined":
            for site, why in event.data["absent"].items():
                self._missed[site][event.round] = why
            if not self._is_live():
                say(event_line(event))
        elif event.kind == "notice" or (event.kind == "resumed" and event.text):
            say(event_line(event))

    def _is_live(self) -> bool:
        return sys.stderr.isatty() or _kernel() is not None

    def _show_status(self, run: RunInfo) -> None:
        parts = [
            f"round {run.open_round}" if run.open_round else f"{run.status}, {run.round} joined"
        ]
        parts += [f"reported: {listing(run.reported, 4)}"] if run.reported else []
        parts += [f"absent: {listing(run.absent, 4)}"] if run.absent else []
        line = one_line(" | ".join([*parts, *(wait.sentence for wait in run.waits)]))
        if ipython := _kernel():
            content = {"text/plain": line}
            if self._widget is None:
                self._widget = ipython.display(content, raw=True, display_id=True)
            self._widget.update(content, raw=True)
        elif sys.stderr.isatty():
            width = shutil.get_terminal_size().columns - 1
            print(f"\r\x1b[K{line[:width]}", end="", file=sys.stderr, flush=True)
        elif any(wait.waited >= _WORTH_TELLING for wait in run.waits):
            what = run.open_round, [(wait.names, wait.reason) for wait in run.waits]
            if what != self._last_wait[0] or time.monotonic() - self._last_wait[1] > _REMINDER:
                self._last_wait = what, time.monotonic()
                say(line)


def _kernel() -> Any:
    """IPython's display module, if this is a notebook."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return sys.modules.get("IPython.display") if hasattr(shell, "kernel") else None
