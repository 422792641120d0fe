"""The rules of flows. Every test runs in one process, on Ray and in a federation."""

import random

import numpy as np
import pytest
from flows import semantics_flows as flows
from flows.ray_cluster import cluster

from convoyfl import ExperimentFailed, FederatedRuntime, FlowError, LocalRuntime
from convoyfl.testing import Federation

X_AND_Y = {"x": "first", "y": "first"}
ONLY_Y = {"y": "first"}
OWN = {"own": "site"}


@pytest.fixture(scope="module", params=["single_process", "ray", "federated"])
def runtime(request):
    if request.param == "single_process":
        yield LocalRuntime(**flows.participants())
    elif request.param == "ray":
        with cluster({"num_cpus": 2}):
            yield LocalRuntime(**flows.participants(), backend="ray", num_actors=2)
    else:
        with Federation(**flows.participants(), envoy_settings={"share_output": True}) as started:
            yield started.runtime()


@pytest.fixture
def run(runtime):
    def run(flow):
        flow.runtime = runtime
        flow.run()
        return flow

    return run


def test_horizontal_training_gives_the_bits_of_a_plain_loop(run):
    sites = [flows.site_data(n) for n in (1, 2, 3)]
    model = np.zeros(2)
    for _ in range(20):
        pairs = [(site["rows"], site["targets"]) for site in sites]
        models = [model - 0.5 * x.T @ (x @ model - y) / len(x) for x, y in pairs]
        model = flows.fedavg(models, [10, 20, 30])
    assert run(flows.Horizontal()).model.tolist() == model.tolist()
    assert model == pytest.approx([2, -1], abs=0.01)


def test_vertical_sites_keep_their_part_between_fan_outs(run):
    flow = run(flows.Vertical())
    assert flow.found == pytest.approx([1, 2, 3], abs=0.05)
    assert not hasattr(flow, "coefficient")


def test_cyclic_training_visits_one_site_at_a_time(run):
    assert run(flows.Cyclic(trail="")).trail == "abcab"


def test_subsets_come_in_foreach_order_and_sites_remember_across_rounds_they_sat_out(run):
    assert run(flows.Subsets()).results == [
        [("c", [0]), ("a", [0])],
        [("b", [1])],
        [("b", [1, 2]), ("c", [0, 2]), ("a", [0, 2])],
    ]


def test_steps_loop_to_themselves_and_to_start_and_sites_take_their_own_paths(run):
    flow = run(flows.NestedLoops())
    assert flow.log == [(0, 2, [".", ".s", ".ss"]), (1, 2, [".", ".s", ".ss"])]
    assert flow.finished


def test_an_optimizer_keeps_its_model_and_two_names_for_one_model_part(run):
    flow = run(flows.SharedReferences())
    assert flow.results == [[(flows.Model, 11, 0), (flows.Model, 2, 0), (flows.Model, 3, 0)]]
    assert flow.model is flow.best
    assert flow.optimizer.weights is flow.model.weights
    assert flow.model.weights[0] == 0


def test_a_withheld_optimizer_comes_back_with_its_model(run):
    assert run(flows.WithheldOptimizer()).model.weights[0] == 5


def test_checkpoint_keeps_each_steps_state_and_output_and_metrics_are_recorded(runtime):
    flow = flows.Talkative(checkpoint=True)
    flow.runtime = runtime
    handle = flow.run()
    steps = {(each.round, each.origin, each.step): each for each in handle.steps()}
    assert set(steps) == {
        *((0, "aggregator", "start"), (2, "aggregator", "end")),
        *((number, "aggregator", "join") for number in (1, 2)),
        *((number, site, "work") for number in (1, 2) for site in "abc"),
    }
    assert steps[2, "b", "work"].output == "b works on round 1\n"
    assert steps[2, "b", "work"].state()["result"] == 3
    assert "rows" not in steps[2, "b", "work"].state()
    assert steps[1, "aggregator", "join"].output == "joining\n"
    assert steps[1, "aggregator", "join"].state()["results"] == [0]
    assert (flow.results, handle.round, flow._run_id) == ([0, 1], 2, handle.id)
    rows = handle.metrics()
    assert len(rows) == 8
    assert {"round": 2, "origin": "c", "step": "work", "loss": 3} in rows
    assert rows[-1] == {"round": 2, "origin": "aggregator", "step": "join", "total": 9, "absent": 0}


@pytest.mark.parametrize("rule", [{"exclude": ["x"]}, {"include": ("y",)}], ids=str)
def test_a_filter_between_aggregator_steps_deletes_for_good_but_spares_private_ones(run, rule):
    flow = run(flows.Filters(between=rule))
    assert flow.seen["spread"] == ONLY_Y | {"number": 100}
    assert not hasattr(flow, "x")


@pytest.mark.parametrize("rule", [{"exclude": ["x"]}, {"include": ["y"]}], ids=str)
def test_a_filter_at_a_fan_out_withholds_for_that_round_only(run, rule):
    seen = run(flows.Filters(out=rule)).seen
    assert (seen["first"], seen["item"], seen["join"]) == (ONLY_Y, ONLY_Y | OWN, X_AND_Y)
    assert seen["again"] == X_AND_Y | OWN


@pytest.mark.parametrize(
    ("rule", "left"), [({"exclude": ["x"]}, ONLY_Y | OWN), ({"include": ["y"]}, ONLY_Y)], ids=str
)
def test_a_filter_at_a_fan_out_deletes_older_values_at_the_site(run, rule, left):
    assert run(flows.Filters(out={"exclude": []}, out_again=rule)).seen["again"] == left


@pytest.mark.parametrize("rule", [{"exclude": ["x", "own"]}, {"include": ["y"]}], ids=str)
def test_a_filter_between_site_steps_deletes_until_the_name_is_sent_again(run, rule):
    seen = run(flows.Filters(along=rule)).seen
    assert (seen["second"], seen["again"]) == (ONLY_Y | {"number": 1}, X_AND_Y)


@pytest.mark.parametrize("rule", [{"exclude": ["x", "own"]}, {"include": ["y", "notes"]}], ids=str)
def test_a_filter_into_a_join_hides_from_inputs_and_the_sites_next_round(run, rule):
    seen = run(flows.Filters(back=rule)).seen
    assert (seen["item"], seen["join"], seen["again"]) == (ONLY_Y, X_AND_Y, X_AND_Y)


def test_the_later_call_of_next_wins_and_code_after_it_counts(run):
    assert run(flows.TwoCallsOfNext()).results == [[("kept", "late")] * 3]


def test_private_attributes_last_across_rounds_and_stay_with_their_owner(run):
    flow = run(flows.Private())
    assert flow.results == [(2, 1, 1, True), (2, 2, 2, True), (2, 3, 3, True)]
    assert flow.in_item == ["count", "in_item", "input", "result", "results", "round", "sites"]
    assert (flow.count, flow.visits) == (103, "the aggregator's")
    assert not hasattr(flow, "number")


def test_underscore_attributes_stay_with_the_side_that_set_them(run):
    flow = run(flows.Underscores(_given="as built", _unnamed="not for sites"))
    assert flow.results == [(["_given", "_mine"], n, "as built") for n in (1, 2)]
    assert (flow.in_item, flow._secret) == ([], "the aggregator's")
    assert not hasattr(flow, "_mine")


def test_a_join_shares_nothing_with_the_sites_and_its_deletions_reach_only_the_user(run):
    flow = run(flows.Meddling(initial=1))
    assert flow.results == [[(0, "still here", [0, n]) for n in (1, 2, 3)]] * 2
    assert flow.facts == (True, flows.Meddling, False)
    assert flows.public(flow) == ["facts", "results", "round", "shared", "sites"]
    assert flow.shared == [0]


def test_a_site_sees_the_roster_and_no_bookkeeping(run):
    names = ["input", "results", "round", "sites", *flows.site_data(1)]
    assert run(flows.Roster()).results[0][0] == (flows.SITES, sorted(names))


def test_a_global_or_class_attribute_changed_between_runs_is_seen(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(flows, "FACTOR", 10)
        patch.setattr(flows.Scaled, "offset", 5)
        assert run(flows.Scaled()).results == [[15, 25, 35]]
    assert run(flows.Scaled()).results == [[1, 2, 3]]


def test_a_second_run_goes_on_from_the_flow_with_new_site_copies(run):
    assert run(run(flows.Counter(total=0))).results == [(1, 1, 1)]


def test_sites_that_name_different_joins_fail_the_run(run):
    with pytest.raises((FlowError, ExperimentFailed), match="a went to 'join' and b to 'other_"):
        run(flows.Disagreeing())


def test_a_private_object_under_another_name_is_refused(run):
    with pytest.raises((FlowError, ExperimentFailed), match=r"is the private attribute self\.rows"):
        run(flows.Leaking())


def test_random_generators_are_shared_in_one_process_and_each_sites_own_elsewhere(run, runtime):
    last = run(flows.Drawing()).results[-1]
    if isinstance(runtime, FederatedRuntime) or runtime.backend == "ray":
        expected = [stream(seed)[2] for seed in (1, 2, 3)]
    else:
        expected = stream(3)[4:7]
    assert last == expected


def stream(seed):
    python = random.Random(seed)
    numpy = np.random.RandomState(seed)
    return [(python.random(), numpy.rand()) for _ in range(7)]
