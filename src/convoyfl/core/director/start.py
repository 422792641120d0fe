"""The wait for sites with which a new or resumed run begins."""

from collections.abc import Mapping

from msgspec.structs import replace

from convoyfl.core.director.presence import Presence
from convoyfl.core.director.scribe import Scribe
from convoyfl.core.director.state import RunState
from convoyfl.text import duration, listing


def unready(state: RunState, links: Mapping[str, Presence]) -> list[str]:
    """The sites that keep a starting run waiting."""
    # A resumed run may have been going on without a lost site, and may do so again.
    excused, assignment = state.generation > 1, state.assignment
    return [
        site
        for site in state.sites
        if state.members[site].refusal is None
        and not (excused and links[site].lost)
        and not (links[site].answer(assignment) == "willing" and links[site].is_up)
    ]


def review(scribe: Scribe, waited: float) -> bool:
    """Start the run, fail it or leave it waiting. Returns whether it has started."""
    state, links = scribe.state, scribe.links
    refusals = [r for site in state.sites if (r := state.members[site].refusal)]
    needed = min(state.rules.min_collaborators or len(state.sites), len(state.sites))
    awaited = unready(state, links)
    if len(state.sites) - len(refusals) < needed:
        scribe.fail(replace(refusals[0], kind="policy"))
    elif len(state.sites) - len(refusals) - len(awaited) >= needed:
        state.status = "running"
        scribe.record("started")
        for refusal in refusals:
            scribe.record("failure", "going on without it", refusal.origin, refusal)
    elif waited >= state.rules.start_timeout:
        reasons = listing(f"{site} ({links[site].why_away(state.assignment)})" for site in awaited)
        text = (
            f"The run waited {duration(state.rules.start_timeout)} (start_timeout) for "
            f"{reasons}. Resume it when they are ready, or set min_collaborators."
        )
        scribe.fail(scribe.failure(awaited[0], "lost", text))
    return state.status == "running"
