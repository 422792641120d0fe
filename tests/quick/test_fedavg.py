"""`fedavg` on arrays, tensors and real models."""

import weakref
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from flows.semantics_flows import Base, participants
from torch import nn

import convoyfl
from convoyfl import LocalRuntime
from convoyfl.aggregation.trees import Tree
from convoyfl.frameworks.torch import recipes

Pair = namedtuple("Pair", "weight bias")


@pytest.fixture(params=[list, iter])
def fedavg(request):
    """Models that are all at hand and models that come one at a time are summed differently."""
    return lambda models, weights=None: convoyfl.fedavg(request.param(models), weights)


def test_containers_keep_their_kind_and_the_inputs_are_unchanged(fedavg):
    def model(x):
        array = np.full((2, 3), x, np.float32)
        return OrderedDict(layers=[Pair(array, torch.tensor(x))], rest=(x, np.float32(x), "relu"))

    models = [model(1.0), model(5.0)]
    average = fedavg(models, weights=np.array([3, 1]))
    (layer,) = average["layers"]
    assert (type(average), type(layer), average["rest"]) == (OrderedDict, Pair, (2, 2, "relu"))
    assert (layer.weight.dtype, layer.weight.tolist()) == (np.float32, [[2] * 3] * 2)
    assert (layer.bias.shape, layer.bias.item(), type(average["rest"][1])) == ((), 2, np.float32)
    assert [each["layers"][0].weight[0, 0] for each in models] == [1, 5]


def test_keys_are_matched_by_name_and_not_by_order(fedavg):
    assert fedavg([{"a": 0.0, "b": 10.0}, {"b": 20.0, "a": 2.0}]) == {"a": 1, "b": 15}


def test_the_result_shares_no_memory_with_a_lone_input(fedavg):
    array, module = np.ones(3), nn.Linear(2, 2)
    assert not np.shares_memory(fedavg([array]), array)
    assert fedavg([module]).weight.data_ptr() != module.weight.data_ptr()


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float32], ids=str
)
def test_narrow_floats_are_summed_in_a_wider_type_and_keep_their_dtype(fedavg, dtype):
    torch.manual_seed(0)
    models = [(torch.rand(40_000) + 1).to(dtype) for _ in range(64)]
    average = fedavg(models)
    assert average.dtype == dtype
    exact = torch.stack([each.double() for each in models]).mean(0)
    assert torch.equal(average.double(), exact.to(dtype).double())


def test_values_near_the_largest_float16_do_not_overflow(fedavg):
    models = [np.array([60_000], np.float16), np.array([64_000], np.float16)]
    assert fedavg(models, [1000, 1000]) == np.float16(62_000)


def test_integers_are_rounded_and_what_is_the_same_everywhere_keeps_its_bits(fedavg):
    same = {"big": np.array([2**62 + 1]), "frozen": np.array([0.1, -0.0]), "mask": np.array([True])}
    models = [same | {"count": np.array([n], np.uint8)} for n in (250, 251, 251)]
    average = fedavg(models, [1, 3, 3])
    assert (average["count"].dtype, average["count"][0]) == (np.uint8, 251)
    assert all(average[name].tobytes() == same[name].tobytes() for name in same)


def test_an_integer_that_the_inputs_agree_on_stays_exact_beside_one_that_differs(fedavg):
    models = [np.array([2**63 - 1, 2**60 + 1, n]) for n in (0, 2, 4)]
    assert fedavg(models).tolist() == [2**63 - 1, 2**60 + 1, 2]


def test_complex_empty_and_strided_tensors_are_averaged(fedavg):
    def model(x):
        image = torch.arange(24.0).reshape(1, 2, 3, 4) * x
        last = image.to(memory_format=torch.channels_last)
        return [torch.tensor([x * 1j]), torch.empty(0, 2), last, image[0, 0].T.bfloat16()]

    for found, expected in zip(fedavg([model(1.0), model(3.0)]), model(2.0), strict=True):
        assert torch.equal(found, expected)
        assert found.stride() == expected.stride()


def trained_with_batch_norm(batches):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    for _ in range(batches):
        model(torch.randn(8, 2))
    return model


@pytest.mark.parametrize("as_state_dict", [False, True])
def test_batch_norm_statistics_are_averaged_and_its_counter_stays_an_integer(fedavg, as_state_dict):
    one, two = trained_with_batch_norm(2), trained_with_batch_norm(6)
    if as_state_dict:
        state = fedavg([one.state_dict(), two.state_dict()])
    else:
        state = fedavg([one, two]).state_dict()
    counter = state["1.num_batches_tracked"]
    assert (counter.dtype, counter.shape, counter.item()) == (torch.int64, (), 4)
    fresh = trained_with_batch_norm(0)
    fresh.load_state_dict(state, strict=True)
    assert torch.allclose(fresh[1].running_var, (one[1].running_var + two[1].running_var) / 2)


def test_a_module_keeps_its_tied_and_frozen_weights_and_can_be_trained(fedavg):
    def tied():
        model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4))
        model[1].weight = model[0].weight
        model[1].bias.requires_grad_(False)
        model(torch.tensor([1])).sum().backward()
        return model.eval()

    models = [tied(), tied()]
    average = fedavg(models)
    assert average[1].weight is average[0].weight
    assert torch.allclose(average[0].weight, (models[0][0].weight + models[1][0].weight) / 2)
    assert (average.training, average[0].weight.grad) == (False, None)
    average(torch.tensor([1])).sum().backward()
    assert [each.grad is not None for each in average.parameters()] == [True, False]
    state = fedavg([each.state_dict() for each in models])
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()


def test_a_module_that_remembers_an_activation_is_averaged(fedavg):
    models = [nn.Linear(1, 1), nn.Linear(1, 1)]
    for model in models:
        model.last = model(torch.ones(1))
    assert torch.allclose(fedavg(models).bias, (models[0].bias + models[1].bias) / 2)


def test_an_lstm_computes_with_its_averaged_weights(fedavg):
    models, rows = [nn.LSTM(2, 2), nn.LSTM(2, 2)], torch.ones(3, 2)
    expected = nn.LSTM(2, 2)
    expected.load_state_dict(fedavg([each.state_dict() for each in models]))
    assert torch.equal(fedavg(models)(rows)[0], expected(rows)[0])


GOOD = {"w": np.ones(2)}


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"w": np.array([1, np.nan])}, r"model\['w'\] holds NaN in input 2"),
        ({"w": np.array([-np.inf, 1])}, r"model\['w'\] holds infinity in input 2"),
        ({"w": np.ones(1)}, r"model\['w'\] has shape \(1,\) .* in input 2"),
        ({"w": np.ones(2, np.float32)}, r"model\['w'\] .* dtype float32 in input 2"),
        ({"w": torch.ones(2)}, r"model\['w'\] is a Tensor in input 2"),
        ({}, r"[Ii]nput 2 lacks model\['w'\]"),
        (GOOD | {"v": 1}, r"[Ii]nput 2 has model\['v'\]"),
    ],
)
def test_a_bad_input_is_named_with_its_tensor(fedavg, odd, message):
    with pytest.raises(ValueError, match=message):
        fedavg([GOOD, GOOD, odd])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nan_in_a_module_is_refused_even_with_no_weight(fedavg, dtype):
    models = [nn.Linear(2, 2).to(dtype) for _ in range(2)]
    nn.init.constant_(models[1].bias, torch.nan)
    with pytest.raises(ValueError, match=r"model\['bias'\] holds NaN in input 1"):
        fedavg(models, [1, 0])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1], "weight of input 1 is -1"),
        ([float("nan"), 1], "weight of input 0 is nan"),
        ([0, 0], "sum to zero"),
        ([1], "models but 1 weights"),
        ([1, 1, 1], "2 models but 3 weights"),
    ],
)
def test_bad_weights_are_refused(fedavg, weights, message):
    with pytest.raises(ValueError, match=message):
        fedavg([GOOD, GOOD], weights)


def test_nothing_to_average_is_refused(fedavg):
    with pytest.raises(ValueError, match="at least one model"):
        fedavg([])
    with pytest.raises(TypeError, match=r"cannot average model\[0\], a object"):
        fedavg([[object()], [object()]])


def test_a_site_that_returns_nan_leaves_the_last_good_model(fedavg):
    class Diverging(Base):
        def compute(self):
            return self.model + (np.nan if (self.input, self.round) == ("b", 2) else 1)

        def combine(self, inputs):
            self.model = fedavg([each.result for each in inputs])

    flow = Diverging(model=np.zeros(1), rounds=5)
    flow.runtime = LocalRuntime(**participants())
    with pytest.raises(ValueError, match="NaN in site 'b'"):
        flow.run()
    assert flow.model == 2


def test_models_from_a_generator_are_not_all_held_at_once():
    alive, counts = [], []

    def models():
        for number in range(20):
            counts.append(sum(each() is not None for each in alive))
            alive.append(weakref.ref(array := np.full(4, number, np.float32)))
            yield {"w": array}

    assert convoyfl.fedavg(models())["w"].tolist() == [9.5] * 4
    assert max(counts) <= 2


def test_a_generator_may_fill_one_model_again_and_again():
    def models(model):
        for number in (1, 2, 6):
            nn.init.constant_(model.weight, number)
            yield model

    assert convoyfl.fedavg(models(nn.Linear(1, 1)), iter([2, 1, 1])).weight.item() == 2.5


def test_a_tensor_from_a_gpu_site_loads_and_averages_without_a_gpu(fedavg, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    recipe = recipes.recipe_for(torch.ones(2))
    arrived = recipe.make(*("cuda:1" if type(a) is str else a for a in recipe.arguments))
    assert fedavg([arrived, torch.zeros(2)]).tolist() == [0.5, 0.5]


def test_an_average_that_is_a_whole_number_comes_out_exactly(fedavg):
    assert fedavg([np.array([value]) for value in (3.0, 4.0, 5.0)]).tolist() == [4]
    assert fedavg([np.array([1.0]), np.array([11.0])], weights=[7, 3]).tolist() == [4]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_small_model_keeps_its_frozen_bits_shapes_and_independence(dtype):
    frozen = np.array([0.1, -0.0, 1 / 3], dtype)
    models = [{"frozen": frozen.copy(), "w": np.full((2, 1), n, dtype)} for n in (1, 2, 6)]
    average = convoyfl.fedavg(models, [0.3, 0.3, 0.3])
    assert average["frozen"].tobytes() == frozen.tobytes()
    np.testing.assert_allclose(average["w"], np.full((2, 1), 3, dtype), strict=True)
    assert all(array.base is None for array in average.values())


def test_a_large_tensor_has_the_same_average_on_any_number_of_cores(monkeypatch):
    models = list(np.random.default_rng(0).random((3, 1_000_003), np.float32))
    expected = (sum(model.astype(np.float64) for model in models) / 3).astype(np.float32)
    for cores in (1, 4):
        monkeypatch.setattr("os.cpu_count", lambda cores=cores: cores)
        assert convoyfl.fedavg(models).tobytes() == expected.tobytes()


def test_what_would_be_averaged_by_its_keys_or_through_its_mask_is_refused(fedavg):
    with pytest.raises(TypeError, match="weights as a list"):
        fedavg([0.0, 10.0], {1: 90, 2: 10})
    with pytest.raises(TypeError, match="models as a list"):
        convoyfl.fedavg({1: 0.0, 2: 10.0})
    with pytest.raises(ValueError, match="masked values"):
        fedavg([np.ones(2), np.ma.array([1.0, 999.0], mask=[False, True])])


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_the_largest_integers_do_not_wrap_around(fedavg, dtype):
    most = np.iinfo(dtype).max
    (average,) = fedavg([np.array([most], dtype), np.array([most - 1], dtype)])
    assert most - int(average) < 2048


def test_another_way_of_combining_needs_only_its_arithmetic():
    def model(number):
        layer = nn.Linear(1, 1, bias=False)
        nn.init.constant_(layer.weight, number)
        return {"layer": layer, "tied": layer.weight, "rest": (np.full(2, number), number, "relu")}

    tree = Tree([model(1.0), model(2.0), model(90.0)])
    leaves = tree.distinct_leaves()
    median = tree.rebuild(np.asarray(np.median(leaf.arrays(), axis=0)) for leaf in leaves)
    assert len(leaves) == 3
    assert median["layer"].weight.item() == 2
    assert median["tied"].data_ptr() == median["layer"].weight.data_ptr()
    assert median["rest"][0].tolist() == [2, 2]
    assert median["rest"][1:] == (2, "relu")


def test_a_module_beside_something_else_is_named(fedavg):
    with pytest.raises(ValueError, match="model is a str in input 1, but a Linear in input 0"):
        fedavg([nn.Linear(1, 1), "layer"])


def test_arrays_stay_tied_only_if_they_are_tied_in_every_model(fedavg):
    one, three, five = (np.full(2, number) for number in (1.0, 3.0, 5.0))
    always, tied, once = fedavg([[one, one, one], [three, three, five]])
    assert always is tied and tied.tolist() == [2, 2] and once.tolist() == [3, 3]
