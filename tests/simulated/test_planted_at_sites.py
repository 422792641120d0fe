"""The simulation is only worth its cost if it can fail. Each bug planted at a site must be caught.

A bug is a function that stands in for one method. It gets the sound method first, so it can alter
what goes in or what comes out. Each names the promise that the simulation must find broken.
"""

from collections.abc import Callable
from functools import partialmethod
from itertools import pairwise
from typing import NamedTuple
from unittest.mock import patch

import pytest
from msgspec.structs import replace
from simulation.histories import play_all, reorders
from simulation.old_copies import play_old_copies

from convoyfl.core.envoy.commands import Commit, Deliver, RunTask
from convoyfl.core.envoy.conversation import Conversation
from convoyfl.core.envoy.holding import Holding
from convoyfl.core.envoy.site import EnvoyCore
from convoyfl.core.envoy.worker import WorkerSlot, WorkerState

SEEDS = range(3000)


class Bug(NamedTuple):
    owner: type
    method: Callable
    stand_in: Callable
    broken_promise: str

    def plant(self, monkeypatch):
        monkeypatch.setattr(
            self.owner, self.method.__name__, partialmethod(self.stand_in, self.method)
        )


BUGS = []
OLD_COPY_BUGS = []
REORDERING_BUGS = []


def planted(bugs, owner, method, breaks):
    def register(stand_in):
        bug = Bug(owner, getattr(owner, method), stand_in, breaks)
        bugs.append(pytest.param(bug, id=stand_in.__name__))
        return stand_in

    return register


# Results


@planted(BUGS, EnvoyCore, "take_commands", breaks="could lose a state that counts")
def a_result_is_delivered_without_being_kept(core, take_commands):
    return [
        command
        for command, following in pairwise([*take_commands(core), None])
        if not (isinstance(command, Commit) and isinstance(following, Deliver))
    ]


@planted(BUGS, EnvoyCore, "ordered", breaks="a run hung")
def a_lost_result_is_never_sent_again(core, ordered, orders):
    ordered(core, replace(orders, resend=False))


# Consent


@planted(BUGS, EnvoyCore, "reviewed", breaks="a task that it had not agreed to")
def a_site_works_before_its_operator_agrees(core, reviewed, consent):
    is_first_answer = core.consent is None
    reviewed(core, consent)
    if is_first_answer and core.consent and not core.is_willing():
        core._take_part(consent)


@planted(BUGS, EnvoyCore, "ordered", breaks="a site that has not agreed")
def a_held_result_leaves_a_site_that_has_withdrawn(core, ordered, orders):
    ordered(core, orders)
    if orders.resend and not core.is_willing():
        core._deliver_again()


# The worker and the site's state


@planted(BUGS, WorkerSlot, "can_go_on_from", breaks="started from a wrong state")
def a_site_goes_on_from_a_task_that_was_not_counted(worker, can_go_on_from, base):
    return worker.state is not WorkerState.ABSENT


@planted(BUGS, Holding, "go_back_to", breaks="could lose a state that counts")
def a_site_drops_its_base_when_it_takes_a_task(holding, go_back_to, base):
    own = go_back_to(holding, base)
    holding.states = []
    return own


@planted(BUGS, EnvoyCore, "_change_run", breaks="a site is not waiting")
def an_ended_runs_worker_is_left_running(core, change_run, assignment):
    with patch.object(WorkerSlot, "stop", lambda worker: None):
        change_run(core, assignment)


# Random numbers that have left the site


@planted(BUGS, EnvoyCore, "take_commands", breaks="not told of a result")
def a_task_is_not_told_what_has_left_from_its_base(core, take_commands):
    return [
        RunTask(command.task, released=None) if isinstance(command, RunTask) else command
        for command in take_commands(core)
    ]


@planted(BUGS, Holding, "go_back_to", breaks="not told of a result")
def a_site_forgets_what_has_left_with_the_state_that_was_not_counted(holding, go_back_to, base):
    holding.releases = []
    return go_back_to(holding, base)


@planted(BUGS, Holding, "note_release", breaks="not told of a result")
def a_later_result_takes_the_place_of_the_first_that_left(holding, note_release, base, fingerprint):
    holding.releases = []
    note_release(holding, base, fingerprint)


# An old copy of the Director


def with_the_sites_moment(past, holding):
    """A past to which this holding has no objection."""
    return [*past, holding.told_at] if holding and holding.told_at else past


@planted(OLD_COPY_BUGS, EnvoyCore, "_settle", breaks="changed what a site holds")
def a_site_takes_a_settled_run_for_a_new_one(core, settle, settlement):
    settled_before = set(core._settled_runs)
    settle(core, settlement)
    core._settled_runs = settled_before


@planted(OLD_COPY_BUGS, Holding, "objection", breaks="answered another broadcast")
def a_site_takes_tasks_from_a_director_that_does_not_know_its_last(
    holding, objection, task, past, received
):
    return objection(holding, task, with_the_sites_moment(past, holding), received)


@planted(OLD_COPY_BUGS, EnvoyCore, "_settle", breaks="changed what a site holds")
def a_site_settles_on_an_old_copys_word(core, settle, settlement):
    past = with_the_sites_moment(settlement.past, core.holdings.get(settlement.run))
    settle(core, replace(settlement, past=past))


@planted(OLD_COPY_BUGS, Conversation, "has_gone_back", breaks="answered another broadcast")
def a_site_goes_on_with_a_task_whose_id_has_come_to_mean_another(conversation, sound, orders):
    return False


# Messages that overtake each other


@planted(REORDERING_BUGS, Conversation, "is_stale", breaks="refused its own Director")
def overtaken_orders_are_obeyed(conversation, sound, orders):
    return False


@planted(REORDERING_BUGS, Conversation, "_follows_a_gap", breaks="keeps what only a finished run")
def a_settlement_that_went_missing_is_never_asked_for(conversation, sound, orders):
    return False


def is_caught(bug, play, seeds):
    """Whether a history breaks the bug's promise. One that first breaks another does not count."""
    for seed in seeds:
        try:
            play([seed])
        except AssertionError as error:
            if bug.broken_promise in str(error):
                return True
    return False


@pytest.mark.parametrize("bug", BUGS)
def test_the_simulation_catches(bug, monkeypatch):
    bug.plant(monkeypatch)
    assert is_caught(bug, play_all, SEEDS)


@pytest.mark.parametrize("bug", OLD_COPY_BUGS)
def test_histories_with_an_old_copy_of_the_director_catch(bug, monkeypatch):
    bug.plant(monkeypatch)
    assert is_caught(bug, play_old_copies, SEEDS)


@pytest.mark.parametrize("bug", REORDERING_BUGS)
def test_only_histories_that_reorder_catch(bug, monkeypatch):
    bug.plant(monkeypatch)
    play_all(seed for seed in range(300) if not reorders(seed))
    assert is_caught(bug, play_all, filter(reorders, SEEDS))
