"""The runtimes' keyword arguments, checked and turned into plain data."""

from collections.abc import Callable, Iterable

from convoyfl.codec.vocabulary import dotted
from convoyfl.flow.policy import CutoffTimePolicy, PercentagePolicy, Policy
from convoyfl.protocol.messages import TypeRule
from convoyfl.protocol.names import check_type_rule
from convoyfl.protocol.rules import Rules

# Classes or their dotted names, or just one. `trusted_types` also takes functions.
Types = Iterable[str | Callable[..., object]] | str | type | None


def type_names(keyword: str, given: Types) -> list[str] | None:
    """The dotted names of these types. `keyword` is the argument that an error names."""
    if given is None:
        return None
    items = [given] if isinstance(given, str | type) else list(given)
    if not all(isinstance(item, str) or hasattr(item, "__qualname__") for item in items):
        raise ValueError(f"{keyword} takes classes or their dotted names, not {given!r}.")
    return [item if isinstance(item, str) else dotted(item) for item in items]


def type_rule(allowed: Types, prohibited: Types) -> TypeRule | None:
    """The runtime's rule on what may travel, or None if it forbids nothing."""
    allowed_names = type_names("allowed_data_types", allowed)
    prohibited_names = type_names("prohibited_data_types", prohibited)
    check_type_rule(allowed_names, prohibited_names)
    if allowed_names is None and not prohibited_names:
        return None
    return TypeRule("the runtime", allowed_names, prohibited_names)


def rules_of(policy: Policy, main: str) -> Rules:
    """A policy as the nodes are told it. `main` is their name for the user's `__main__`."""
    stragglers = policy.stragglers
    cutoff = stragglers if isinstance(stragglers, CutoffTimePolicy) else None
    share = stragglers if isinstance(stragglers, PercentagePolicy) else None
    return Rules(
        stop_on_error=policy.on_collaborator_error == "stop",
        min_collaborators=policy.min_collaborators,
        minimum_reporting=getattr(stragglers, "minimum_reporting", None),
        cutoff=cutoff.straggler_cutoff_time if cutoff else None,
        fraction=share.percent_collaborators_needed if share else None,
        retries=policy.retries,
        retry_on=[dotted(kind).replace("__main__.", f"{main}.", 1) for kind in policy.retry_on],
        max_failures=policy.max_failures,
        lost_after=policy.lost_after,
        start_timeout=policy.start_timeout,
        quorum_timeout=policy.quorum_timeout,
        stall_timeout=policy.stall_timeout,
        step_timeout=policy.step_timeout,
    )
