"""Large states, many rounds and many sites cost what they must and no more."""

import shutil

import pytest
import torch
from flows.frozen import FineTuning, backbone_with_adapters
from flows.large import Large, peak_bytes
from support import finish, nodes, start


def test_only_what_changed_crosses_the_wire_and_no_change_is_missed(federation, tmp_path):
    flow, link, moved = FineTuning(), federation.envoys["a"].link, []
    flow.model, flow.folder = backbone_with_adapters(), tmp_path
    for event in (run := start(federation, flow, ["a", "b"])).events():
        if event.kind == "output":
            moved.append((link.bytes_down, link.bytes_up))
            (tmp_path / str(len(moved))).touch()
    run.wait(60)
    changed = sum(4 * each.numel() for each in flow.model.parameters() if each.requires_grad)
    for before, after in (moved[0:2], moved[1:3]):
        assert changed < after[0] - before[0] < 1.1 * changed
        assert changed < after[1] - before[1] < 1.1 * changed
    original = backbone_with_adapters()
    original[0][0].weight[3, 3] = flow.model[0][0].weight[3, 3].item()
    assert flow.model[0][0].weight[3, 3] > 1.6
    for (frozen, adapter), (was_frozen, was_adapter) in zip(flow.model, original, strict=True):
        assert torch.equal(frozen.weight, was_frozen.weight) and torch.equal(
            frozen.bias, was_frozen.bias
        )
        assert torch.allclose(adapter.weight, was_adapter.weight + 4 * 5 / 3, atol=1e-5)


def test_a_tensor_over_2_gb_goes_both_ways_without_passing_through_a_nodes_memory(
    new_federation, tmp_path
):
    if shutil.disk_usage(tmp_path).free < 20e9:
        pytest.skip("needs 20 GB of free disk")
    federation = new_federation("a")
    run = start(federation, flow := Large([550_000_000, 75_000_000]))
    assert run.wait(170).failures == [] and flow.gains == {2}
    assert max(peak_bytes(node.pid) for node in nodes(federation)) < 300e6


def test_no_process_grows_over_fifty_rounds_of_a_100_mb_model(new_federation):
    federation, model = new_federation("a"), 100e6
    watched = {"director": federation.director.pid, "envoy": federation.envoys["a"].pid}
    run = start(federation, flow := Large([6_250_000] * 4, rounds=50, watched=watched))
    assert run.wait(170).failures == [] and flow.gains == {100}
    early, late = flow.peaks[9], flow.peaks[-1]
    # Load alone moves the Director's peak by 60 MB. A model kept each round would add 4 GB.
    assert {name: late[name] for name in late if late[name] - early[name] > 1.5 * model} == {}
    assert late["aggregator"] - early["aggregator"] < model / 2


def test_the_aggregators_memory_does_not_grow_with_sites(new_federation):
    federation, model = new_federation("abcdefgh"), 40e6
    finish(federation, few := Large([2_500_000] * 4, rounds=5), ["a", "b"])
    finish(federation, many := Large([2_500_000] * 4, rounds=3))
    assert (few.gains, many.gains) == ({15}, {27})
    growth = many.peaks[-1]["aggregator"] - few.peaks[-1]["aggregator"]
    assert growth < model, "six more sites cost as much as one model"
