"""Shows, before a run of days depends on it, that a flow gives the same result through restarts."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from convoyfl.errors import AGGREGATOR, ExperimentFailed
from convoyfl.flow.handle import Run, StepRecord
from convoyfl.flow.participants import Aggregator, Collaborator
from convoyfl.flow.policy import Policy
from convoyfl.flow.spec import FLSpec
from convoyfl.recovery.comparison import first_difference
from convoyfl.testing.federation import Federation


class _Moment(NamedTuple):
    """A point at which two runs are compared. `state` loads its values only when asked."""

    round: int
    node: str
    step: str
    state: Callable[[], dict[str, object]]

    @property
    def position(self) -> tuple[int, str, str]:
        return self.round, self.node, self.step

    def __str__(self) -> str:
        node = "the aggregator" if self.node == AGGREGATOR else self.node
        return f"round {self.round} at {node}, after step {self.step!r}"


def rehearse(
    make_flow: Callable[[], FLSpec],
    collaborators: Iterable[Collaborator],
    aggregator: Aggregator | None = None,
    **options: Any,
) -> None:
    """Check that restarts do not change what a flow computes. Raises `AssertionError` if they do.

    The flow runs on a real `Federation`: once undisturbed, and once with each site's worker
    restarted after every round and the aggregator's after every step. All that each site hands on,
    the aggregator's state after each step, and the logged metrics must be the same bit for bit.
    The error names the first round, node and attribute that is not, or what could not be brought
    back. If two undisturbed runs differ already, it says that instead::

        def test_the_study_survives_restarts():
            rehearse(lambda: Study(rounds=3), [Collaborator("north", load, path="sample.csv")])

    `make_flow` is called for each run, so it must seed whatever it draws, such as a model's first
    weights. A few rounds on a sample of the data are enough, as long as they pass through each
    step twice. `collaborators` and `aggregator` are as for `Federation`, and `options` are further
    arguments of the runtime, such as `trusted_types`.

    Unless you give a `policy`, the first error at any site ends a run. If the undisturbed run
    fails, its `ExperimentFailed` is raised as it is.
    """
    options.setdefault("policy", Policy(on_collaborator_error="stop"))

    def run() -> Run:
        flow = make_flow()
        flow.runtime = federation.runtime(**options)
        flow.checkpoint = True
        return flow.run()

    settings = {"error_detail": "full"}
    with Federation(collaborators, aggregator, settings) as federation:
        undisturbed = run()
        _restart_nodes(federation, {"CONVOY_REHEARSAL": "1"})  # makes them restart their workers
        try:
            restarted = run()
        except ExperimentFailed as failed:
            raise AssertionError(
                f"With restarts, the run fails in round {failed.round} at {failed.origin}: "
                f"{failed.error_traceback}"
            ) from None
        difference = _compare(undisturbed, restarted)
        if difference is None:
            return

        # Before the restarts are blamed, see whether the flow repeats itself at all.
        _restart_nodes(federation, {})
        if unsteady := _compare(undisturbed, run()):
            raise AssertionError(
                f"Two undisturbed runs already differ, first in {unsteady}. Seed every random "
                "generator, and keep times and other things that vary out of the flow's state."
            )
        raise AssertionError(f"Restarts change the result, first in {difference}.")


def _restart_nodes(federation: Federation, env: dict[str, str]) -> None:
    for node in (federation.director, *federation.envoys.values()):
        node.stop()
        node.start(env)


def _compare(first: Run, second: Run) -> str | None:
    """Where and in what two runs first differ, or None if they do not."""
    for one, other in zip(_moments(first), _moments(second), strict=False):
        if one.position != other.position:
            return f"{one}: the other run is then in {other}"
        if path := first_difference(one.state(), other.state()):
            return f"{one}: {path}"
    return None


def _moments(run: Run) -> Iterator[_Moment]:
    """Each step's state and metrics, in the order in which they came about."""
    logged: dict[tuple[int, str], list[dict[str, Any]]] = {}  # by round and node
    for row in run.metrics():
        logged.setdefault((row["round"], row["origin"]), []).append(row)
    for step in run.steps():
        rows = logged.pop((step.round, step.origin), [])
        yield _Moment(step.round, step.origin, step.step, partial(_values, step, rows))


def _values(step: StepRecord, metrics: list[dict[str, Any]]) -> dict[str, object]:
    """What a step left and logged, under the names that the error gives them."""
    values = {f"self.{name}": value for name, value in step.state().items()}
    for name in dict.fromkeys(name for row in metrics for name in row):
        values[f"the metric {name}"] = [row.get(name) for row in metrics]
    return values
