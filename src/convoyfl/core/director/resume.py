"""What a failed or stopped run keeps when it is resumed.

Each resume begins a *generation*. Task ids include it, so nothing that is still under way from
before can be taken for a new result. The unfinished round, if there is one, goes one of three ways:

    its results are                     so
    not to be trusted, or outdated      it is dropped, and the Aggregator fans out again
    too few, or still coming in         it asks the sites that have no result
    enough, and it had closed           its join runs again, on the stored results
"""

from convoyfl.core.director import quorum
from convoyfl.core.director.state import Member, Part, Phase, Round, RunState, Trigger
from convoyfl.protocol.messages import Resumption, TaskId


def begin_generation(state: RunState, request: Resumption) -> None:
    """Make the run ready for the queue. Raises ValueError, and changes nothing, if it cannot be."""
    if state.status not in ("failed", "stopped"):
        raise ValueError(
            f"Run {state.id} is {state.status}. Only a failed or stopped run can be resumed."
        )
    is_revised = needs_revision(state, request)  # first, as it compares the request with the run
    if experiment := request.experiment:
        state.sites = experiment.sites
        state.rules = experiment.rules
        state.site_code = experiment.site_code
        state.flow = experiment.bundle.flow_class
    # Each site starts with a clean record. One that is dropped keeps its base, in case it returns.
    bases = {site: member.base for site, member in state.members.items()}
    state.members = {site: Member(bases.get(site)) for site in (*bases, *state.sites)}
    state.status = "queued"
    state.failure = None
    state.token = request.token
    state.generation += 1
    state.tries = state.restarts = 0
    state.refused_joins = {}  # the code may have changed, so each join is asked again
    if request.update:
        state.updates.append(request.update)
    if is_revised:
        state.round = None
        state.revise = True
    elif state.round:
        keep_round(state, state.round)


def needs_revision(state: RunState, request: Resumption) -> bool:
    """Whether the Aggregator must hand its state over anew, in place of the unfinished round."""
    if request.update:
        return True
    if state.round is None:
        return False
    # Results that could not be loaded, or that other code made, must not be joined.
    is_unusable = state.failure is not None and state.failure.kind in ("storage", "policy")
    new = request.experiment
    is_outdated = new is not None and (new.site_code, new.sites) != (state.site_code, state.sites)
    return request.redo or is_unusable or is_outdated


def keep_round(state: RunState, round_: Round) -> None:
    """Keep the round's results. Unless it can be joined as it is, ask the other sites again."""
    round_.awaits_all = False
    results = round_.results()
    needed = quorum.minimum(state.rules, len(round_.parts))
    if round_.phase is Phase.JOINING and len(results) >= needed:
        return
    round_.move(Trigger.RESUMED_SHORT)
    task = TaskId(state.id, state.generation, round_.number, 1)
    for site, part in round_.parts.items():
        if site not in results:
            round_.parts[site] = Part(task, message=part.message)
