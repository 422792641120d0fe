"""The wait for sites with which a new or resumed run begins."""

from collections.abc import Mapping

from msgspec.structs import replace

from convoyfl.core.director.commands import RunCommands
from convoyfl.core.director.presence import Presence
from convoyfl.core.director.state import RunState
from convoyfl.protocol.events import Started
from convoyfl.text import duration, listing


def unready(state: RunState, presence: Mapping[str, Presence]) -> list[str]:
    """The sites that keep a starting run waiting."""
    assignment = state.assignment

    def is_awaited(site: str) -> bool:
        envoy = presence[site]
        if state.members[site].refusal:
            return False
        # A resumed run may have been going on without a lost site, and may do so again.
        if envoy.lost and state.generation > 1:
            return False
        return not (envoy.is_up and envoy.answer(assignment) == "willing")

    return list(filter(is_awaited, state.sites))


def review(
    state: RunState, presence: Mapping[str, Presence], commands: RunCommands, waited: float
) -> bool:
    """Start the run, fail it or leave it waiting. Returns whether it has started."""
    refusals = [refusal for site in state.sites if (refusal := state.members[site].refusal)]
    possible = len(state.sites) - len(refusals)
    needed = min(state.rules.min_collaborators or len(state.sites), len(state.sites))
    awaited = unready(state, presence)
    if possible < needed:
        commands.fail(replace(refusals[0], kind="policy"))
    elif possible - len(awaited) >= needed:
        state.status = "running"
        commands.record(Started(round=state.current_round))
        for refusal in refusals:
            commands.record_failure(refusal, refusal.origin, "going on without it")
    elif waited >= state.rules.start_timeout:
        reasons = (f"{site} ({presence[site].why_away(state.assignment)})" for site in awaited)
        text = (
            f"The run waited {duration(state.rules.start_timeout)} (start_timeout) for "
            f"{listing(reasons)}. Resume it when they are ready, or set min_collaborators."
        )
        commands.fail(commands.failure(awaited[0], "lost", text))
    return state.status == "running"
