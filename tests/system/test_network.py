"""Nodes in network namespaces of their own, 100 ms apart, on links that lose 1% of the packets."""

from pathlib import Path

import numpy as np
import pytest
from flows.stateful import Stateful, participants
from support import finish, kinds, start, until, until_all_wait
from support.network import Network, isolated, why_unavailable

from convoyfl import Policy


def run_through_a_partition(folder):
    network, flow = Network("ab"), Stateful(folder, rounds=None)
    with network.federation(folder / "distant", **participants("ab")) as federation:
        run = start(federation, flow, policy=Policy(lost_after=3))
        until(lambda: "b2" in flow.tasks_run())
        with network.partition("b"):
            until(lambda: any(failure[:2] == ("b", "lost") for failure in kinds(run)))
            (folder / "enough").touch()
        run.wait(90)
        until_all_wait(federation)
        assert {failure.kind for failure in run.failures} == {"lost"} and network.packets_lost()
        np.savez(folder / "result", model=flow.model, rounds=run.round)


def test_delay_loss_and_a_partition_do_not_change_the_result(new_federation, tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    code = f"import system.test_network as t; t.run_through_a_partition(t.Path({str(tmp_path)!r}))"
    isolated(code, Path(__file__).parents[1], timeout=150)
    with np.load(tmp_path / "result.npz") as disturbed:
        calm = Stateful(tmp_path, int(disturbed["rounds"]))
        finish(new_federation(**participants("ab")), calm)
        assert disturbed["model"].tobytes() == calm.model.tobytes()
