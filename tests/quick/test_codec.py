"""State survives the trip through the codec."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import io
import logging
import pathlib
import random
import re
import typing
import uuid

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from sklearn import (
    cluster,
    compose,
    decomposition,
    ensemble,
    feature_extraction,
    feature_selection,
    gaussian_process,
    linear_model,
    model_selection,
    neighbors,
    neural_network,
    pipeline,
    preprocessing,
    svm,
)

from convoyfl.codec.copying import copy_state
from convoyfl.codec.encoder import pack
from convoyfl.codec.refusal import Refused
from convoyfl.protocol.messages import files_of


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    rate: float
    colour: Colour


class Pair(typing.NamedTuple):
    left: int
    right: str


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.features = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8))
        self.attention = torch.nn.TransformerEncoderLayer(8, 2, 8, dropout=0, activation="gelu")
        self.memory = torch.nn.LSTM(8, 2)
        self.activation = torch.relu

    def forward(self, x):
        return self.activation(self.memory(self.attention(self.features(x)))[0])


def halve(epoch):
    return 0.5**epoch


atoms = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(2**62, 2**300),
    st.floats(allow_nan=False),
    st.text(st.characters()),
    st.binary(max_size=600),
    st.complex_numbers(allow_nan=False),
    st.datetimes(),
)
plain = st.recursive(
    atoms,
    lambda inner: st.one_of(
        st.lists(inner),
        st.tuples(inner, inner),
        st.dictionaries(atoms, inner),
        st.frozensets(atoms),
        st.sets(atoms),
    ),
    max_leaves=20,
)
arrays = hnp.arrays(
    hnp.scalar_dtypes() | hnp.array_dtypes(), hnp.array_shapes(min_dims=0, min_side=0, max_side=7)
)


@given(plain)
def test_plain_data_comes_back_equal(trip, value):
    back = trip(value)
    assert back == value and type(back) is type(value)


@given(arrays, st.sampled_from([np.asarray, np.transpose, np.flip]))
def test_arrays_come_back_bit_for_bit_and_writable(trip, array, view):
    array = np.asarray(view(array))
    back = trip(array)
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())
    assert back.flags.writeable


@pytest.mark.parametrize(
    "value",
    [
        Settings(0.1, Colour.RED),
        Pair(1, "a"),
        Colour,
        halve,
        collections.defaultdict(list, a=[1]),
        collections.OrderedDict(b=1, a=2),
        collections.Counter("aab"),
        collections.deque([1, 2], 5),
        argparse.Namespace(a=1),
        datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC),
        decimal.Decimal("1.5"),
        fractions.Fraction(1, 3),
        pathlib.Path("a/b"),
        uuid.UUID(int=5),
        range(3),
        slice(1, None),
        bytearray(b"abc" * 1000),
        re.compile("a+"),
        logging.getLogger("flow"),
        np.float32(1.5),
        np.str_("a"),
        np.datetime64("2020-01-01"),
        np.dtype("f2"),
        np.float64,
        np.log1p,
        torch.device("cuda", 1),
        torch.bfloat16,
        torch.Size([1, 2]),
        torch.ones(2).max(0),
        pd.Timestamp("2020-01-01", tz="Europe/Paris"),
        pd.Timedelta(1),
        pd.Period("2020-01"),
        pd.Interval(0, 1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_everyday_values_need_no_set_up(trip, value):
    back = trip(value)
    assert back == value and type(back) is type(value)


def test_unusual_arrays_and_generators_travel(trip):
    ragged = np.array([[1], "a", None], dtype=object)
    assert trip(ragged).tolist() == ragged.tolist()
    assert trip(np.array(["a", "bc"], dtype="T")).tolist() == ["a", "bc"]
    assert trip(np.ma.masked_less([1, 2], 2)).tolist() == [None, 2]
    assert trip(io.StringIO("text")).read() == "text"
    for generator in (np.random.default_rng(1), np.random.RandomState(1)):
        assert trip(generator).normal() == generator.normal()


def test_frames_and_sparse_matrices_travel(trip):
    frame = pd.DataFrame(
        {
            "number": [1.0, np.nan],
            "text": ["a", None],
            "kind": pd.Categorical(["x", "y"]),
            "count": pd.array([1, pd.NA], "Int64"),
            "when": pd.date_range("2020", periods=2, tz="UTC"),
            "band": pd.cut([1, 5], [0, 2, 9]),
            "mixed": [pd.NaT, {"a": pd.NA}],
        }
    )
    for each in (
        frame,
        frame.set_index(["kind", "when"]),
        frame.set_index("when"),
        frame.describe(),
    ):
        pd.testing.assert_frame_equal(trip(each), each)
    pd.testing.assert_series_equal(trip(frame["text"]), frame["text"])
    for kind in (
        scipy.sparse.csr_matrix,
        scipy.sparse.coo_array,
        scipy.sparse.lil_array,
        scipy.sparse.dok_array,
    ):
        assert trip(kind(np.eye(3))).toarray().tolist() == np.eye(3).tolist()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [
        linear_model.Lasso(),
        linear_model.SGDClassifier(),
        svm.SVC(),
        neighbors.KNeighborsClassifier(algorithm="kd_tree"),
        ensemble.RandomForestClassifier(3),
        ensemble.GradientBoostingClassifier(n_estimators=3),
        ensemble.HistGradientBoostingClassifier(max_iter=3),
        neural_network.MLPClassifier(max_iter=3),
        gaussian_process.GaussianProcessClassifier(),
        cluster.KMeans(2),
        model_selection.GridSearchCV(linear_model.Ridge(), {"alpha": [1, 2]}, cv=2),
        pipeline.make_pipeline(
            compose.make_column_transformer((preprocessing.StandardScaler(), [0, 1, 2])),
            preprocessing.KBinsDiscretizer(3, encode="onehot-dense"),
            feature_selection.SelectKBest(k=4),
            decomposition.PCA(2),
            linear_model.LogisticRegression(),
        ),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_fitted_estimators_predict_the_same(trip, estimator):
    x = np.random.default_rng(0).normal(size=(40, 3))
    estimator.fit(x, x[:, 0] > 0)
    assert np.array_equal(trip(estimator).predict(x), estimator.predict(x))


def test_a_fitted_vectoriser_travels(trip):
    vectoriser = feature_extraction.text.TfidfVectorizer().fit(["one two", "two three"])
    assert (trip(vectoriser).transform(["two"]) != vectoriser.transform(["two"])).nnz == 0


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.bool, torch.complex64, torch.float8_e4m3fn]
)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 4, 5), (1, 8, 300, 300)])
def test_tensors_keep_their_bits_and_layout(trip, dtype, shape):
    tensor = torch.randn(shape).to(dtype)
    tensor = tensor.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else tensor
    back = trip(tensor)
    assert (back.dtype, back.shape) == (dtype, tensor.shape)
    assert torch.equal(back.to(torch.complex64), tensor.to(torch.complex64))
    assert len(shape) != 4 or back.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.filterwarnings("ignore")
def test_sparse_and_non_leaf_tensors_travel(trip):
    for tensor in (torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()):
        assert torch.equal(trip(tensor).to_dense(), torch.eye(3))
    back = trip(torch.ones(2, requires_grad=True) * 2)
    assert back.is_leaf and back.requires_grad


def test_a_tensor_from_a_gpu_loads_on_a_machine_without_one():
    from convoyfl.frameworks.torch.recipes import make_tensor

    raw = np.ones(2, np.float32).view(np.uint8)
    tensor = make_tensor(raw, torch.float32, [2], None, "cuda:63", False, False)
    assert str(tensor.device) == ("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.mark.filterwarnings("ignore")
def test_a_model_its_optimizer_and_its_schedule_stay_linked(trip):
    model, x = Net(), torch.randn(5, 4)
    optimizer = torch.optim.Adam(model.parameters())
    schedules = torch.optim.lr_scheduler
    parts = [schedules.LambdaLR(optimizer, halve), schedules.CosineAnnealingLR(optimizer, 9)]
    original = model, optimizer, schedules.SequentialLR(optimizer, parts, [1])

    def step(model, optimizer, schedule):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
        schedule.step()
        return [each.tolist() for each in model.state_dict().values()]

    step(*original)
    assert step(*trip(original)) == step(*original)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["quint8", "qint8", "qint32", "quint4x2", "quint2x4"])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 5), (2, 4, 3, 3)])
def test_quantised_tensors_keep_their_type_shape_and_values(trip, name, shape):
    dtype, data = getattr(torch, name), torch.rand(shape)
    tensors = [torch.quantize_per_tensor(data, 0.3, 1, dtype)]
    if shape == (3, 5) and name != "qint32":
        scales = torch.tensor([0.1, 0.2, 0.3])
        tensors.append(torch.quantize_per_channel(data, scales, scales * 2, 0, dtype))
    tensors[0].note = "calibrated"
    for tensor in tensors:
        back = trip(tensor)
        assert (back.dtype, back.shape, back.qscheme()) == (dtype, shape, tensor.qscheme())
        assert torch.equal(back.dequantize(), tensor.dequantize()) and vars(back) == vars(tensor)


@pytest.mark.filterwarnings("ignore")
def test_a_tensor_that_cannot_arrive_whole_is_refused(trip):
    packed = torch.quantize_per_tensor(torch.rand(4, 4), 0.1, 0, torch.quint4x2)
    for tensor, cure in (
        (packed[1:], "whole"),
        (packed.T, "whole"),
        (torch.ones(2).to_mkldnn(), "dense"),
    ):
        with pytest.raises(Refused, match=cure):
            trip(tensor)


def test_torchs_constants_and_generated_functions_travel(trip):
    values = [torch.channels_last, torch.per_channel_symmetric, torch.nn.functional.max_pool2d]
    assert trip(values) == values
    activation = functools.partial(torch.nn.functional.gelu, approximate="tanh")
    assert trip(activation)(torch.ones(1)) == activation(torch.ones(1))


class Proximal(torch.optim.SGD):
    def __init__(self, parameters, pull):
        super().__init__(parameters, 0.1)
        self.pull = pull


@pytest.mark.filterwarnings("ignore")
def test_an_optimizer_keeps_the_attributes_that_its_class_adds(trip):
    optimizer = Proximal(torch.nn.Linear(1, 1).parameters(), 0.5)
    assert trip(optimizer).pull == copy_state({"x": optimizer})["x"].pull == 0.5


def test_cycles_and_shared_objects_keep_their_shape(trip):
    shared, cycle = [1], {}
    cycle["self"] = (cycle, shared)
    first, second = trip([cycle, shared])
    assert first["self"][0] is first and first["self"][1] is second


@pytest.mark.parametrize("length", [10, 1000, 100_000, 1_000_000])
def test_equal_buffers_never_share_memory(trip, length):
    first, second = trip([np.zeros(length), np.zeros(length)])
    first += 1
    assert not second.any() and not trip(np.zeros(length)).any()


def test_frozen_parts_keep_their_hashes_from_round_to_round(blob_store, vocabulary):
    generator = np.random.default_rng(0)
    model = {index: generator.random(size) for index, size in enumerate([2000] * 200 + [200_000])}

    def hand_over():
        model[0] += 1
        packed = pack({"model": model}, blob_store, vocabulary())
        blob_store.settle()
        return files_of(packed)

    hand_over()
    files = hand_over()
    assert files and hand_over() == files


def doubled(number):
    return 2 * number


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("kind", ["partial", "Random", "Counter", "matrix"])
def test_an_attribute_that_would_be_lost_on_the_way_is_refused(trip, kind):
    value = {
        "partial": lambda: functools.partial(doubled, 1),
        "Random": lambda: random.Random(1),
        "Counter": lambda: collections.Counter("aab"),
        "matrix": lambda: np.matrix([[1, 2]]),
    }[kind]()
    assert type(trip(value)) is type(value)
    value.label = "mine"
    with pytest.raises(Refused, match="without its attribute 'label'"):
        trip(value)
