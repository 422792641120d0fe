"""The sites of a simulation, in whichever process holds them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from convoyfl.codec.copying import copy_for_join, copy_state
from convoyfl.codec.guard import Guard
from convoyfl.codec.inspector import Inspector
from convoyfl.flow.participants import Collaborator
from convoyfl.flow.recording import recording
from convoyfl.flow.sides import SiteSide
from convoyfl.flow.spec import FLSpec, Runtime, blank
from convoyfl.protocol.jobs import Cursor
from convoyfl.protocol.messages import Metric, TypeRule


@dataclass
class Report:
    """What a site hands to the join: its public attributes, and the step that it named."""

    site: str
    join: str
    attributes: dict[str, Any]
    metrics: list[Metric]
    output: str


@dataclass
class SiteRecipe:
    """What every site of a run starts from."""

    flow_class: type[FLSpec]
    runtime: Runtime
    seed: dict[str, Any]  # the constructor's underscore attributes that site steps name
    type_rule: TypeRule | None
    records_output: bool


class Sites(Protocol):
    """All the sites of one run. Each backend of `LocalRuntime` has its own kind."""

    running: tuple[str, str | None] | None  # the site and step to blame for an exception

    def start(self) -> None:
        """Build every site's private attributes."""

    def run_round(self, cursor: Cursor, names: list[str], sent: dict[str, Any]) -> list[Report]:
        """Run the cursor's step at the named sites, each on its own copy of `sent`.

        The reports are in the order of `names`. A site's exception is raised as it is.
        """

    def close(self) -> None:
        """Let go of all that the sites hold for this run."""


def enforce(guard: Guard, private: dict[str, Any], outgoing: dict[str, Any]) -> None:
    """Raise `Refused` if `outgoing` holds a private object, or a type that the guard forbids."""
    guard.protect(private)
    if guard:  # one with nothing to look for is false, which saves the walk
        Inspector(guard).attributes(outgoing)


class SimulatedSite:
    """One site for the length of a run. `step` is the step that it entered last."""

    def __init__(self, recipe: SiteRecipe, participant: Collaborator) -> None:
        self._recipe = recipe
        self._name = participant.name
        attributes = copy_state(recipe.seed) | {"input": self._name}
        flow = blank(recipe.flow_class, recipe.runtime, attributes)
        self._side = SiteSide(flow, participant.load_private_attributes(), self._enter)
        self.step: str | None = None
        self._guard = Guard([recipe.type_rule], recipe.flow_class.__module__)

    def _enter(self, step: str) -> None:
        self.step = step

    def run(self, cursor: Cursor, own_copy: dict[str, Any]) -> Report:
        """Do the site's part of a round, on a copy of the broadcast that is the site's to keep.

        The report's attributes are still the site's own objects, so copy them for the join.
        """
        side = self._side
        side.receive(own_copy, cursor.filter)
        with recording(self._recipe.records_output) as output:
            join = side.run(cursor.step or "")
        attributes = side.public()
        enforce(self._guard, side.private, attributes)
        return Report(self._name, join, attributes, side.take_metrics(), output())


class InProcessSites:
    """The `Sites` of the default backend, which run one after another on the run's own thread."""

    def __init__(self, recipe: SiteRecipe, participants: Iterable[Collaborator]) -> None:
        self._recipe = recipe
        self._participants = list(participants)
        self._sites: dict[str, SimulatedSite] = {}
        self.running: tuple[str, str | None] | None = None

    def start(self) -> None:
        for each in self._participants:
            self.running = each.name, None
            self._sites[each.name] = SimulatedSite(self._recipe, each)
        self.running = None

    def run_round(self, cursor: Cursor, names: list[str], sent: dict[str, Any]) -> list[Report]:
        reports = []
        for name in names:
            site = self._sites[name]
            own_copy = copy_state(sent)
            try:
                report = site.run(cursor, own_copy)
                # A join may change its inputs in place, and that must not reach the site.
                report.attributes = copy_for_join(report.attributes)
            except BaseException:
                self.running = name, site.step
                raise
            reports.append(report)
        return reports

    def close(self) -> None:
        self._sites.clear()
