"""The policy's rules, in virtual time."""

import math

import pytest
from simulation.world import CRASHED, RAISED, World

from convoyfl import CutoffTimePolicy, PercentagePolicy, Policy, limits
from convoyfl.core.director.waits import describe
from convoyfl.core.watchdog import AwakeClock, Usage, Vitals, Watchdog
from convoyfl.protocol.rules import Rules


def world_with(**seconds):
    world = World(list(seconds))
    world.outcome = lambda site, task: (seconds[site], None)
    return world


def ends_at(world, run="r"):
    assert world.advance(100_000, lambda: not world.director.core.find(run))
    return pytest.approx(world.now, abs=0.3)


def waits(world):
    return [
        wait.sentence for wait in describe(world.director.core, world.state("r"), world.now).waits
    ]


def test_by_default_a_round_waits_for_its_slowest_site():
    world = world_with(a=1, b=5000)
    world.submit("r")
    world.advance(600)
    assert waits(world) == ["waiting for b (running step train): 10 min so far, no deadline"]
    assert ends_at(world) == 5000 and world.joins("r") == ["ab"]


def test_the_cut_off_closes_a_round_that_has_its_minimum():
    world = world_with(a=1, b=2, c=100)
    world.submit("r", cutoff=10, minimum_reporting=1)
    world.advance(4)
    assert waits(world) == ["waiting for c (running step train): 4 s so far, 6 s left"]
    assert ends_at(world) == 10 and world.failures("r") == [("c", "straggler", 1)]


def test_past_the_cut_off_and_below_the_minimum_the_round_goes_on_waiting():
    world = world_with(a=1, b=50, c=100)
    world.submit("r", cutoff=10, minimum_reporting=2)
    assert ends_at(world) == 50 and world.joins("r") == ["ab"]


@pytest.mark.parametrize(
    ("fraction", "least", "joined"), [(0.7, 1, 7), (0.71, 1, 8), (0.1, 4, 4), (0, 99, 10)]
)
def test_a_percentage_closes_the_round_at_the_larger_of_share_and_minimum(fraction, least, joined):
    world = world_with(**{site: index + 1 for index, site in enumerate("abcdefghij")})
    world.submit("r", fraction=fraction, minimum_reporting=least)
    assert ends_at(world) == joined and len(world.joins("r")[0]) == joined


def test_a_required_site_is_never_a_straggler():
    world = world_with(a=1, b=50, c=100)
    world.submit("r", required=["b"], cutoff=10, minimum_reporting=1)
    assert ends_at(world) == 50 and world.joins("r") == ["ab"]


@pytest.mark.parametrize(("failing", "status"), [("ab", "completed"), ("abc", "failed")])
def test_the_default_minimum_is_half_of_the_round_rounded_up(failing, status):
    world = World("abcde")
    world.outcome = lambda site, task: (1, RAISED) if site in failing else (9, None)
    world.submit("r")
    assert (
        ends_at(world) == (9 if status == "completed" else 1) and world.state("r").status == status
    )


def test_a_lost_site_is_waited_for_once():
    world = world_with(a=10, b=10)
    world.submit("r", rounds=5)
    world.advance(1)
    world.envoys["b"].crash()
    # The first round lasts for lost_after and one heartbeat, from the last that was heard.
    assert ends_at(world) == 33 + 4 * 10
    assert world.failures("r") == [("b", "lost", 1)] and world.joins("r") == ["a"] * 5


@pytest.mark.parametrize("phase", [0.1, 1.5, 2.9])
def test_a_site_back_within_lost_after_loses_nothing_whenever_it_left(phase):
    world = world_with(a=1, b=10)
    world.submit("r")
    world.advance(3 + phase)
    world.envoys["b"].is_cut = True
    world.advance(29.9)
    world.envoys["b"].is_cut = False
    world.envoys["b"].beat()
    ends_at(world)
    assert world.failures("r") == [] and len(world.envoys["b"].started) == 1


def test_a_lost_sites_result_counts_if_it_comes_before_the_round_closes():
    world = world_with(a=100, b=10)
    world.submit("r")
    world.advance(1)
    world.envoys["b"].is_cut = True
    world.advance(60)
    world.envoys["b"].is_cut = False
    assert ends_at(world) == 100 and world.joins("r") == ["ab"]
    assert world.failures("r") == [("b", "lost", 1)]


def test_a_round_short_of_its_minimum_waits_for_quorum_timeout():
    world = world_with(a=1, b=10)
    world.submit("r", min_collaborators=2, quorum_timeout=3600)
    world.advance(1)
    world.envoys["b"].crash()
    world.advance(632)
    assert waits(world) == [
        "waiting for b (offline, and needed for the join): 10 min so far, 50 min left"
    ]
    assert ends_at(world) == 33 + 3600 and world.state("r").failure.kind == "lost"


@pytest.mark.parametrize(
    ("minimum", "end", "status"), [(None, 600, "failed"), (1, 34, "completed")]
)
def test_a_new_run_waits_for_all_its_sites_or_for_its_minimum(minimum, end, status):
    world = world_with(a=34, b=1)
    world.envoys["b"].crash()
    world.submit("r", min_collaborators=minimum)
    assert ends_at(world) == end and world.state("r").status == status


def test_the_directors_absence_counts_against_no_site():
    world = world_with(a=100, b=100)
    world.submit("r")
    world.advance(1)
    world.director.crash()
    world.advance(5000)
    world.director.start()
    ends_at(world)
    assert world.failures("r") == [] and len(world.envoys["a"].started) == 1


def test_retries_are_counted_across_a_restart_of_the_director():
    world = World("a")
    world.outcome = lambda site, task: (10, CRASHED)
    world.submit("r", retries=2)
    world.advance(15)
    world.director.crash()
    world.director.start()
    ends_at(world)
    assert [task.attempt for task in world.envoys["a"].started] == [1, 2, 3]


@pytest.mark.parametrize("node", ["envoy", "director"])
def test_restarts_use_no_retries_and_have_a_limit_of_their_own(node):
    world = world_with(a=1000 if node == "envoy" else 1)
    world.step_outcome = lambda run: (1000 if node == "director" else 0, None)
    world.submit("r", retries=0)
    process = world.envoys["a"] if node == "envoy" else world.director
    for _ in range(limits.RESTARTS + 1):
        world.advance(5)
        assert world.state("r").status == "running"
        process.crash()
        process.start()
    world.advance(5)
    assert world.state("r").failure.kind == "crash"


@pytest.mark.parametrize(("a_is_lost", "second_join"), [(False, "a"), (True, "b")])
def test_a_failing_site_rests_unless_the_round_needs_it(a_is_lost, second_join):
    world = World("ab")
    world.outcome = lambda site, task: (60, RAISED) if (site, task.round) == ("b", 1) else (1, None)
    world.submit("r", rounds=2, max_failures=1)
    world.advance(5)
    world.envoys["a"].is_cut = a_is_lost
    ends_at(world)
    assert world.joins("r") == ["a", second_join]


def verdict_after(rules, sample):
    watchdog = Watchdog(rules)
    return next(
        (
            (second, verdict)
            for second in range(2000)
            if (verdict := watchdog.judge(sample(second), 1))
        ),
        None,
    )


@pytest.mark.parametrize(
    ("sample", "second", "limit"),
    [
        (lambda t: Vitals(0, Usage(), 1, True, True), 30, "lost_after"),
        (lambda t: Vitals(0, Usage(), 1, False, False), 30, "lost_after"),
        (lambda t: Vitals(t, Usage(), 1, True, True), 900, "stall_timeout"),
        (lambda t: Vitals(t, Usage(), 0, False, True), 900, "stall_timeout"),
        (lambda t: Vitals(t, Usage(t / 1e5, 0, t // 5), 1, True, True), 900, "stall_timeout"),
        (lambda t: Vitals(t, Usage(cpu=t), 1, True, True), 1000, "step_timeout"),
    ],
    ids=[
        "frozen",
        "frozen while idle",
        "deadlocked",
        "deadlocked while loading",
        "only polls",
        "endless",
    ],
)
def test_a_worker_is_ended_at_its_limit(sample, second, limit):
    when, verdict = verdict_after(Rules(step_timeout=1000), sample)
    assert when == second and limit in verdict


@pytest.mark.parametrize(
    "sample",
    [
        lambda t: Vitals(0, Usage(cpu=t), t // 999, True, True),
        lambda t: Vitals(t, Usage(), 1, False, False),
    ],
    ids=["holds the GIL in one step after another", "idle"],
)
def test_a_healthy_worker_is_never_ended(sample):
    assert verdict_after(Rules(step_timeout=1000), sample) is None


def test_a_pause_does_not_move_the_directors_clock():
    clock = AwakeClock(100, longest_gap=0.5)
    assert [clock.at(reading) for reading in (100.25, 5000, 5000.25)] == [0.25, 0.75, 1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Policy(on_collaborator_error="ignore"),
        lambda: Policy(min_collaborators=0),
        lambda: Policy(min_collaborators=0.5),
        lambda: Policy(retries=-1),
        lambda: Policy(retries=True),
        lambda: Policy(retry_on=["OSError"]),
        lambda: Policy(max_failures=0),
        lambda: Policy(lost_after=0),
        lambda: Policy(lost_after=None),
        lambda: Policy(start_timeout="60"),
        lambda: Policy(step_timeout=math.nan),
        lambda: Policy(stragglers=CutoffTimePolicy),
        lambda: CutoffTimePolicy(-1, 1),
        lambda: CutoffTimePolicy(1, 0),
        lambda: PercentagePolicy(80, 1),
    ],
)
def test_a_nonsense_policy_is_refused_when_it_is_made(make):
    with pytest.raises(ValueError, match="must"):
        make()


def test_a_wait_for_sites_tells_of_the_limit_on_their_steps():
    world = world_with(a=100)
    world.submit("r", step_timeout=600)
    world.advance(10)
    assert "each step may take 10 min" in waits(world)[0]
