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
    parts = state.round.parts if state.round else {}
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
        open_round=state.round.number if state.round else None,
        reported=[site for site, part in parts.items() if part.result],
        absent={site: part.absent.summary for site, part in parts.items() if part.absent},
        waits=_waits(core, state, now),
        next_step=state.cursor.step,
    )


def _waits(core: DirectorCore, state: RunState, now: float) -> list[Wait]:
    if state.id in core.queued_since:
        ahead = [run.state for run in core.active.values()] + core.queue
        ahead = ahead[: [each.id for each in ahead].index(state.id)]
        rivals = [each for each in ahead if not set(each.sites).isdisjoint(state.sites)]
        sites = [site for site in state.sites if any(site in each.sites for each in rivals)]
        reason = f"taken by run {listing(each.id for each in rivals)}"
        return [Wait(sites, reason, now - core.queued_since[state.id], None)]
    run = core.active.get(state.id)
    if run is None:
        return []
    waited, rules = now - run.since, state.rules
    if state.status == "queued":
        groups = _by_reason(run, start.unready(state, run.links))
        return [Wait(s, why, waited, rules.start_timeout - waited) for why, s in groups.items()]
    if state.round is None or state.round.closed:
        left = None if rules.step_timeout is None else max(rules.step_timeout - waited, 0)
        return [Wait([AGGREGATOR], "running a step", waited, left)]
    return _round_waits(run, now)


def _round_waits(run: ActiveRun, now: float) -> list[Wait]:
    rules, waited, waits = run.state.rules, now - run.since, []
    present = sorted(run.rounds.pending - run.rounds.away)
    if working := [site for site in present if run.links[site].connected]:
        left = rules.cutoff - waited if rules.cutoff and waited < rules.cutoff else None
        reason = f"running step {run.state.cursor.step}"
        if rules.step_timeout is not None:  # no deadline of the round's: a task has several steps
            reason += f"; each step may take {duration(rules.step_timeout)}"
        waits.append(Wait(working, reason, waited, left))
    if silent := [site for site in present if not run.links[site].connected]:
        links = [run.links[site] for site in silent]
        left = max(link.lost_at(rules.lost_after) for link in links) - now
        waits.append(Wait(silent, "offline", now - min(link.heard for link in links), max(left, 0)))
    if run.short_since is not None:
        short = now - run.short_since
        for why, sites in _by_reason(run, sorted(run.rounds.pending & run.rounds.away)).items():
            reason = f"{why}, and needed for the join"
            waits.append(Wait(sites, reason, short, rules.quorum_timeout - short))
    return waits


def _by_reason(run: ActiveRun, sites: list[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for site in sites:
        groups[run.links[site].why_away(run.state.assignment)].append(site)
    return groups
