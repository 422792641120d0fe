"""What `self.next(...)` may ask for, and what it does to the caller's attributes."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from convoyfl.errors import FlowError
from convoyfl.flow.steps import accepts, place_of, steps_of
from convoyfl.protocol.jobs import Cursor
from convoyfl.protocol.messages import Filter, Metric
from convoyfl.text import listing, nearest


def is_public(name: str) -> bool:
    return not name.startswith("_") and name not in ("input", "runtime", "checkpoint", "next")


def filtered_out(names: Iterable[str], rule: Filter) -> list[str]:
    """The public names among these that an `include` or `exclude` removes."""
    if rule.include is not None:
        return [name for name in names if is_public(name) and name not in rule.include]
    return (
        [name for name in names if is_public(name) and name in rule.exclude] if rule.exclude else []
    )


def objection(flow_class: type, source: str, target: str, fans_out: bool) -> str | None:
    """Why one step cannot lead to another, with the cure."""
    here, there = place_of(flow_class, source), place_of(flow_class, target)
    if source == "end":
        return "calls next, but a run finishes after `end`. Remove the call, or rename the step."
    if there is None:
        hint = "" if hasattr(flow_class, target) else nearest(target, steps_of(flow_class))
        return (
            f"leads to {target!r}, which is not a step. Mark it @aggregator or @collaborator.{hint}"
        )
    if fans_out and here == "collaborator":
        return "uses foreach, but only the aggregator fans out. Remove foreach= from this call."
    if fans_out and there == "aggregator":
        return (
            f"uses foreach, but {target!r} runs at the aggregator. Remove foreach=, or mark "
            f"{target!r} @collaborator."
        )
    if not fans_out and here == "aggregator" and there == "collaborator":
        return (
            f"leads to the collaborator step {target!r} without saying at which sites. Add "
            'foreach="collaborators", naming an attribute that holds site names.'
        )
    if here == "collaborator" and there == "aggregator" and not accepts(flow_class, target, 1):
        return (
            f"leads to {target!r}, which makes that a join. Give it a parameter for the sites' "
            f"results: `def {target}(self, inputs)`."
        )
    if here == there == "aggregator" and not accepts(flow_class, target, 0):
        return (
            f"leads straight to the join {target!r}, so there are no inputs for it. Fan out to "
            "a collaborator step first, or give its parameter a default."
        )
    return None


@dataclass
class ActiveStep:
    """A step while it runs: takes its calls of `next` and `log_metrics`."""

    flow: Any
    name: str
    private: Collection[str]
    metrics: list[Metric]
    inputs: Sequence[Any] = ()  # at a join
    cursor: Cursor | None = None
    called_at: str = ""
    _removed: dict[str, Any] = field(default_factory=dict)

    def error(self, problem: str) -> FlowError:
        return FlowError(f"{self.called_at}: step {self.name!r} {problem}")

    def choose(
        self,
        step: Callable[..., Any],
        foreach: str | None,
        include: Iterable[str] | None,
        exclude: Iterable[str] | None,
        require: Iterable[str] | str | None,
    ) -> None:
        attributes = vars(self.flow)
        for name, value in self._removed.items():  # of two calls, the later wins
            attributes.setdefault(name, value)
        target = self._target(step)
        if problem := objection(type(self.flow), self.name, target, foreach is not None):
            raise self.error(problem)
        if foreach is not None and not isinstance(foreach, str):
            raise self.error(
                "must give foreach the name of an attribute that holds site names, such as "
                'foreach="collaborators", and not the names themselves.'
            )
        if include is not None and exclude is not None:
            raise self.error("gives both include and exclude. Keep one of them.")
        rule = Filter(self._attributes("include", include), self._attributes("exclude", exclude))
        names = [name for name in filtered_out(attributes, rule) if name not in self.private]
        if require is not None and foreach is None:
            raise self.error("gives require= without foreach=. Only a fan-out can require sites.")
        if require is not None and not (isinstance(require, str) and require == "all"):
            require = self._names("require", require)
        if foreach is None:
            self._removed = {name: attributes.pop(name) for name in names}
            self.cursor = Cursor(target)
        else:
            self._removed = {}
            self.cursor = Cursor(target, foreach, rule, names, require, self.name)

    def _target(self, step: Any) -> str:
        if getattr(step, "__self__", None) is not self.flow:
            raise self.error(
                f"must give next a step of this flow, as in self.next(self.end), and not a "
                f"{type(step).__name__}. If an attribute has the step's name, rename it."
            )
        flow_class, function, own_name = type(self.flow), step.__func__, str(step.__name__)
        if getattr(flow_class, own_name, None) is function:
            return own_name
        names = (name for name in steps_of(flow_class) if getattr(flow_class, name) is function)
        return next(names, own_name)

    def _names(self, keyword: str, given: Any) -> list[str]:
        names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
        if names is None or not all(isinstance(name, str) for name in names):
            raise self.error(f'must give {keyword} a list of names, as in {keyword}=["name"].')
        return [str(name) for name in names]

    def _attributes(self, keyword: str, given: Any) -> list[str] | None:
        if given is None:
            return None
        names = self._names(keyword, given)
        for name in names:
            if not hasattr(self.flow, name):
                known = [each for each in vars(self.flow) if is_public(each)]
                raise self.error(
                    f"names {name!r} in {keyword}, but the flow has no such attribute here. Set "
                    f"it before the call, or take it off the list.{nearest(name, known)}"
                )
        return names


def selected_sites(flow: Any, cursor: Cursor, known: Collection[str], where: str) -> list[str]:
    """The sites that a fan-out's `foreach` attribute names now."""
    start = f"{where} fans out over self.{cursor.foreach}"
    if not hasattr(flow, cursor.foreach or ""):
        raise FlowError(
            f"{start}, which is not set. Set it first: "
            f"self.{cursor.foreach} = self.runtime.collaborators"
        )
    value = getattr(flow, cursor.foreach or "")
    if isinstance(value, str | set | frozenset) or not isinstance(value, Collection):
        raise FlowError(f"{start}, which is a {type(value).__name__}. Make it a list of names.")
    sites = [str(site) if isinstance(site, str) else site for site in value]
    if not sites:
        raise FlowError(f"{start}, which is empty. Select at least one site.")
    members = set(known)
    for site in sites:
        if not isinstance(site, str) or site not in members:
            raise FlowError(
                f"{start}, which holds {site!r}. The runtime's sites are {listing(known)}."
                f"{nearest(str(site), known)}"
            )
    if len(set(sites)) < len(sites):
        twice = Counter(sites).most_common(1)[0][0]
        raise FlowError(f"{start}, which names {twice!r} twice. A site runs once in a round.")
    if isinstance(cursor.require, list) and (extra := set(cursor.require) - set(sites)):
        raise FlowError(f"{start}, which lacks {listing(sorted(extra))}, named in require=.")
    return sites
