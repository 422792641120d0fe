"""The base class of flows, and what it needs from a runtime."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Never, TypeVar

from convoyfl.bundle.loading import refuse_during_import
from convoyfl.errors import AGGREGATOR, FlowError
from convoyfl.flow.transitions import ActiveStep, keyword_objection

if TYPE_CHECKING:  # a worker never holds a `Run`, and starts sooner without its imports
    from convoyfl.flow.handle import Run

Flow = TypeVar("Flow", bound="FLSpec")


@dataclass(frozen=True)
class RunRequest:
    """The arguments of `FLSpec.run`, checked."""

    blocking: bool
    resume: str | None
    update: Mapping[str, object] | None
    redo: bool


class Runtime(ABC):
    """Where a flow runs: a `LocalRuntime`, a `FederatedRuntime`, or a step's view of either."""

    @property
    @abstractmethod
    def aggregator(self) -> str:
        """The aggregator's name."""

    @property
    @abstractmethod
    def collaborators(self) -> list[str]:
        """The sites' names, as a new list."""

    @abstractmethod
    def launch(self, flow: "FLSpec", request: RunRequest) -> "Run":
        """Start the flow and return its `Run`, after telling the flow through `adopt_run`."""


class RuntimeView(Runtime):
    """What steps see as `self.runtime` away from the user's process: the names, and no more."""

    aggregator = AGGREGATOR

    def __init__(self, sites: list[str], aggregator: str = AGGREGATOR, backend: str = "") -> None:
        self._sites = sites
        self.aggregator = aggregator
        self.backend = backend

    @property
    def collaborators(self) -> list[str]:
        return list(self._sites)

    def launch(self, flow: "FLSpec", request: RunRequest) -> "Run":
        raise FlowError("A step cannot start a run on the runtime that it is running in.")


class FLSpec:
    """The base class of a flow: a federated experiment, written as steps.

    A step is a method marked `@aggregator` or `@collaborator`, and names its successor with
    `next`. A run begins at `start` and finishes after `end`::

        class Count(FLSpec):
            @aggregator
            def start(self):
                self.sites = self.runtime.collaborators
                self.next(self.count, foreach="sites")

            @collaborator
            def count(self):
                self.size = len(self.rows)
                self.next(self.join)

            @aggregator
            def join(self, inputs):
                self.total = sum(each.size for each in inputs)
                self.next(self.end)

            @aggregator
            def end(self):
                pass

        flow = Count()
        flow.runtime = LocalRuntime(
            collaborators=[Collaborator("north", private_attributes={"rows": [4, 2]})]
        )
        flow.run()
        assert flow.total == 2

    The flow's state is its instance attributes, of which there are three kinds:

    - *Public* ones are sent to the sites at each fan-out, and handed back to the join.
    - Those with a leading underscore stay on the side that set them.
    - *Private* ones, like `rows` above, belong to one participant. They are on `self` only while
      that participant runs a step, and never travel.

    Each site keeps its own copy of the flow for the whole run. Copies are made from attributes
    alone, so your constructor runs once, in your own process. It need not call this one.

    With `checkpoint=True` a run keeps the state after every step, for `Run.steps`.

    A type checker lets a flow have any attribute. To have one checked, declare it in the class,
    as in `rows: list[int]`.
    """

    # Slots keep our bookkeeping out of vars(flow), which is the state. Each may be unset, as a
    # subclass need not call this class's __init__.
    __slots__ = ("__dict__", "__weakref__", "_convoy_run", "_convoy_runtime", "_convoy_step")

    _convoy_run: "Run"
    _convoy_runtime: Runtime
    _convoy_step: ActiveStep | None

    input: str
    """The site's name: at a site, and on each item of a join's `inputs`."""

    if TYPE_CHECKING:
        # Private attributes come from the participants, so no class can declare them all.
        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def __init__(self, checkpoint: bool = False) -> None:
        self.checkpoint = checkpoint

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle of a flow has its attributes, and neither its runtime nor its run."""
        return vars(self)

    @property
    def checkpoint(self) -> bool:
        """Whether a run keeps the state after every step, and not only the last.

        This is for `Run.steps`. A federation can recover and resume a run either way.
        """
        return bool(getattr(self, "_checkpoint", False))

    @checkpoint.setter
    def checkpoint(self, value: bool) -> None:
        if not isinstance(value, bool):
            raise ValueError(f"checkpoint must be True or False, not {value!r}.")
        self._checkpoint = value

    @property
    def runtime(self) -> Runtime:
        """Where the flow runs. Set it to a `LocalRuntime` or a `FederatedRuntime` before `run`.

        Until then it is None. In a step, `self.runtime.collaborators` lists the sites' names.
        """
        # None is left out of the type, or every step would have to rule it out.
        return getattr(self, "_convoy_runtime", None)  # type: ignore[return-value]

    @runtime.setter
    def runtime(self, runtime: Runtime) -> None:
        if not isinstance(runtime, Runtime):
            raise TypeError(
                f"runtime must be a LocalRuntime or a FederatedRuntime, not {runtime!r}."
            )
        self._convoy_runtime = runtime

    @property
    def _run_id(self) -> str:
        """The latest run's id, under the name that OpenFL's notebooks use."""
        return self._convoy_run.id

    def next(
        self,
        step: Callable[..., object],
        foreach: str | None = None,
        include: Iterable[str] | None = None,
        exclude: Iterable[str] | None = None,
        require: Iterable[str] | Literal["all"] | None = None,
        **unknown: Never,
    ) -> None:
        """Choose the step that follows this one. Every step but `end` must call it.

        The call returns, and the rest of this step still runs. Of two calls, the later counts::

            if self.round < self.rounds:
                self.next(self.train, foreach="sites", exclude=["history"])
            else:
                self.next(self.end)

        Args:
            step: A step of this flow, such as `self.train`. From a site, an aggregator step is
                the round's join, and every site must name the same one.
            foreach: The name of an attribute that lists site names. It opens a round in which
                each of them runs `step`, and is the only way from the aggregator to the sites.
            include: The public attributes that go on, among those that exist at the call. A
                fan-out withholds the others from the sites, and the join still has them. Any
                other transition deletes them.
            exclude: The public attributes that do not go on. Give this or `include`, not both.
            require: With `foreach`, the sites without which the round cannot be joined, or
                `"all"`. Giving it, even as `[]`, also says that the join is right without the
                others. Otherwise a join runs without a site only if it reads `inputs.absent`, or
                its source shows that this is safe.
            **unknown: Any other keyword is refused, since it may be a misspelt `exclude`.

        Raises:
            FlowError: If no step is running, or the transition is not allowed. The message has
                the file, the line and the cure.
        """
        active: ActiveStep | None = getattr(self, "_convoy_step", None)
        if active is None:
            raise FlowError("next works only inside a running step. Start the flow with run().")
        caller = sys._getframe(1)
        active.called_at = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        if unknown and (problem := keyword_objection(unknown)):
            raise active.error(problem)
        active.choose(step, foreach, include, exclude, require)

    def run(
        self,
        mode: Literal["sync", "async"] = "sync",
        *,
        resume: "str | Run | None" = None,
        update: Mapping[str, object] | None = None,
        redo: bool = False,
    ) -> "Run":
        """Run the flow on its `runtime`, and return the run's handle.

        Once the run has completed, this object holds the final state. If it fails or is stopped,
        this object holds the last known state, and a federation can go on from there::

            try:
                flow.run()
            except ExperimentFailed as failed:
                flow.run(resume=failed.run_id, update={"rate": 1e-4})

        Args:
            mode: `"sync"` waits for the end, through any outage of the Director, and Ctrl+C stops
                the run. `"async"` returns once the run is stored; this object then gets the state
                at `Run.wait` or `Run.stop`.
            resume: The id or handle of a failed or stopped run, which goes on from its last known
                state with this flow's code and the runtime's policy. This object's attributes
                are not sent again. `LocalRuntime` cannot resume.
            update: With `resume`, attributes to change first. The open round then runs again.
            redo: With `resume`, run the open round again although sites have delivered results.

        Raises:
            FlowError: If the flow has no runtime, breaks a rule, or cannot be sent as it is.
            ExperimentFailed: If the run fails. Under `LocalRuntime` the step's own exception is
                raised instead.
            ExperimentStopped: If the run is stopped from elsewhere.
        """
        refuse_during_import("starts a run")
        if mode not in ("sync", "async"):
            raise ValueError(f'mode must be "sync" or "async", not {mode!r}.')
        if resume is None and (update is not None or redo):
            raise ValueError("update= and redo= apply to a resumed run. Add resume=run_id.")
        if self.runtime is None:
            raise FlowError("The flow has no runtime. Set one: flow.runtime = LocalRuntime(...)")
        run_id: Any = getattr(resume, "id", resume)
        return self.runtime.launch(self, RunRequest(mode == "sync", run_id, update, redo))

    def stop(self) -> None:
        """Stop this flow's latest run, as `Run.stop` does. Harmless once that has ended.

        Afterwards the flow holds the last known state. Raises `FlowError` if it was never run.
        """
        if not hasattr(self, "_convoy_run"):
            raise FlowError("The flow has not been run, so there is nothing to stop.")
        self._convoy_run.stop()


# Functions, because each method of `FLSpec` takes a name away from users' steps and attributes.


def adopt_run(flow: FLSpec, run: "Run") -> None:
    """Make this the flow's latest run, which is the one that `flow.stop()` stops."""
    flow._convoy_run = run


def is_latest_run(flow: FLSpec, run: "Run") -> bool:
    return flow._convoy_run is run


def blank(flow_class: type[Flow], runtime: Runtime, attributes: Mapping[str, object]) -> Flow:
    """An instance with just these attributes, made without calling the user's constructor."""
    flow = object.__new__(flow_class)
    flow._convoy_runtime = runtime
    vars(flow).update(attributes)
    return flow
