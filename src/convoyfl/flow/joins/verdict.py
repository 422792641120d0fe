"""Whether a join needs all its sites: asked once before the run, and again in an absence."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from convoyfl.flow.analysis import code_of, reachable
from convoyfl.flow.joins.expressions import SITE_RESULT, TooLong
from convoyfl.flow.joins.memory import Instance, Writes
from convoyfl.flow.joins.reading import Attendance, Reading
from convoyfl.flow.joins.statements import Reader
from convoyfl.flow.joins.values import Axis, Doubt, Suspicion, Value, flat, per_site
from convoyfl.flow.steps import accepts, location, place_of, steps_of


def positional_joins(flow_class: type) -> dict[str, Doubt]:
    """The joins that need all their sites whatever the live values will be, each with why."""
    found = {}
    for name, place in steps_of(flow_class).items():
        if place == "aggregator" and accepts(flow_class, name, 1):
            reading = _Walk(Instance(flow_class), {}, Attendance()).read(name)
            certain = [doubt for doubt in reading.doubts if doubt.certain]
            if certain and not reading.reads_absent:
                found[name] = certain[0]
    return found


def steps_before_positional_joins(flow_class: type) -> list[str]:
    """The site steps to which a fan-out may end in a join that needs all its sites."""
    positional = positional_joins(flow_class).keys()
    return [
        step
        for step, place in steps_of(flow_class).items()
        if place == "collaborator"
        and not positional.isdisjoint(reachable(flow_class, step, through=("collaborator",)))
    ]


def doubt_about(
    flow: object, private: Mapping[str, object], site_step: str, join: str, attendance: Attendance
) -> Doubt | None:
    """Why this join cannot run without the absent sites. None if it can, or if it reads `absent`.

    `flow` and `private` are the aggregator's, as the join would find them.
    """
    walk = _Walk(flow, private, attendance)
    reading = walk.read(join, _Walk(flow, {}, attendance).read_sites(site_step))
    if not reading.doubts or reading.reads_absent:
        return None
    # Live values skip branches, and the flow may read `inputs.absent` in one of those.
    if _Walk(Instance(type(flow)), {}, Attendance()).read(join).reads_absent:
        return None
    return next(iter(reading.doubts))


class _Walk:
    """Reads a join, and the steps that may go on to use what it has stored."""

    def __init__(self, flow: object, private: Mapping[str, object], attendance: Attendance) -> None:
        self._reading = Reading(attendance)
        self._reader = Reader(self._reading)
        self._reader.flow = flow
        self._reader.private = dict(private)
        self._memory = self._reader.memory
        self._class = self._reader.flow_class
        self._steps = steps_of(self._class)
        self._visited: set[tuple[str, str]] = set()

    def read(self, join: str, attributes: Mapping[str, Value] = {}) -> Reading:
        """`attributes` describes those of the sites' attributes of which more is known."""
        try:
            self._step(join, _inputs(Axis.REPORTED, attributes))
            reads_absent = self._reading.reads_absent  # a later join's reading of it is no excuse
            self._reader.trusts_state = False
            self._follow(join, self._memory.writes)
            self._reading.reads_absent = reads_absent
        except Exception as error:  # not being able to tell never counts as safe
            is_long = isinstance(error, TooLong | RecursionError)
            self._reading.where = location(self._class, join)
            self._reading.doubt(
                "is too intricate to follow" if is_long else f"could not be followed ({error!r})"
            )
        return self._reading

    def _step(self, name: str, *arguments: Value) -> None:
        step = Value(known=getattr(self._class, name))
        self._reader.call(step, [Value(known=self._reader.flow), *arguments], {})

    def read_sites(self, first: str) -> dict[str, Value]:
        """The attributes by which the sites' results bring in knowledge of all the sites.

        Those are values that a site scales by their number, and lists over them that it hands back.
        """
        reading = self._reading
        flow = self._reader.flow
        self._reader.trusts_state = False
        self._enter_site()
        for name in reachable(self._class, first, through=("collaborator",)):
            if place_of(self._class, name) == "collaborator":
                with suppress(Exception):  # intricate training code says nothing against the join
                    self._step(name)
        written = dict(self._memory.attributes_of(flow))
        found = {}
        for name, value in written.items():
            factor = flat(value).factor
            if factor and factor.suspicion is Suspicion.SITE_COUNT:
                found[name] = Value(reported=True, factor=factor)
        for name, live in vars(flow).items():
            sent = reading.describe(live)
            is_over_sites = sent.is_list and (sent.axis or reading.has_number_for_all(sent))
            if is_over_sites and name not in written:
                found[name] = sent
        return found

    def _enter_site(self) -> None:
        slot = self._memory.slot(self._reader.flow, "input")
        self._memory.writes[slot] = Value(name_of=Axis.REPORTED, each=True)

    def _follow(self, step: str, state: Writes, at_site: Writes | None = None) -> None:
        """Read what may come after a step. `state` is the aggregator's, which no site changes."""
        memory = self._memory
        if step == "end" or not any(value.feels_absence for value in memory.kept(state)):
            return
        for name in code_of(self._class).steps_named_by(step):
            if (step, name) in self._visited:
                continue
            self._visited.add((step, name))
            if self._steps[name] == "collaborator":
                memory.writes = dict(at_site or state)
                self._enter_site()
                self._step(name)
                self._follow(name, state, memory.writes)
            else:
                memory.writes = dict(state)
                # A later round is checked for its own absences when it has any.
                was_later = self._reading.is_later_round
                self._reading.is_later_round = was_later or bool(at_site)
                self._step(name, *([_inputs(Axis.ALL, {})] if at_site else []))
                self._follow(name, memory.writes)
                self._reading.is_later_round = was_later


def _inputs(axis: Axis, attributes: Mapping[str, Value]) -> Value:
    """The description of a join's `inputs`."""
    parts: dict[Any, Value] = {"input": Value(name_of=Axis.REPORTED), **attributes}
    return per_site(Value(known=SITE_RESULT, reported=True, parts=parts), axis, is_list=True)
