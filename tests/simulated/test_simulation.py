"""The promises through random histories, and the faults that those have found."""

from simulation.histories import NO_ROOM, play_all, sites_for
from simulation.old_copies import play_old_copies
from simulation.world import RAISED, World

from convoyfl.core.director.scheduler import DirectorCore
from convoyfl.core.envoy.holding import Safeguards
from convoyfl.core.envoy.site import EnvoyCore
from convoyfl.protocol.messages import Assignment, Consent, Heartbeat, Orders


def test_the_promises_hold_through_random_histories():
    play_all(range(3000))


def test_the_promises_hold_with_a_thousand_sites():
    assert sites_for(seed := 49_999) == 1000
    assert play_all([seed])["events"] > 50_000


def test_no_old_copy_of_the_director_costs_a_site_anything():
    assert play_old_copies(range(1500)) > 1000


def test_an_old_copy_of_a_site_does_not_draw_again_for_a_result_that_it_has_forgotten():
    world = World("a")
    refusals = []
    site = world.envoys["a"]
    world.invariants.refused = refusals.append
    world.submit("r")
    world.advance(9, lambda: site.started)
    copy = dict(site.disk)
    world.step_outcome = lambda run: (0, RAISED)
    world.advance(9)
    site.crash()
    site.disk = copy
    world.step_outcome = lambda run: (0, None)
    site.start()
    world.director.resume("r", update=world.pack("other"))
    world.advance(9)
    assert len(site.started) == 1 and "no record of the result that it sent" in refusals[0]


def test_what_has_left_a_site_is_remembered_after_its_operator_deletes_the_run():
    world = World("a")
    site = world.envoys["a"]
    world.submit("r")
    world.advance(9, lambda: site.started)
    world.step_outcome = lambda run: (0, RAISED)
    world.advance(9)
    site.core.forget(site.core.holdings["r"].emptied())
    world.step_outcome = lambda run: (0, None)
    world.director.resume("r", update=world.pack("other"))
    world.advance(9)
    (join,) = world.unpack(world.state("r").checkpoint).joins
    assert join["a"].released not in (None, join["a"].fingerprint)


def test_accepting_new_data_sets_aside_the_failure_of_a_worker_that_began_before():
    world = World("a")
    site = world.envoys["a"]
    world.step_outcome = lambda run: (5, None)
    world.submit("r")
    world.advance(9, lambda: site.core.worker == "preparing")
    site.worker_died(NO_ROOM)
    site.core.data_accepted()
    world.advance(20)
    assert world.joins("r") == ["a"] and world.failures("r") == []


def test_a_seed_determines_its_history():
    assert play_all(range(100)) == play_all(reversed(range(100)))


def test_a_restarted_directors_orders_outrank_those_of_its_earlier_self():
    world = World("a")
    envoy = EnvoyCore("a", "instance", [], Safeguards())
    world.submit("r")
    earlier = world.director.core
    later = DirectorCore(0)
    earlier.heartbeat("a", envoy.heartbeat(first=True), 0)
    late = [earlier.orders("a") for _ in range(9)][-1]
    later.heartbeat("a", envoy.heartbeat(first=True), 0)
    envoy.ordered(later.orders("a"))
    envoy.ordered(late)
    assert late.assignment and envoy.assignment is None


def test_an_overtaken_heartbeat_is_ignored():
    director = DirectorCore(0)
    director.heartbeat("a", Heartbeat("instance", number=2, busy=False), 0)
    director.heartbeat("a", Heartbeat("instance", number=1, busy=True), 0)
    assert not director.presence["a"].busy


def test_a_full_disk_does_not_cost_a_site_the_result_that_it_had_already_kept():
    world = World("a")
    site = world.envoys["a"]
    world.submit("r", rounds=2)
    world.advance(9, lambda: "r" in site.core.holdings and site.core.holdings["r"].result)
    world.mishap = lambda: NO_ROOM
    site.core.reviewed(Consent(site.core.assignment, "deciding"))
    site.decide("willing")
    world.advance(0.001)
    world.mishap = lambda: None
    world.advance(9)
    assert world.joins("r") == ["a", "a"]


def test_a_site_that_withdraws_and_agrees_again_runs_its_task_once():
    world = World("a")
    site = world.envoys["a"]
    world.submit("r")
    world.advance(9, lambda: site.started)
    core = site.core
    task = site.core.task.id
    assignment = site.core.assignment
    core.reviewed(Consent(assignment, "deciding"))
    core.reviewed(Consent(assignment, "willing"))
    core.worker_ready()
    assert core.worker == "idle", "the download that is under way would start it again"
    core.fetched(task)
    assert core.worker == "busy"


def test_a_run_taken_up_while_an_answer_is_under_way_is_settled_too():
    core = EnvoyCore("a", "1", [], Safeguards())
    assignment = Assignment("run", 1, "user")
    core.ordered(Orders(30, (0, 1), assignment))
    asked = core.heartbeat(first=True)
    core.reviewed(Consent(assignment, "willing"))
    core.ordered(Orders(30, serial=(asked.number, 1)))
    core.ordered(Orders(30, serial=(asked.number, 2)))
    assert not asked.unsettled and core.heartbeat().unsettled == ["run"]
