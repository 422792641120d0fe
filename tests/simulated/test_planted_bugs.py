"""The simulation is only worth its cost if it can fail. Each planted bug must be caught."""

import inspect
import textwrap

import pytest
from simulation.director import Director
from simulation.histories import play_all

from convoyfl.core.director.rounds import Rounds
from convoyfl.core.director.run import ActiveRun
from convoyfl.core.director.scheduler import DirectorCore
from convoyfl.core.director.scribe import Scribe
from convoyfl.core.past import Recollection

BUGS = {
    "a stale attempt is accepted": (
        *(ActiveRun, "result", "task_of(site) != result.task", "task_of(site) is None"),
    ),
    "orders go out before the commit": (Director, "act", "if actions and", "if False and"),
    "a join runs below its minimum": (
        *(Rounds, "review", "if self._reported >= needed and", "if self._reported and"),
    ),
    "a required site is left behind": (Rounds, "review", " and not missing:", ":"),
    "a site's base advances before the join": (
        *(Rounds, "take", "self._reported += 1"),
        "self._reported += 1; self._state.members[site].base = result.task",
    ),
    "a resume keeps its generation": (DirectorCore, "resume", "state.generation += 1", "pass"),
    "a restarted Director forgets its join": (ActiveRun, "recover", "self._drive(now)", "pass"),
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
    "a restarted Director forgets its earlier lives": (
        *(Recollection, "after_saving", "[*self.past, Moment(life, 1)]", "[Moment(life, 1)]"),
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
