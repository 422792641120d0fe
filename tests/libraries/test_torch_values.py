"""Values of torch, Lightning and Hugging Face travel, are averaged, and survive restarts."""

import pytest
import torch
from flows.libraries import torch_values
from flows.libraries.torch_values import MAKERS, RoundTrips

from convoyfl import Collaborator, LocalRuntime, fedavg
from convoyfl.codec import libraries
from convoyfl.frameworks.torch import recipes
from convoyfl.recovery.format1 import _Rebuilt
from convoyfl.testing import Federation

pytestmark = [
    pytest.mark.libraries,
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore"),
]


@pytest.fixture(scope="module")
def expected():
    """What the values give if they never leave this process."""
    values = {maker.__name__: torch_values.make(maker) for maker in MAKERS}
    first, second = torch_values.try_all(values), torch_values.try_all(values)
    return [first, first, second, second]


def seen_with(runtime):
    flow = RoundTrips(MAKERS)
    flow.runtime = runtime
    flow.checkpoint = isinstance(runtime, LocalRuntime)
    flow.run()
    return flow.seen


def test_they_cross_a_federation_whose_workers_restart_every_round(expected, monkeypatch):
    monkeypatch.setenv("CONVOY_REHEARSAL", "1")
    with Federation([Collaborator("a")], envoy_settings={"error_detail": "full"}) as federation:
        assert seen_with(federation.runtime()) == expected


@pytest.mark.parametrize("backend", ["single_process", "ray"])
def test_a_simulation_gives_the_same(expected, backend):
    assert seen_with(LocalRuntime(collaborators=[Collaborator("a")], backend=backend)) == expected


def test_every_scheduler_is_among_them():
    tried = {type(each).__name__ for each in torch_values.schedulers()[0]}
    assert set(torch.optim.lr_scheduler.__all__) - tried == {"LRScheduler"}


@pytest.mark.parametrize("maker", [torch_values.compiled, torch_values.checkpointed_dora])
def test_the_average_of_models_has_the_mean_of_their_weights(maker):
    first, second = maker()[0], maker()[0]
    mean = fedavg([first, second])
    for ours, a, b in zip(*(each.parameters() for each in (mean, first, second)), strict=True):
        assert torch.allclose(ours, (a + b) / 2)


@pytest.mark.parametrize(
    "maker", [torch_values.dynamically_quantised, torch_values.statically_quantised]
)
def test_quantised_weights_that_differ_are_not_averaged(maker):
    with pytest.raises(ValueError, match=r"quantised.*differs"):
        fedavg([maker()[0], maker()[0]])


def test_format_1_counts_objects_without_the_recipes_that_it_lacked(vocabulary, monkeypatch):
    private = {maker.__name__: maker()[0] for maker in MAKERS}

    def counted():
        return {key: type(each) for key, each in _Rebuilt(private, vocabulary()).objects.items()}

    with_all = counted()
    monkeypatch.setattr(libraries.adapter("torch"), "recipe", recipes.recipe_for)
    assert counted() == with_all
