"""Random numbers behind a result that has left a site are never drawn for another result."""

import pytest
from flows.noisy import Late, Releasing, secrets
from support import convoy, convoy_json, failure_of, start, until

from convoyfl import Aggregator, Collaborator, ExperimentFailed, Policy


@pytest.fixture(scope="module")
def sites():
    return [Collaborator(name, secrets) for name in "ab"]


def all_differ(lines):
    draws = [draw for line in lines for draw in line]
    return len(set(draws)) == len(draws)


@pytest.mark.parametrize("slip", [1, 2])
def test_another_task_draws_anew_and_the_same_task_repeats(new_federation, sites, tmp_path, slip):
    federation = new_federation(sites)
    flow = Releasing(tmp_path, slip)
    run = failure_of(federation, flow).run_id
    for scale in (2.0, 3.0, 2.0, 1.0):
        with pytest.raises(ExperimentFailed):
            flow.run(resume=run, update={"scale": scale})
        federation.envoys["a"].kill()
        federation.envoys["a"].start()
    (tmp_path / "mended").touch()
    flow.run(resume=run, redo=True)
    draws = flow.noise("a")[: slip + 5]
    *before, first, doubled, tripled, doubled_again, as_at_first, redone = draws
    assert all_differ([*before, first, doubled, tripled])
    assert doubled_again == doubled and as_at_first == redone == first


def test_a_result_that_came_too_late_does_not_lend_its_noise_to_the_next_round(
    new_federation, sites, tmp_path
):
    federation = new_federation(sites, faulty_links=True)
    flow = Late(tmp_path)
    run = start(federation, flow, policy=Policy(lost_after=60))
    late = federation.envoys["a"]
    until((tmp_path / "began-a").exists)
    late.cut()
    (tmp_path / "go").touch()
    until(lambda: convoy_json("envoy", "status", late.folder)["runs"][0]["results_sent"])
    run.skip("a")
    until(lambda: run.round == 1)
    late.restore()
    (tmp_path / "back").touch()
    run.wait(60)
    assert len(flow.noise("a")) == 2 and all_differ(flow.noise("a"))


def test_changed_data_stops_a_site_until_it_is_accepted_and_then_gets_new_noise(
    new_federation, tmp_path
):
    (tmp_path / "secret").write_text("42")
    federation = new_federation([Collaborator("a", secrets, path=str(tmp_path / "secret"))])
    run = failure_of(federation, flow := Releasing(tmp_path, slip=2)).run_id
    (tmp_path / "secret").write_text("1000")
    (tmp_path / "mended").touch()
    with pytest.raises(ExperimentFailed, match=rf"self\.secret.*envoy accept DIR {run}") as caught:
        flow.run(resume=run, redo=True)
    assert (caught.value.origin, caught.value.kind) == ("a", "storage")
    assert "failed at a, though" in convoy("director", "accept", federation.director.folder, run)
    convoy("envoy", "accept", federation.envoys["a"].folder, run)
    flow.run(resume=run)
    assert flow.last == pytest.approx([1000] * 5, abs=10)
    assert len(flow.noise("a")) == 3 and all_differ(flow.noise("a"))


@pytest.mark.parametrize("role", ["envoy", "director"])
def test_an_acceptance_covers_one_change_even_before_any_state_is_saved(
    new_federation, tmp_path, role
):
    (secret := tmp_path / "secret").write_text("42")
    site = Collaborator("a", secrets, path=str(secret) if role == "envoy" else None)
    keeper = Aggregator("", secrets, path=str(secret) if role == "director" else None)
    federation = new_federation([site], aggregator=keeper)
    node = federation.director if role == "director" else federation.envoys["a"]
    run = failure_of(federation, flow := Releasing(tmp_path, slip=2)).run_id
    secret.write_text("1000")
    convoy(role, "accept", node.folder, run)
    # The worker loads the new data, but its step fails, so nothing is saved.
    stumble = {"update": {"scale": None}} if role == "envoy" else {}
    for _ in range(2):
        with pytest.raises(ExperimentFailed) as caught:
            flow.run(resume=run, **stumble)
        assert caught.value.kind == "exception"
    secret.write_text("7000")
    with pytest.raises(ExperimentFailed, match=r"self\.secret came out differently"):
        flow.run(resume=run, **stumble)


def test_the_aggregators_changed_data_is_accepted_at_the_director(new_federation, sites, tmp_path):
    (tmp_path / "secret").write_text("42")
    keeper = Aggregator("", secrets, path=str(tmp_path / "secret"))
    federation = new_federation(sites, aggregator=keeper)
    run = failure_of(federation, flow := Releasing(tmp_path, slip=2)).run_id
    (tmp_path / "secret").write_text("1000")
    (tmp_path / "mended").touch()
    with pytest.raises(ExperimentFailed, match=rf"self\.secret.*director accept DIR {run}"):
        flow.run(resume=run)
    convoy("director", "accept", federation.director.folder, run)
    assert flow.run(resume=run).status == "completed"
