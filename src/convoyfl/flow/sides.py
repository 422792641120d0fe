"""The aggregator's and a site's part of a run. Runtimes carry state between the two."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from convoyfl.aggregation.blame import join_inputs
from convoyfl.codec.copying import deep_copy
from convoyfl.codec.walk import is_mutable_type
from convoyfl.errors import Failure, FlowError
from convoyfl.flow.metrics import running_step
from convoyfl.flow.spec import FLSpec
from convoyfl.flow.steps import location, place_of
from convoyfl.flow.transitions import ActiveStep, filtered_out, is_public, selected_sites
from convoyfl.protocol.jobs import Cursor
from convoyfl.protocol.messages import Filter, Metric
from convoyfl.text import listing


class Inputs(list[Any]):
    """A join's argument: the sites that reported, in `foreach` order. Also indexed by name."""

    def __init__(
        self, items: Iterable[Any] = (), absent: Mapping[str, Failure] | None = None
    ) -> None:
        super().__init__(items)
        self.absent = dict(absent or {})

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        for item in self:
            if item.input == key:
                return item
        if key in self.absent:
            raise KeyError(f"{key} is absent from this round ({self.absent[key].summary})")
        raise KeyError(f"{key} is not in this round, which has {listing(i.input for i in self)}")

    def __contains__(self, key: object) -> bool:
        if isinstance(key, str):
            return any(item.input == key for item in self)
        return super().__contains__(key)


class _Side:
    def __init__(
        self,
        flow: FLSpec,
        private: dict[str, Any],
        on_step: Callable[[str], None] = lambda name: None,
    ) -> None:
        self.flow = flow
        self.private = private
        self.metrics: list[Metric] = []
        self.hidden: list[str] = []  # private attributes that a step of this stretch deleted
        self._on_step = on_step

    def take_metrics(self) -> list[Metric]:
        metrics, self.metrics = self.metrics, []
        return metrics

    def public(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.flow).items() if is_public(name)}

    def _call(self, name: str, *arguments: Any) -> tuple[Cursor, str]:
        """Run a step with the private attributes in place. Also says where it called `next`."""
        flow, attributes = self.flow, vars(self.flow)
        if place_of(type(flow), name) is None:
            raise FlowError(
                f"The run is at the step {name!r}, which {type(flow).__name__} does not have. "
                "Keep that step until the run is past it."
            )
        self._on_step(name)
        shown = [each for each in self.private if each not in self.hidden]
        shadowed = {each: attributes[each] for each in shown if each in attributes}
        attributes.update({each: self.private[each] for each in shown})
        active = flow._convoy_step = ActiveStep(flow, name, shown, self.metrics, *arguments)
        token = running_step.set(active)
        inputs_token = join_inputs.set(active.inputs)
        try:
            getattr(type(flow), name)(flow, *arguments)
        finally:
            join_inputs.reset(inputs_token)
            running_step.reset(token)
            flow._convoy_step = None
            for each in list(self.private):
                if each in attributes:
                    self.private[each] = attributes.pop(each)
                    if each in self.hidden:
                        self.hidden.remove(each)
                elif each not in self.hidden:
                    self.hidden.append(each)
            attributes.update(shadowed)
        if active.cursor is None and name != "end":
            raise FlowError(
                f"{location(type(flow), name)}: step {name!r} returned without calling "
                "self.next(...). Every path through a step but `end` must name the next step."
            )
        return active.cursor or Cursor(None), f"{active.called_at}: step {name!r}"


class AggregatorSide(_Side):
    def step(self, name: str, inputs: Inputs | None = None) -> tuple[Cursor, list[str]]:
        """Run one step. Returns what comes next, with its sites if that is a fan-out."""
        cursor, where = self._call(name) if inputs is None else self._call(name, inputs)
        return cursor, self.sites(cursor, where)

    def sites(self, cursor: Cursor, where: str) -> list[str]:
        if cursor.foreach is None:
            return []
        self.hidden = []
        source: Any = self.flow
        if cursor.foreach in self.private:
            source = type("Private", (), self.private)
        return selected_sites(source, cursor, self.flow.runtime.collaborators, where)

    def broadcast(self, cursor: Cursor) -> dict[str, Any]:
        return {name: value for name, value in self.public().items() if name not in cursor.withheld}


class SiteSide(_Side):
    def receive(self, sent: dict[str, Any], rule: Filter) -> None:
        """Lay a fan-out's attributes, which are now this site's own objects, over its copy."""
        attributes = vars(self.flow)
        for name in filtered_out(list(attributes), rule):
            del attributes[name]
        seen: set[int] = set()
        for name, value in sent.items():
            if name in self.private:
                continue
            # After `self.best = self.model` a site must be able to train one and keep the other.
            is_alias = id(value) in seen and is_mutable_type(type(value))
            attributes[name] = deep_copy(value, {}) if is_alias else value
            seen.add(id(value))

    def run(self, step: str) -> str:
        """Run this site's chain of steps, and return the join that it names."""
        self.hidden = []
        while True:
            following = self._call(step)[0].step
            assert following is not None  # `end` is no collaborator step
            if place_of(type(self.flow), following) == "aggregator":
                return following
            step = following


def agreed_join(joins: Mapping[str, str]) -> str:
    """The one join that every site of a round named."""
    first_site, join = next(iter(joins.items()))
    for site, other in joins.items():
        if other != join:
            raise FlowError(
                f"Sites named different joins: {first_site} went to {join!r} and {site} to "
                f"{other!r}. Make all of a round's paths end in the same aggregator step."
            )
    return join
