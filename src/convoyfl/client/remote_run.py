"""The handle of a run at a Director."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from convoyfl.client.calls import BRIEFLY, Client
from convoyfl.client.progress import Display, say
from convoyfl.errors import ConvoyError, ExperimentFailed, ExperimentStopped
from convoyfl.flow.handle import Run
from convoyfl.protocol.events import Event
from convoyfl.protocol.messages import ENDED, Bundle
from convoyfl.protocol.reports import RunInfo, RunQuery

if TYPE_CHECKING:
    from convoyfl.flow.spec import FLSpec


class RemoteRun(Run):
    """A `Run` whose every answer comes from the Director.

    `trusted` names further types that its state may hold. `submitted` is the flow object and the
    source that was sent, if this process sent the run. That flow gets the state when the run ends.
    """

    def __init__(
        self,
        run_id: str,
        client: Client,
        trusted: list[str] | None = None,
        submitted: "tuple[FLSpec, Bundle] | None" = None,
    ) -> None:
        super().__init__(run_id)
        self.display = Display()
        self._client = client
        self._trusted = trusted or []
        self._submitted = submitted
        self._final: RunInfo | None = None
        self._applied: int | None = None  # the generation whose end the flow object holds
        self._applying = threading.Lock()

    def know(self, info: RunInfo) -> RunInfo:
        """Take note of where the run stands. Once it has completed, `info` need not ask again."""
        if info.status == "completed":  # any other end can still be resumed
            self._final = info
        return info

    def info(self) -> RunInfo:
        return self._final or self.know(self._client.info(self.id))

    def _history(self, kinds: list[str] | None) -> list[Event]:
        return self._client.history(RunQuery(self.id, kinds=kinds))

    def events(self) -> Iterator[Event]:
        for progress in self._client.watch(RunQuery(self.id)):
            if progress:
                yield from progress.events

    def stop(self) -> None:
        from convoyfl.flow.spec import is_latest_run  # here, so that commands start without it

        info = self._client.stop(self.id, patience=None)
        if self._submitted is None:
            return
        flow, _ = self._submitted
        # A run that had ended anyway must not write over what the flow's later run has left.
        if info.status == "stopped" or is_latest_run(flow, self):
            self._apply(info)

    def skip(self, site: str) -> None:
        self._client.skip(self.id, site)

    def state(self) -> dict[str, Any]:
        state, _ = self._read(RunQuery(self.id), BRIEFLY)
        return state

    def _step_state(self, event: Event) -> dict[str, Any]:
        state, _ = self._read(RunQuery(self.id, after=event.number), BRIEFLY)
        return state

    def _wait(self, timeout: float | None, given_up: threading.Event) -> None:
        started = time.monotonic()
        info: RunInfo | None = None
        with closing(self._client.watch(RunQuery(self.id, self.display.shown))) as updates:
            for progress in updates:
                if progress:
                    self.display.update(progress)
                    info = self.know(progress.run)
                    if info.status in ENDED:
                        continue  # the last events may still be coming, and no timeout applies
                if given_up.is_set():
                    return
                if timeout is None:
                    continue
                # Even the shortest wait gives the Director a second for its first answer, as the
                # run may have ended.
                allowed = timeout if info else max(timeout, 1)
                if time.monotonic() - started >= allowed:
                    waits = "; ".join(wait.sentence for wait in info.waits) if info else ""
                    raise TimeoutError(f"Run {self.id} has not ended, and goes on. {waits}".strip())
        assert info
        self.display.finish(info)
        self._apply(info)
        if info.failure:
            raise ExperimentFailed(info.failure, self.id)
        if info.status == "stopped":
            raise ExperimentStopped(self.id)

    def _apply(self, info: RunInfo) -> None:
        """Put the ended run's state in the flow that submitted it.

        That happens once for each end, so that a later `stop` or `wait` cannot undo changes that
        the user has made to the flow since.
        """
        with self._applying:
            if self._submitted is None or self._applied == info.generation:
                return
            try:
                state, left_out = self._read(RunQuery(self.id), None)
            except ConvoyError as error:
                if info.failure is None:
                    raise
                # The run's own failure matters more, and the caller is about to raise it.
                say(f"The last known state could not be loaded: {error}")
                return
            flow, _ = self._submitted
            attributes = vars(flow)
            kept = {name: attributes[name] for name in left_out if name in attributes}
            attributes.clear()
            attributes.update(kept | state)
            self._applied = info.generation

    def _read(self, query: RunQuery, patience: float | None) -> tuple[dict[str, Any], list[str]]:
        """A state, and the names of the attributes that could not be stored with it."""
        from convoyfl.client.fetching import StateReader  # here, so that commands need no NumPy

        shipped = None
        if self._submitted:
            flow, bundle = self._submitted
            shipped = type(flow).__module__, bundle
        state, header = StateReader(self._client, self._trusted, shipped).read(query, patience)
        return state, header.left_out
