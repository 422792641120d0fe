"""What `self.next(...)` may ask for, and what it does to the caller's attributes.

A run is always either at the aggregator or at the sites of one round. It begins at the aggregator,
in `start`, and finishes there, after `end`. Each step names its successor with `next`. Where the
two steps run, and whether the call has `foreach`, decide what that means:

    from          to            foreach  meaning              what include or exclude leaves out
    ------------  ------------  -------  -------------------  ----------------------------------
    aggregator    aggregator    no       the flow goes on     is deleted from the flow
    aggregator    collaborator  yes      fan-out: a round     is withheld, and deleted from the
                                         opens                sites' copies; the join has it
    collaborator  collaborator  no       the site goes on     is deleted from the site's copy
    collaborator  aggregator    no       the site reports,    is deleted from the site's copy
                                         and names the join
    aggregator    collaborator  no       refused: no sites are named
    aggregator    aggregator    yes      refused: there is only one aggregator
    collaborator  any           yes      refused: rounds do not nest
    `end`         any           any      refused: the run is over

A join is called with `inputs` and every other step without, so the target must accept that. Only a
fan-out may have `require`. `objection` and `keyword_objection` hold the refusals, both for the
reading of the source before a run (`analysis.py`) and for each call during it.

`next` runs nothing. It leaves a `Cursor`, which the runtime follows once the step has returned. So
a later call replaces an earlier one, and the `foreach` attribute is read only then
(`selected_sites`). `include` and `exclude` choose among the attributes that exist at the call, and
never touch private ones.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from convoyfl.errors import FlowError
from convoyfl.flow.steps import accepts, place_of, steps_of
from convoyfl.protocol.jobs import Cursor
from convoyfl.protocol.messages import Filter, Metric
from convoyfl.text import listing, nearest

PARAMETERS_OF_NEXT = ("step", "foreach", "include", "exclude", "require")


def is_public(name: str) -> bool:
    """Whether an attribute of this name travels, unless it is one of a participant's own."""
    return not name.startswith("_") and name not in ("input", "runtime", "checkpoint", "next")


def filtered_out(names: Iterable[str], rule: Filter) -> list[str]:
    """The public names among these that an `include` or `exclude` removes."""
    if rule.include is not None:
        return [name for name in names if is_public(name) and name not in rule.include]
    if rule.exclude:
        return [name for name in names if is_public(name) and name in rule.exclude]
    return []


def objection(flow_class: type, source: str, target: str, fans_out: bool) -> str | None:
    """Why one step cannot lead to another, with the cure, or None if it can.

    The text goes on from the words "step 'source'".
    """
    here = place_of(flow_class, source)
    there = place_of(flow_class, target)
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


def keyword_objection(keywords: Iterable[str]) -> str | None:
    """Why `next` cannot take these keywords, worded like `objection`, or None if it can.

    OpenFL ignores those that it does not know, so a misspelt `exclude` sends what it should keep.
    """
    unknown = [each for each in keywords if each not in PARAMETERS_OF_NEXT]
    if not unknown:
        return None
    hint = "".join(dict.fromkeys(nearest(each, PARAMETERS_OF_NEXT) for each in unknown))
    return (
        f"gives next {listing(map(repr, unknown))}, but its only keywords are foreach, include, "
        "exclude and require. OpenFL ignores any other, so removing it changes nothing. To hand "
        f"the next step a value, set an attribute on self before the call.{hint}"
    )


@dataclass
class ActiveStep:
    """A step while it runs. It takes the step's calls of `next` and `log_metrics`."""

    flow: object
    name: str
    private: Collection[str]  # the names of the private attributes that are on the flow
    metrics: list[Metric]
    inputs: Sequence[object] = ()  # at a join
    cursor: Cursor | None = None  # what the latest `next` chose
    called_at: str = ""  # that call's file and line
    _removed: dict[str, object] = field(default_factory=dict)  # what that call deleted

    def error(self, problem: str) -> FlowError:
        return FlowError(f"{self.called_at}: step {self.name!r} {problem}")

    def choose(
        self,
        step: Callable[..., object],
        foreach: str | None,
        include: Iterable[str] | None,
        exclude: Iterable[str] | None,
        require: Iterable[str] | str | None,
    ) -> None:
        """Carry out `FLSpec.next`: check the call, apply its filter, and set `cursor`."""
        attributes = vars(self.flow)
        # Of two calls the later counts, so what an earlier one deleted comes back.
        for name, value in self._removed.items():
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
        left_out = [name for name in filtered_out(attributes, rule) if name not in self.private]

        if require is not None and foreach is None:
            raise self.error("gives require= without foreach=. Only a fan-out can require sites.")
        # The type is tested first because an array of names compares element by element.
        if require is not None and not (isinstance(require, str) and require == "all"):
            require = self._names("require", require)

        if foreach is None:
            self._removed = {name: attributes.pop(name) for name in left_out}
            self.cursor = Cursor(target)
        else:
            self._removed = {}
            self.cursor = Cursor(target, foreach, rule, left_out, require, self.name)

    def _target(self, step: Any) -> str:
        """The name under which the flow's class has this bound method."""
        if getattr(step, "__self__", None) is not self.flow:
            raise self.error(
                f"must give next a step of this flow, as in self.next(self.end), and not a "
                f"{type(step).__name__}. If an attribute has the step's name, rename it."
            )
        flow_class = type(self.flow)
        function = step.__func__
        own_name = str(step.__name__)
        if getattr(flow_class, own_name, None) is function:
            return own_name
        # A user's decorator may have wrapped the step in a function of another name.
        names = (name for name in steps_of(flow_class) if getattr(flow_class, name) is function)
        return next(names, own_name)

    def _names(self, keyword: str, given: object) -> list[str]:
        """A keyword's value as a list of plain strings, which NumPy's strings are not."""
        if isinstance(given, Iterable) and not isinstance(given, str):
            names = list(given)
            if all(isinstance(name, str) for name in names):
                return [str(name) for name in names]
        raise self.error(f'must give {keyword} a list of names, as in {keyword}=["name"].')

    def _attributes(self, keyword: str, given: object) -> list[str] | None:
        """The names in `include` or `exclude`, each of which the flow must have."""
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


def selected_sites(flow: object, cursor: Cursor, known: Collection[str], where: str) -> list[str]:
    """The sites that a fan-out's `foreach` attribute names at this moment.

    Raises `FlowError`, beginning with `where`, unless those are one or more of the `known` sites,
    each once, and include all that the fan-out requires.
    """
    foreach = cursor.foreach or ""
    start = f"{where} fans out over self.{foreach}"
    if not hasattr(flow, foreach):
        raise FlowError(
            f"{start}, which is not set. Set it first: self.{foreach} = self.runtime.collaborators"
        )
    value = getattr(flow, foreach)
    # A set has no order, and the order of `foreach` is the order of the join's `inputs`.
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
    if isinstance(cursor.require, list) and (missing := set(cursor.require) - set(sites)):
        raise FlowError(f"{start}, which lacks {listing(sorted(missing))}, named in require=.")
    return sites
