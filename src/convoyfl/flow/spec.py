"""The base class of flows, and what it needs from a runtime."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from convoyfl.bundle.loading import refuse_during_import
from convoyfl.errors import FlowError
from convoyfl.flow.transitions import ActiveStep


@dataclass(frozen=True)
class RunRequest:
    blocking: bool
    resume: str | None
    update: Mapping[str, Any] | None
    redo: bool


class Runtime(ABC):
    """Where a flow runs."""

    @property
    @abstractmethod
    def collaborators(self) -> list[str]:
        """The sites' names, as a new list."""

    @abstractmethod
    def launch(self, flow: "FLSpec", request: RunRequest) -> Any:
        """Start the flow and return its `Run`, after telling the flow through `adopt_run`."""


class RuntimeView(Runtime):
    """What steps see as `self.runtime` away from the user's process."""

    def __init__(self, sites: list[str], aggregator: str = "aggregator", backend: str = "") -> None:
        self._sites = sites
        self.aggregator = aggregator
        self.backend = backend

    @property
    def collaborators(self) -> list[str]:
        return list(self._sites)

    def launch(self, flow: "FLSpec", request: RunRequest) -> Any:
        raise FlowError("A step cannot start a run on the runtime that it is running in.")


class FLSpec:
    """A federated experiment: steps marked `@aggregator` or `@collaborator`, chained by `next`.

    A run begins at `start` and finishes after `end`. The flow's state is its instance attributes.
    """

    # Slots keep our bookkeeping out of vars(flow). Each may be unset, as a subclass need not call
    # this class's __init__.
    __slots__ = ("__dict__", "__weakref__", "_convoy_run", "_convoy_runtime", "_convoy_step")

    _convoy_run: Any
    _convoy_runtime: Runtime
    _convoy_step: ActiveStep | None
    input: str

    def __init__(self, checkpoint: bool = False) -> None:
        self.checkpoint = checkpoint

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    @property
    def checkpoint(self) -> bool:
        """Whether a run keeps the state after every step, and not only the last."""
        return bool(getattr(self, "_checkpoint", False))

    @checkpoint.setter
    def checkpoint(self, value: bool) -> None:
        if not isinstance(value, bool):
            raise ValueError(f"checkpoint must be True or False, not {value!r}.")
        self._checkpoint = value

    @property
    def runtime(self) -> Any:
        return getattr(self, "_convoy_runtime", None)

    @runtime.setter
    def runtime(self, runtime: Runtime) -> None:
        if not isinstance(runtime, Runtime):
            raise TypeError(
                f"runtime must be a LocalRuntime or a FederatedRuntime, not {runtime!r}."
            )
        self._convoy_runtime = runtime

    @property
    def _run_id(self) -> str:
        return str(self._convoy_run.id)

    def next(
        self,
        step: Callable[..., Any],
        foreach: str | None = None,
        include: Iterable[str] | None = None,
        exclude: Iterable[str] | None = None,
        require: Iterable[str] | Literal["all"] | None = None,
    ) -> None:
        """Choose the step that follows this one. The rest of this step still runs.

        `foreach` names the attribute that lists the sites to fan out to, and `require` those of
        them without which the round cannot be joined. `include` and `exclude` choose the public
        attributes that go on.
        """
        active: ActiveStep | None = getattr(self, "_convoy_step", None)
        if active is None:
            raise FlowError("next works only inside a running step. Start the flow with run().")
        caller = sys._getframe(1)
        active.called_at = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        active.choose(step, foreach, include, exclude, require)

    def run(
        self,
        mode: Literal["sync", "async"] = "sync",
        *,
        resume: str | None = None,
        update: Mapping[str, Any] | None = None,
        redo: bool = False,
    ) -> Any:
        """Run the flow on its runtime and return the `Run`.

        By default this blocks, and the flow then holds the final state, or the last known one if
        `ExperimentFailed` or `ExperimentStopped` is raised. With `mode="async"` it returns once
        the run is stored. `resume` goes on with a failed or stopped run, using today's code and
        policy; `update` then changes attributes first, and `redo` runs the open round again.
        """
        refuse_during_import("starts a run")
        if mode not in ("sync", "async"):
            raise ValueError(f'mode must be "sync" or "async", not {mode!r}.')
        if resume is None and (update is not None or redo):
            raise ValueError("update= and redo= apply to a resumed run. Add resume=run_id.")
        if self.runtime is None:
            raise FlowError("The flow has no runtime. Set one: flow.runtime = LocalRuntime(...)")
        resume = getattr(resume, "id", resume)
        return self.runtime.launch(self, RunRequest(mode == "sync", resume, update, redo))

    def stop(self) -> None:
        """Stop this flow's latest run. Afterwards the flow holds the last known state."""
        if not hasattr(self, "_convoy_run"):
            raise FlowError("The flow has not been run, so there is nothing to stop.")
        self._convoy_run.stop()


def adopt_run(flow: FLSpec, run: Any) -> None:
    flow._convoy_run = run


def is_latest_run(flow: FLSpec, run: Any) -> bool:
    return flow._convoy_run is run


def blank(flow_class: type[FLSpec], runtime: Runtime, attributes: Mapping[str, Any]) -> FLSpec:
    """An instance with these attributes. The constructor runs only in the user's hands."""
    flow = object.__new__(flow_class)
    flow._convoy_runtime = runtime
    vars(flow).update(attributes)
    return flow
