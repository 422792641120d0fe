"""The aggregator's private attributes are guarded where they would reach someone else."""

import pytest
from flows.aggregators_data import Choosing, ChoosingByVariable, Reporting, participants

from convoyfl import ExperimentFailed, FlowError, LocalRuntime
from convoyfl.testing import Federation


@pytest.fixture(scope="module")
def federation():
    with Federation(**participants()) as started:
        yield started


@pytest.fixture(params=["local", "federated"])
def new_runtime(request):
    if request.param == "local":
        return local
    return request.getfixturevalue("federation").runtime


def local(**options):
    return LocalRuntime(**participants(), **options)


def run(flow, runtime):
    flow.runtime = runtime
    flow.run()
    return flow


def refusal_of(flow, runtime):
    with pytest.raises((FlowError, ExperimentFailed)) as caught:
        run(flow, runtime)
    failure = runtime.attach(flow._run_id).failures[-1]
    assert (failure.origin, failure.kind) == ("aggregator", "policy")
    return str(caught.value)


@pytest.mark.parametrize(
    ("choice", "visited"),
    [("members", "cab"), ("cohort", "ba"), ("array", "bca"), ("slice", "bc"), ("part", "c")],
)
def test_a_private_list_of_sites_may_be_fanned_out_over(new_runtime, choice, visited):
    flow = run(Choosing(choice), new_runtime())
    assert flow.visited == [visited, visited]
    assert "".join(flow.chosen_in[1]) == visited


def test_so_it_may_where_the_source_does_not_name_the_attribute(new_runtime):
    assert run(ChoosingByVariable("cohort"), new_runtime()).visited == ["ba", "ba"]


def test_a_list_of_all_the_sites_is_no_secret(new_runtime):
    assert run(Choosing("cohort", also="members"), new_runtime()).extra == ["c", "a", "b"]


@pytest.mark.parametrize("name", ["suspects", "site_of_row", "people", "shares", "settings"])
def test_whatever_says_more_than_who_takes_part_is_refused(new_runtime, name):
    refusal = refusal_of(Choosing(also=name), new_runtime())
    assert f"self.extra is the private attribute self.{name}" in refusal


def test_a_dict_is_refused_though_its_keys_are_fanned_out_over(new_runtime):
    assert "is the private attribute self.shares" in refusal_of(Choosing("shares"), new_runtime())


def test_a_type_rule_holds_for_a_private_list_of_sites(new_runtime):
    refusal = refusal_of(Choosing("array"), new_runtime(prohibited_data_types=["numpy.ndarray"]))
    assert "self.chosen_in[0] is a numpy.ndarray" in refusal


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_local_run_may_give_its_owner_their_own_data(mode):
    flow = Reporting(also="settings", withheld=["extra"])
    flow.checkpoint = True
    flow.runtime = local()
    flow.run(mode).wait()
    assert (flow.report, flow.extra["token"]) == ({"rounds": 2}, "secret")


def test_a_federation_does_not_give_the_runs_owner_the_operators_data(federation):
    refusal = refusal_of(flow := Reporting(), federation.runtime())
    assert "self.report is the private attribute self.tally" in refusal
    assert "the run's owner receives" in refusal and not hasattr(flow, "report")
    refusal = refusal_of(
        flow := Choosing(also="settings", withheld=["extra"]), federation.runtime()
    )
    assert "the run's owner receives" in refusal and not hasattr(flow, "extra")
