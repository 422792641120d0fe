"""Runs flows on one machine, as a simulation of a federation."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from inspect import signature
from typing import TYPE_CHECKING, Never
from weakref import WeakValueDictionary

from convoyfl.bundle.collect import Extras, Modules, Paths
from convoyfl.errors import UnknownRun
from convoyfl.flow import analysis
from convoyfl.flow.handle import Run
from convoyfl.flow.options import Types, type_names, type_rule
from convoyfl.flow.participants import Aggregator, Collaborator
from convoyfl.flow.spec import FLSpec, RunRequest, Runtime, adopt_run
from convoyfl.local.run import LocalRun
from convoyfl.local.sites import InProcessSites, SiteRecipe, Sites
from convoyfl.text import nearest

if TYPE_CHECKING:
    from convoyfl.local.ray.pool import Pool


class LocalRuntime(Runtime):
    """Runs a flow on this machine, with simulated sites. It needs no set-up::

        sites = [Collaborator(name, load, path=f"{name}.csv") for name in ("north", "south")]
        flow.runtime = LocalRuntime(collaborators=sites)
        flow.run()

    A flow means the same here as in a federation: each site has its own copy of the state, and
    private attributes stay where they are. But nothing is stored and no fault is survived. A
    step's exception reaches the caller as it is, and there is no `Policy`, resume or skip. To try
    those on one machine, use `convoyfl.testing.Federation`.

    Args:
        aggregator: Needed only if the aggregator has private attributes. Its steps always run in
            this process.
        collaborators: The sites, each with a name of its own.
        backend: `"single_process"` runs the sites one after another, in this process. `"ray"`
            runs them in Ray actors, and needs the `ray` extra.
        allowed_data_types: The only types that may pass between the aggregator and the sites, as
            classes or dotted names. Anything else fails the run, with the attribute's name.
        prohibited_data_types: The types that may not. Give this or `allowed_data_types`.
        trusted_types: As for `FederatedRuntime`. Here it has no effect, since all code is yours.
        files: As for `FederatedRuntime`. With Ray, they are put beside your modules in each actor.
        modules: As for `FederatedRuntime`. Only Ray needs them.
        num_actors: With Ray, the number of actors among which the sites are dealt. The sites of
            one actor run one after another.
        dashboard_host: With Ray, where a cluster that this runtime starts serves Ray's dashboard.
        dashboard_port: Likewise. Without either there is no dashboard.
        **unknown: Any other keyword is a `TypeError`, since it may be a misspelt safeguard.

    Raises:
        ValueError: For a bad argument, or if the sites ask for more CPUs or GPUs than Ray has.
    """

    def __init__(
        self,
        aggregator: Aggregator | None = None,
        collaborators: Iterable[Collaborator] | None = None,
        backend: str = "single_process",
        *,
        allowed_data_types: Types = None,
        prohibited_data_types: Types = None,
        trusted_types: Types = None,
        files: Paths = (),
        modules: Modules = (),
        num_actors: int = 1,
        dashboard_host: str | None = None,
        dashboard_port: int | None = None,
        **unknown: Never,
    ) -> None:
        if unknown:
            name = next(iter(unknown))
            hint = nearest(name, signature(LocalRuntime).parameters)
            raise TypeError(
                f"LocalRuntime has no keyword {name!r}. OpenFL ignores those that it does not "
                "know, so removing it changes nothing. CPUs and GPUs are reserved with "
                f"Collaborator(num_cpus=, num_gpus=).{hint}"
            )
        if backend not in ("single_process", "ray"):
            raise ValueError(f'backend must be "single_process" or "ray", not {backend!r}.')
        self.backend = backend
        self.aggregator = aggregator
        self.collaborators = collaborators or []
        self._type_rule = type_rule(allowed_data_types, prohibited_data_types)
        type_names("trusted_types", trusted_types)  # only checked: here all code is the user's own
        self._extras = Extras.parse(files, modules)
        # Weak, or a loop of runs would keep every flow and its model alive.
        self._runs: WeakValueDictionary[str, Run] = WeakValueDictionary()
        self._pool: Pool | None = None
        if backend == "ray":
            from convoyfl.local.ray.cluster import connect

            if type(num_actors) is not int or num_actors < 1:
                raise ValueError(f"num_actors must be 1 or more, not {num_actors!r}.")
            self._num_actors = num_actors
            self._connect = partial(connect, dashboard_host, dashboard_port)
            self._current_pool()  # refuses impossible requests now, and starts the actors early

    @property
    def aggregator(self) -> str:
        """The aggregator's name. Assign an `Aggregator` to replace it for later runs."""
        return self._aggregator.name

    @aggregator.setter
    def aggregator(self, participant: Aggregator | None) -> None:
        if participant is not None and not isinstance(participant, Aggregator):
            raise TypeError(
                f"aggregator must be an Aggregator, not {participant!r}. For the sites, write "
                "LocalRuntime(collaborators=[...])."
            )
        self._aggregator = participant or Aggregator("aggregator")

    @property
    def collaborators(self) -> list[str]:
        """The sites' names, as a new list. Assign `Collaborator` objects to replace the sites."""
        return [each.name for each in self._collaborators]

    @collaborators.setter
    def collaborators(self, participants: Iterable[Collaborator]) -> None:
        self._collaborators = list(participants)
        for each in self._collaborators:
            if not isinstance(each, Collaborator):
                raise TypeError(
                    f"collaborators must be Collaborator objects, as in Collaborator({each!r})."
                )

    def runs(self) -> list[Run]:
        """The runs whose handle or flow is still around, oldest first."""
        return list(self._runs.values())

    def attach(self, run_id: str) -> Run:
        """The handle of one of `runs`. Raises `LookupError` for any other id."""
        if run_id not in self._runs:
            raise UnknownRun(f"This runtime has no run {run_id!r}.")
        return self._runs[run_id]

    def close(self) -> None:
        """End the Ray actors, which frees what they reserve. A later run starts new ones."""
        if self._pool:
            self._pool.close()
        self._pool = None

    def launch(self, flow: FLSpec, request: RunRequest) -> Run:
        """Carry out `flow.run()`, which is what you call."""
        if request.resume:
            raise ValueError(
                "LocalRuntime keeps nothing to resume from. Call run() again, or rehearse on "
                "convoyfl.testing.Federation."
            )
        for name, count in Counter(self.collaborators).most_common():
            if count > 1:
                raise ValueError(
                    f"{count} collaborators are named {name!r}. Give each its own name."
                )
        analysis.check(type(flow))
        recipe = SiteRecipe(
            type(flow), self, analysis.site_seed(flow), self._type_rule, flow.checkpoint
        )
        make_sites: Callable[[], Sites]
        if self.backend == "ray":
            from convoyfl.local.ray.sites import RaySites

            make_sites = partial(
                RaySites, self._current_pool(), recipe, self._collaborators, self._extras
            )
        else:
            make_sites = partial(InProcessSites, recipe, self._collaborators)
        run = LocalRun(flow, self._aggregator, make_sites, self._type_rule, request.blocking)
        self._runs[run.id] = run
        adopt_run(flow, run)
        run.start()
        return run

    def _current_pool(self) -> "Pool":
        """The actors, replaced if the sites have been changed or Ray has been restarted."""
        job = self._connect()
        # This imports Ray, which reads its settings then. `connect` must have set them first.
        from convoyfl.local.ray.pool import Pool, deal

        plan = deal(self._collaborators, self._num_actors)
        if self._pool is None or (self._pool.job, self._pool.plan) != (job, plan):
            self.close()
            self._pool = Pool(job, plan)
        return self._pool
