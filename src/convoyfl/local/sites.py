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
    seed: dict[str, Any]
    type_rule: TypeRule | None
    records_output: bool


class Sites(Protocol):
    running: tuple[str, str | None] | None  # the site and step to blame for an exception

    def start(self) -> None:
        """Build every site's private attributes."""

    def run_round(self, cursor: Cursor, names: list[str], sent: dict[str, Any]) -> list[Report]: ...

    def close(self) -> None: ...


def enforce(guard: Guard, private: dict[str, Any], outgoing: dict[str, Any]) -> None:
    guard.protect(private)
    if guard:
        Inspector(guard).attributes(outgoing)


class SimulatedSite:
    def __init__(self, recipe: SiteRecipe, participant: Collaborator) -> None:
        self._recipe = recipe
        self._name = participant.name
        flow = blank(
            recipe.flow_class, recipe.runtime, copy_state(recipe.seed) | {"input": self._name}
        )
        self._side = SiteSide(flow, participant.load_private_attributes(), self._enter)
        self.step: str | None = None
        self._guard = Guard([recipe.type_rule], recipe.flow_class.__module__)

    def _enter(self, step: str) -> None:
        self.step = step

    def run(self, cursor: Cursor, own_copy: dict[str, Any]) -> Report:
        """The report's attributes are still the site's own objects."""
        side = self._side
        side.receive(own_copy, cursor.filter)
        with recording(self._recipe.records_output) as output:
            join = side.run(cursor.step or "")
        attributes = side.public()
        enforce(self._guard, side.private, attributes)
        return Report(self._name, join, attributes, side.take_metrics(), output())


class InProcessSites:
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
            site, own_copy = self._sites[name], copy_state(sent)
            try:
                reports.append(report := site.run(cursor, own_copy))
                report.attributes = copy_for_join(report.attributes)  # joins work in place
            except BaseException:
                self.running = name, site.step
                raise
        return reports

    def close(self) -> None:
        self._sites.clear()
