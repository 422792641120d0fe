"""The aggregator's and a site's part of a run. Runtimes carry state between the two.

A *side* is one participant's copy of the flow together with its private attributes. Every runtime
runs steps through these classes, which is why a flow means the same under each.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar, overload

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

if TYPE_CHECKING:
    import typing_extensions

    # The default lets users write a bare `Inputs`. Python's own TypeVar takes one from 3.13 on.
    Item = typing_extensions.TypeVar("Item", bound=FLSpec, default=FLSpec)
else:
    Item = TypeVar("Item", bound=FLSpec)


class Inputs(list[Item]):
    """What a join receives: a list of the sites that reported, in `foreach` order.

    Each item is a copy of the flow with one site's public attributes, and its name in `input`.
    Nothing is merged into `self`, and changes to an item never reach its site::

        @aggregator
        def join(self, inputs: Inputs) -> None:
            self.losses = {each.input: each.loss for each in inputs}
            if "north" in inputs:
                self.reference = inputs["north"].loss
            for site, failure in inputs.absent.items():
                print(site, "is absent:", failure.summary)
            self.next(self.end)

    In a federation a site may be absent, which shortens the list and shifts its positions. So
    divide by `len(inputs)` and find sites by name. A name that is not in the list raises a
    `KeyError` that says why.

    With `Inputs[Self]`, a type checker knows the items' attributes as it knows those of `self`.

    Attributes:
        absent: The `Failure` of each site that the round selected but that did not report.
    """

    def __init__(
        self, items: Iterable[Item] = (), absent: Mapping[str, Failure] | None = None
    ) -> None:
        super().__init__(items)
        self.absent: dict[str, Failure] = dict(absent or {})

    @overload
    def __getitem__(self, key: SupportsIndex | str, /) -> Item: ...
    @overload
    def __getitem__(self, key: slice, /) -> list[Item]: ...
    def __getitem__(self, key: SupportsIndex | str | slice, /) -> Item | list[Item]:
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
    """A copy of the flow, and the private attributes that are on it only while a step runs.

    `on_step` is told each step's name before that step runs.
    """

    def __init__(
        self,
        flow: FLSpec,
        private: dict[str, Any],
        on_step: Callable[[str], None] = lambda name: None,
    ) -> None:
        self.flow = flow
        self.private = private
        self.metrics: list[Metric] = []
        # Private attributes that a step has deleted. They keep their values in `private`, and
        # come back after the next fan-out.
        self.hidden: list[str] = []
        self._on_step = on_step

    def take_metrics(self) -> list[Metric]:
        """The metrics that were logged since the last call."""
        metrics = self.metrics
        self.metrics = []
        return metrics

    def public(self) -> dict[str, Any]:
        """The attributes that may travel. Between steps, no private one is among them."""
        return {name: value for name, value in vars(self.flow).items() if is_public(name)}

    def _call(self, name: str, inputs: Inputs | None = None) -> tuple[Cursor, str]:
        """Run a step with the private attributes in place. Also says where it called `next`."""
        flow = self.flow
        if place_of(type(flow), name) is None:
            raise FlowError(
                f"The run is at the step {name!r}, which {type(flow).__name__} does not have. "
                "Keep that step until the run is past it."
            )
        self._on_step(name)

        attributes = vars(flow)
        shown = [each for each in self.private if each not in self.hidden]
        # A private attribute covers a public one of the same name, for the length of the step.
        shadowed = {each: attributes[each] for each in shown if each in attributes}
        attributes.update({each: self.private[each] for each in shown})

        arguments = () if inputs is None else (inputs,)
        active = ActiveStep(flow, name, shown, self.metrics, () if inputs is None else inputs)
        flow._convoy_step = active
        step_token = running_step.set(active)
        inputs_token = join_inputs.set(active.inputs)
        try:
            getattr(type(flow), name)(flow, *arguments)
        finally:
            join_inputs.reset(inputs_token)
            running_step.reset(step_token)
            flow._convoy_step = None
            self._take_private_back(attributes)
            attributes.update(shadowed)

        if active.cursor is None and name != "end":
            raise FlowError(
                f"{location(type(flow), name)}: step {name!r} returned without calling "
                "self.next(...). Every path through a step but `end` must name the next step."
            )
        return active.cursor or Cursor(None), f"{active.called_at}: step {name!r}"

    def _take_private_back(self, attributes: dict[str, Any]) -> None:
        """Move the private attributes off the flow, as the step has rebound or deleted them."""
        for name in list(self.private):
            if name in attributes:
                self.private[name] = attributes.pop(name)
                if name in self.hidden:
                    self.hidden.remove(name)
            elif name not in self.hidden:
                self.hidden.append(name)


class AggregatorSide(_Side):
    """Runs the `@aggregator` steps, one for each call, since the runtime saves state between."""

    def step(self, name: str, inputs: Inputs | None = None) -> tuple[Cursor, list[str]]:
        """Run one step. Returns what comes next, with its sites if that is a fan-out."""
        cursor, where = self._call(name, inputs)
        return cursor, self.sites(cursor, where)

    def sites(self, cursor: Cursor, where: str) -> list[str]:
        """The sites that the cursor fans out to, if any. An error begins with `where`."""
        if cursor.foreach is None:
            return []
        self.hidden = []
        source: object = self.flow
        if cursor.foreach in self.private:  # which is not on the flow between steps
            source = type("Private", (), self.private)
        return selected_sites(source, cursor, self.flow.runtime.collaborators, where)

    def broadcast(self, cursor: Cursor) -> dict[str, Any]:
        """The attributes that this fan-out sends to its sites."""
        return {name: value for name, value in self.public().items() if name not in cursor.withheld}


class SiteSide(_Side):
    """Runs a site's tasks: for each, `receive` and then `run`. The copy lasts the whole run."""

    def receive(self, sent: dict[str, Any], rule: Filter) -> None:
        """Lay a fan-out's attributes over this site's copy. The site keeps `sent`'s objects."""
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
            cursor, _ = self._call(step)
            following = cursor.step
            assert following is not None  # `end` is no collaborator step
            if place_of(type(self.flow), following) == "aggregator":
                return following
            step = following


def agreed_join(joins: Mapping[str, str]) -> str:
    """The one join that every site of a round named. Raises `FlowError` if they differ."""
    first_site, join = next(iter(joins.items()))
    for site, other in joins.items():
        if other != join:
            raise FlowError(
                f"Sites named different joins: {first_site} went to {join!r} and {site} to "
                f"{other!r}. Make all of a round's paths end in the same aggregator step."
            )
    return join
