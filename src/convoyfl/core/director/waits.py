"""Says what a run is waiting for, since when, and until when."""

from collections import defaultdict

from convoyfl.core.director import start
from convoyfl.core.director.run import ActiveRun
from convoyfl.core.director.scheduler import DirectorCore
from convoyfl.core.director.state import RunState
from convoyfl.errors import AGGREGATOR
from convoyfl.protocol.reports import RunInfo, Wait
from convoyfl.text import duration, listing


def describe(core: DirectorCore, state: RunState, now: float) -> RunInfo:
    """The run as its user sees it. Until it has ended, it always waits for something."""
    round_ = state.round
    return RunInfo(
        id=state.id,
        flow=state.flow,
        owner=state.owner,
        status=state.status,
        generation=state.generation,
        round=state.joined,
        sites=state.sites,
        submitted=state.submitted,
        failure=state.failure,
        open_round=round_.number if round_ else None,
        reported=list(round_.results()) if round_ else [],
        absent=round_.absence_summaries() if round_ else {},
        waits=_waits(core, state, now),
        next_step=state.cursor.step,
    )


def _waits(core: DirectorCore, state: RunState, now: float) -> list[Wait]:
    if state.id in core.queued_since:
        return [_wait_in_queue(core, state, now)]
    run = core.active.get(state.id)
    if run is None:
        return []
    waited = now - run.since
    if state.status == "queued":
        unready = start.unready(state, run.presence)
        left = state.rules.start_timeout - waited
        return [Wait(sites, why, waited, left) for why, sites in _by_reason(run, unready).items()]
    if state.collecting:
        return _round_waits(run, now)
    limit = state.rules.step_timeout
    step_left = None if limit is None else max(limit - waited, 0)
    return [Wait([AGGREGATOR], "running a step", waited, step_left)]


def _wait_in_queue(core: DirectorCore, state: RunState, now: float) -> Wait:
    in_line = [run.state for run in core.active.values()] + core.queue
    ahead = in_line[: [each.id for each in in_line].index(state.id)]
    rivals = [each for each in ahead if not set(each.sites).isdisjoint(state.sites)]
    sites = [site for site in state.sites if any(site in each.sites for each in rivals)]
    reason = f"taken by run {listing(each.id for each in rivals)}"
    return Wait(sites, reason, now - core.queued_since[state.id], None)


def _round_waits(run: ActiveRun, now: float) -> list[Wait]:
    """For sites that are working, those that are offline but not yet lost, and those away."""
    rules = run.state.rules
    rounds = run.rounds
    waits = []
    present = sorted(rounds.pending - rounds.away)
    if working := [site for site in present if run.presence[site].connected]:
        waited = now - run.since
        left = rules.cutoff - waited if rules.cutoff and waited < rules.cutoff else None
        reason = f"running step {run.state.cursor.step}"
        if rules.step_timeout is not None:  # not a deadline, since a task may have several steps
            reason += f"; each step may take {duration(rules.step_timeout)}"
        waits.append(Wait(working, reason, waited, left))
    if offline := [site for site in present if not run.presence[site].connected]:
        envoys = [run.presence[site] for site in offline]
        waited = now - min(envoy.heard for envoy in envoys)
        left = max(envoy.lost_at(rules.lost_after) for envoy in envoys) - now
        waits.append(Wait(offline, "offline", waited, max(left, 0)))
    if rounds.short_since is not None:
        waited = now - rounds.short_since
        for why, sites in _by_reason(run, sorted(rounds.pending & rounds.away)).items():
            reason = f"{why}, and needed for the join"
            waits.append(Wait(sites, reason, waited, rules.quorum_timeout - waited))
    return waits


def _by_reason(run: ActiveRun, sites: list[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for site in sites:
        groups[run.presence[site].why_away(run.state.assignment)].append(site)
    return groups
