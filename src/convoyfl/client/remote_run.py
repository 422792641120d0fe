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
from convoyfl.protocol.messages import ENDED, Bundle
from convoyfl.protocol.reports import Event, RunInfo, RunQuery
from convoyfl.transport import calls

if TYPE_CHECKING:
    from convoyfl.flow.spec import FLSpec


class RemoteRun(Run):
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
        if info.status == "completed":  # any other end can still be resumed
            self._final = info
        return info

    def info(self) -> RunInfo:
        return self._final or self.know(
            self._client.ask(calls.GET_RUN, RunQuery(self.id, kinds=[])).run
        )

    def _history(self, kinds: list[str] | None) -> list[Event]:
        return self._client.history(RunQuery(self.id, kinds=kinds))

    def events(self) -> Iterator[Event]:
        for progress in self._client.watch(RunQuery(self.id)):
            yield from progress.events if progress else ()

    def stop(self) -> None:
        from convoyfl.flow.spec import is_latest_run  # here, as commands do without flows

        info = self._client.ask(calls.STOP, RunQuery(self.id), patience=None)
        if self._submitted and (
            info.status == "stopped" or is_latest_run(self._submitted[0], self)
        ):
            self._apply(info)

    def skip(self, site: str) -> None:
        self._client.ask(calls.SKIP, RunQuery(self.id, site=site))

    def state(self) -> dict[str, Any]:
        return self._read(RunQuery(self.id), BRIEFLY)[0]

    def _step_state(self, event: Event) -> dict[str, Any]:
        return self._read(RunQuery(self.id, after=event.number), BRIEFLY)[0]

    def _wait(self, timeout: float | None, given_up: threading.Event) -> None:
        started, info = time.monotonic(), None
        with closing(self._client.watch(RunQuery(self.id, self.display.shown))) as updates:
            for progress in updates:
                if progress:
                    self.display.update(progress)
                    info = self.know(progress.run)
                    if info.status in ENDED:
                        continue
                if given_up.is_set():
                    return
                # Even the shortest wait asks the Director once, as the run may have ended.
                waited = time.monotonic() - started
                if timeout is not None and waited >= (timeout if info else max(timeout, 1)):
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
        """Once only, so that a later `stop` or `wait` cannot undo the user's own changes."""
        with self._applying:
            if self._submitted is None or self._applied == info.generation:
                return
            try:
                state, left_out = self._read(RunQuery(self.id), None)
            except ConvoyError as error:
                if info.failure is None:
                    raise
                say(f"The last known state could not be loaded: {error}")
                return
            attributes = vars(self._submitted[0])
            kept = {name: attributes[name] for name in left_out if name in attributes}
            attributes.clear()
            attributes.update(kept | state)
            self._applied = info.generation

    def _read(self, query: RunQuery, patience: float | None) -> tuple[dict[str, Any], list[str]]:
        from convoyfl.client.fetching import StateReader  # with NumPy, which commands do without

        shipped = self._submitted and (type(self._submitted[0]).__module__, self._submitted[1])
        state, header = StateReader(self._client, self._trusted, shipped).read(query, patience)
        return state, header.left_out
