"""The simulation is only worth its cost if it can fail. Each planted bug must be caught."""

import inspect
import textwrap

import pytest
from simulation.director import Director
from simulation.histories import play_all, reorders
from simulation.old_copies import play_old_copies

from convoyfl.core.director.rounds import Rounds
from convoyfl.core.director.run import ActiveRun
from convoyfl.core.director.scheduler import DirectorCore
from convoyfl.core.director.scribe import Scribe
from convoyfl.core.envoy.holding import Holding
from convoyfl.core.envoy.site import EnvoyCore
from convoyfl.core.past import Recollection

BUGS = {
    "a stale attempt is accepted": (
        *(ActiveRun, "result", "task_of(site) != result.task", "task_of(site) is None"),
    ),
    "a result is delivered without being kept": (
        *(EnvoyCore, "_hold", "[Keep(holding), Deliver(result)]", "[Deliver(result)]"),
    ),
    "orders go out before the commit": (Director, "act", "if actions and", "if False and"),
    "a join runs below its minimum": (
        *(Rounds, "review", "if self._reported >= needed and", "if self._reported and"),
    ),
    "a required site is left behind": (Rounds, "review", " and not missing:", ":"),
    "a site goes on from a task that was not counted": (
        *(EnvoyCore, "_begin", " or self._worker_at != task.base", ""),
    ),
    "a site's base advances before the join": (
        *(Rounds, "take", "self._reported += 1"),
        "self._reported += 1; self._state.members[site].base = result.task",
    ),
    "a site drops its base when it takes a task": (
        *(EnvoyCore, "_begin", "holding.states = base", "holding.states = []"),
    ),
    "a lost result is never sent again": (EnvoyCore, "ordered", "orders.resend and", "False and"),
    "a held result leaves a site that has withdrawn": (
        *(EnvoyCore, "ordered", " and self.is_willing()", ""),
    ),
    "a resume keeps its generation": (DirectorCore, "resume", "state.generation += 1", "pass"),
    "a restarted Director forgets its join": (ActiveRun, "recover", "self._drive(now)", "pass"),
    "an ended run's worker is left running": (
        *(EnvoyCore, "_change_run", "self._stop_worker()", "pass"),
    ),
    "a resume joins results from before its update": (
        *(DirectorCore, "resume", "if request.update or (redo and state.round):", "if False:"),
    ),
    "a resume throws away the results that it has": (
        *(DirectorCore, "resume", "p if p.result else Part(fresh)", "Part(fresh)"),
    ),
    "a run that must stop on an error goes on": (
        *(Rounds, "site_failed", " or self._state.rules.stop_on_error", ""),
    ),
    "a straggler is left behind too soon": (
        *(Rounds, "review", "rules, sites, self._reported,", "rules, sites, self._reported + 1,"),
    ),
    "a stop is not saved": (Scribe, "end", "self.save()", "pass"),
    "a site works before its operator agrees": (
        *(EnvoyCore, "reviewed", "if not self.is_willing():", "if False:"),
    ),
    "a task is not told what has left from its base": (
        *(EnvoyCore, "_run_when_ready", "RunTask(self.task, released)", "RunTask(self.task, None)"),
    ),
    "a site forgets what has left along with the state that was not counted": (
        *(EnvoyCore, "_begin", "holding.states = base"),
        "holding.states = base; holding.releases = []",
    ),
    "a later result takes the place of the first that left": (
        *(EnvoyCore, "worker_finished", "holding.released_from(self.task.base) is None", "True"),
    ),
    "a restarted Director forgets its earlier lives": (
        *(Recollection, "after_saving", "[*self.past, Moment(life, 1)]", "[Moment(life, 1)]"),
    ),
}

OLD_COPY_BUGS = {
    "a site takes a settled run for a new one": (
        *(EnvoyCore, "_settle", "self._settled.add(settlement.run)", "pass"),
    ),
    "a site takes tasks from a Director that does not know its last": (
        *(Holding, "objection_to_director", "not includes(past, self.told_at)", "False"),
    ),
    "a site settles on an old copy's word": (
        *(EnvoyCore, "_settle", " and not holding.objection_to_director(settlement.past)", ""),
    ),
    "a site goes on with a task whose id now means another": (
        *(EnvoyCore, "ordered", " or has_gone_back", ""),
    ),
}

REORDERING_BUGS = {
    "overtaken orders are obeyed": (
        *(EnvoyCore, "ordered", "if serial <= self._obeyed:", "if False:"),
    ),
    "a settlement that went missing is never asked for": (
        *(EnvoyCore, "ordered", "self._ask_from = self._beats + 1", "pass"),
    ),
}


def plant(monkeypatch, owner, method, right, wrong):
    function = getattr(owner, method)
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(right) == 1, "the code has changed: plant this bug anew"
    scope = {}
    exec(source.replace(right, wrong), function.__globals__, scope)
    monkeypatch.setattr(owner, method, scope[method])


@pytest.mark.parametrize("bug", BUGS)
def test_the_simulation_catches(bug, monkeypatch):
    plant(monkeypatch, *BUGS[bug])
    with pytest.raises(AssertionError):
        play_all(range(3000))


@pytest.mark.parametrize("bug", OLD_COPY_BUGS)
def test_histories_with_an_old_copy_of_the_director_catch(bug, monkeypatch):
    plant(monkeypatch, *OLD_COPY_BUGS[bug])
    with pytest.raises(AssertionError):
        play_old_copies(range(3000))


@pytest.mark.parametrize("bug", REORDERING_BUGS)
def test_only_histories_that_reorder_catch(bug, monkeypatch):
    plant(monkeypatch, *REORDERING_BUGS[bug])
    play_all(seed for seed in range(1000) if not reorders(seed))
    with pytest.raises(AssertionError):
        play_all(filter(reorders, range(3000)))
