"""Writes the runs' events to the Director's log, for its operator."""

import asyncio
import logging

from convoyfl.protocol import events

log = logging.getLogger("convoyfl")

_DELAY = 0.02
_ROUTINE = (events.RoundOpened, events.SiteReported, events.RoundJoined)
_FOR_THE_USER_ONLY = (events.Printed, events.MetricsLogged, events.StepKept)


class EventLog:
    """A round's routine lines come a moment late, so that no task or step waits for them."""

    def __init__(self) -> None:
        self._waiting: list[tuple[str, events.Event]] = []

    def add(self, run: str, event: events.Event) -> None:
        if isinstance(event, _FOR_THE_USER_ONLY):
            return
        self._waiting.append((run, event))
        if not isinstance(event, _ROUTINE):
            self.flush()
        elif len(self._waiting) == 1:
            asyncio.get_running_loop().call_later(_DELAY, self.flush)

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        for run, event in waiting:
            level = logging.WARNING if event.failure else logging.INFO
            context = {"run": run, "round": event.round, "site": event.site}
            log.log(level, event.sentence, extra=context)
