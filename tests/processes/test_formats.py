"""What any release stored opens, whole, in this one."""

import pickle
import random
import shutil
from pathlib import Path

import pytest
import torch
from formats import stored_torch
from formats.stored_flow import federation_in
from support import ROOT, convoy, convoy_json, finish, until_all_wait

from convoyfl import Collaborator
from convoyfl.testing import Federation
from convoyfl.version import STORAGE_FORMAT


@pytest.mark.filterwarnings("ignore:The state uses Tally")
@pytest.mark.parametrize("version", range(1, STORAGE_FORMAT + 1))
def test_the_runs_of_every_format_can_be_read_resumed_and_finished(version, tmp_path):
    shutil.copytree(ROOT / "tests" / "formats" / str(version), tmp_path / "stored")
    generator = random.Random(7)
    draws = [generator.random() for _ in range(3)]
    with federation_in(tmp_path / "stored") as federation:
        completed, failed, running = federation.runtime().runs()
        assert (completed.status, failed.status) == ("completed", "failed")
        assert (
            "AssertionError" in failed.failures[0].error_traceback and failed.state()["round"] == 2
        )
        convoy("resume", failed.id, "--identity", federation.identity)
        for run in (completed, running, failed):
            state = run.wait(60).state()
            assert state["model"].tolist() == [10] * 5000 and state["tally"].draws == draws
            assert [row["first"] for row in run.metrics()] == [1, 4, 10]
        until_all_wait(federation)
        site = federation.envoys["a"].folder
        assert [run["results_sent"] for run in convoy_json("envoy", "status", site)["runs"]] == [
            3
        ] * 3
        convoy("envoy", "export", site, completed.id, "--out", tmp_path / "out")
    assert pickle.loads((tmp_path / "out" / "private_attributes.pkl").read_bytes()) == {"tasks": 3}
    assert (tmp_path / "out" / "files" / "notes.txt").read_text() == "round 3"


@pytest.mark.parametrize("version", range(1, STORAGE_FORMAT + 1))
def test_a_run_with_torch_state_goes_on_to_the_undisturbed_result(version, tmp_path):
    shutil.copytree(ROOT / "tests" / "formats" / f"{version}-torch", tmp_path / "stored")
    with stored_torch.federation_in(tmp_path / "stored") as federation:
        (stored,) = federation.runtime().runs()
        model = stored.wait(90).state()["model"]
        assert stored.failures == []
        finish(federation, undisturbed := stored_torch.StoredTorch())
        convoy("envoy", "export", federation.envoys["a"].folder, stored.id, "--out", tmp_path / "o")
    # Not bit for bit: its first rounds ran on whichever machine stored it.
    assert torch.allclose(model.weight, undisturbed.model.weight)
    exported = pickle.loads((tmp_path / "o" / "private_attributes.pkl").read_bytes())
    assert exported["optimizer"].param_groups[0]["params"][0] is exported["head"].weight
    assert exported["schedule"].last_epoch == 4


def with_a_log():
    return {"tasks": 0, "log": Path("log.txt").open("w")}


@pytest.mark.filterwarnings("ignore:The state uses Tally")
def test_what_steps_wrote_under_format_1_outlasts_the_callable_opening_it_again(tmp_path):
    shutil.copytree(ROOT / "tests" / "formats" / "1", tmp_path / "stored")
    for work in (tmp_path / "stored" / "envoys" / "a").glob("work-*"):
        (work / "log.txt").write_text("rounds 1 and 2")
    with Federation([Collaborator("a", with_a_log)], folder=tmp_path / "stored") as federation:
        running = federation.runtime().runs()[-1].wait(60)
        site = federation.envoys["a"].folder
        convoy("envoy", "export", site, running.id, "--out", tmp_path / "out")
    assert (tmp_path / "out" / "files" / "log.txt").read_text() == "rounds 1 and 2"


def test_no_private_key_is_stored_with_them():
    stored = [path for path in (ROOT / "tests" / "formats").glob("[0-9]*/**/*") if path.is_file()]
    assert stored and not [path for path in stored if b"PRIVATE KEY" in path.read_bytes()]
