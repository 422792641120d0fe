"""The simulation is only worth its cost if it can fail. Each bug planted here must be caught.

These are the Director's. Each is a function that takes the place of one of the Director's own, and
is given that one first, followed by its arguments.
"""

import pytest
from msgspec.structs import replace
from simulation.histories import play_all

from convoyfl.core.director import quorum, resume
from convoyfl.core.director.commands import RunCommands, Send
from convoyfl.core.director.recollection import Recollection
from convoyfl.core.director.rounds import Rounds
from convoyfl.core.director.run import ActiveRun
from convoyfl.director.hub import Hub

BUGS = []


def in_place_of(owner, name):
    def register(bug):
        BUGS.append(pytest.param(owner, name, bug, id=bug.__name__))

    return register


@in_place_of(Hub, "_commit_then")
def orders_go_out_before_the_commit(commit_then, hub, actions, stepped=None):
    orders = [action for action in actions if isinstance(action, Send)]
    hub._carry_out(orders)
    commit_then(hub, [action for action in actions if not isinstance(action, Send)], stepped)


@in_place_of(Hub, "_commit_then")
def a_join_begins_before_the_commit(commit_then, hub, actions, stepped=None):
    jobs = [action for action in actions if not isinstance(action, Send)]
    hub._carry_out(jobs)
    commit_then(hub, [action for action in actions if isinstance(action, Send)], stepped)


@in_place_of(ActiveRun, "result")
def a_stale_attempt_is_accepted(take_result, run, site, result, now):
    present = run.state.task_of(site) or result.task
    take_result(run, site, replace(result, task=present), now)


@in_place_of(ActiveRun, "recover")
def a_restarted_director_forgets_its_join(recover, run, now):
    pass


@in_place_of(Rounds, "_has_quorum")
def a_join_runs_below_its_minimum(has_quorum, rounds):
    return rounds._reported > 0


@in_place_of(Rounds, "_indispensable")
def a_required_site_is_left_behind(indispensable, rounds, round_):
    return []


@in_place_of(Rounds, "take")
def a_sites_base_advances_before_the_join(take, rounds, site, result, now):
    take(rounds, site, result, now)
    if result.failure is None:
        rounds._state.members[site].base = result.task


@in_place_of(Rounds, "_is_fatal")
def a_run_that_must_stop_on_an_error_goes_on(is_fatal, rounds, failure):
    return failure.kind == "policy"


@in_place_of(quorum, "may_leave_stragglers")
def a_straggler_is_left_behind_too_soon(may_leave, rules, sites, reported, elapsed):
    return may_leave(rules, sites, reported + 1, elapsed)


@in_place_of(resume, "begin_generation")
def a_resume_keeps_its_generation(begin_generation, state, request):
    state.generation -= 1
    begin_generation(state, request)


@in_place_of(resume, "needs_revision")
def a_resume_joins_results_from_before_its_update(needs_revision, state, request):
    return False


@in_place_of(resume, "keep_round")
def a_resume_throws_away_the_results_that_it_has(keep_round, state, round_):
    if state.collecting:
        for part in round_.parts.values():
            part.result = None
    keep_round(state, round_)


@in_place_of(RunCommands, "save")
def a_stop_is_not_saved(save, commands):
    if commands._state.status != "stopped":
        save(commands)


@in_place_of(Recollection, "after_saving")
def a_restarted_director_forgets_its_earlier_lives(after_saving, recollection, state, life):
    right = after_saving(recollection, state, life)
    return replace(right, past=right.past[-1:])


@pytest.mark.parametrize(("owner", "name", "bug"), BUGS)
def test_the_simulation_catches(owner, name, bug, monkeypatch):
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: bug(right, *arguments))
    with pytest.raises(AssertionError):
        play_all(range(3000))
