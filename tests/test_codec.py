"""State survives the trip, and no bytes can turn into code."""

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
import os
import pathlib
import re
import subprocess
import sys
import threading
import tracemalloc
import typing
import uuid
import zlib

import msgspec
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import HealthCheck, given, settings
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

from convoyfl.codec import nodes
from convoyfl.codec.decoder import load
from convoyfl.codec.encoder import pack
from convoyfl.codec.guard import Guard, UnknownType
from convoyfl.codec.refusal import Refused
from convoyfl.codec.shelf import Shelf
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.errors import StorageError
from convoyfl.messages import Blob, Packed, TypeRule, files_of, new_hash

properties = settings(deadline=None, suppress_health_check=list(HealthCheck), database=None)


def vocabulary(trusted=()):
    return Vocabulary(__name__, lambda module: False, (), trusted)


@pytest.fixture
def shelf(tmp_path):
    (tmp_path / "blobs").mkdir()
    return Shelf(tmp_path / "blobs")


@pytest.fixture
def trip(shelf):
    def there_and_back(value, trusted=()):
        packed = pack({"x": value}, shelf, vocabulary(trusted))
        shelf.settle()
        return load(packed, Shelf(shelf.folder), vocabulary(trusted))["x"]

    return there_and_back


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


@properties
@given(plain)
def test_plain_data_comes_back_equal(trip, value):
    back = trip(value)
    assert back == value and type(back) is type(value)


@properties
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
    from convoyfl.codec.tensors import make_tensor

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
def test_hugging_face_models_travel(trip):
    import peft
    import transformers

    small = {"vocab_size": 20, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8}
    bert = transformers.BertForSequenceClassification(transformers.BertConfig(**small))
    gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(**small))
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**small, intermediate_size=8))
    tokens = torch.tensor([[1, 2, 3]])
    for model in (bert, gpt, peft.get_peft_model(llama, peft.LoraConfig(task_type="CAUSAL_LM"))):
        expected = model.eval()(tokens, output_hidden_states=True).logits
        assert torch.equal(trip(model)(tokens).logits, expected)
    back = trip(gpt)
    assert back.lm_head.weight is back.transformer.wte.weight
    optimizer = torch.optim.AdamW(bert.parameters())
    assert (
        trip(transformers.get_linear_schedule_with_warmup(optimizer, 2, 9)).lr_lambdas[0](1) == 0.5
    )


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


def every_byte(packed, shelf):
    skeleton, *buffers = (shelf.get(blob).tobytes() for blob in (packed.skeleton, *packed.buffers))
    return b"".join([zlib.decompress(skeleton[1:]) if skeleton[:1] == b"z" else skeleton, *buffers])


def test_of_a_slice_only_its_own_elements_leave(shelf):
    rows = np.frombuffer(b"-public-" * 100 + b"-SECRET-" * 100, np.int64).reshape(2, 100).copy()
    frame = pd.DataFrame({"id": ["public", "SECRET"], "n": [1, 2], "x": rows[:, 0]})
    slices = [
        rows[0],
        rows.T[:, :1],
        torch.from_numpy(rows)[0],
        frame[:1],
        frame.set_index(["id", "n"])[:1],
    ]
    records = np.array([(1, b"SECRET", 2)] * 50, "i4,S6,i4")
    slices += [records[["f0", "f2"]], records[["f0"]][0], np.ma.masked_array(records["f1"], True)]
    sent = every_byte(pack({"x": slices}, shelf, vocabulary()), shelf)
    assert b"-public-" in sent and b"SECRET" not in sent


def test_frozen_parts_keep_their_hashes_from_round_to_round(shelf):
    generator = np.random.default_rng(0)
    model = {index: generator.random(size) for index, size in enumerate([2000] * 200 + [200_000])}

    def hand_over():
        model[0] += 1
        packed = pack({"model": model}, shelf, vocabulary())
        shelf.settle()
        return files_of(packed)

    hand_over()
    assert hand_over() == hand_over()


class Sneaky:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def touch(path):
    pathlib.Path(path).touch()


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (Sneaky(os.system, ("true",)), "self.x is a test_codec.Sneaky that needs posix.system"),
        (Sneaky(touch, ("marker",)), 'trusted_types=["test_codec.touch"]'),
        (
            {"tools": [1, subprocess.Popen]},
            "self.x['tools'][1] is a builtins.type that needs subprocess.Popen",
        ),
        (argparse.Namespace(text=functools.partial(print)), "self.x.text is a functools.partial"),
        (threading.Lock(), "self.x is a _thread.lock, which cannot be turned into data"),
        (lambda: 1, "Define it with `def`"),
        (functools.reduce(lambda inner, _: [inner], range(300), []), "nested more than 200 levels"),
    ],
    ids=range(7),
)
def test_anything_else_is_refused_at_the_sender(trip, value, words):
    with pytest.raises(Refused, match=re.escape(words)):
        trip(value)


def test_the_line_that_a_refusal_gives_admits_the_type(trip):
    from string import Template

    with pytest.raises(Refused, match=r'add trusted_types=\["string.Template"\]'):
        trip(Template("$a"))
    assert trip(Template("$a"), ["string.Template"]).substitute(a=1) == "1"


def forged(node, places=(), buffers=()):
    skeleton = b"m" + msgspec.msgpack.encode([places, [["x"], [node]]])
    return Packed(Blob(new_hash(skeleton).hexdigest(), len(skeleton), skeleton), list(buffers))


def name(dotted):
    return [nodes.NAME, *dotted.split(":")]


def call(dotted, *arguments, tag=nodes.CALL, filling=()):
    return [tag, name(dotted), arguments, None, *filling]


class Logbook:
    def __init__(self, path):
        touch(path)


def payloads(marker):
    script = f"open({marker!r}, 'w')"
    yield from (call(f"builtins:{each}", script) for each in ("eval", "exec"))
    yield from (call(each, marker, "w") for each in ("builtins:open", "_io:FileIO", "numpy:memmap"))
    yield call("os:system", f"touch {marker}")
    yield call("posix:mkdir", marker)
    yield call("logging:FileHandler", marker)
    yield call("logging:FileHandler", marker, tag=nodes.NEW)
    yield call("numpy:save", marker, 1)
    yield call("torch:save", 1, marker)
    yield call("torch.storage:_load_from_bytes", [nodes.BYTES, b""])
    yield call("torch.nn.functional:torch.save", 1, marker)
    yield call("pathlib:Path.touch", call("pathlib:PosixPath", marker))
    yield call("convoyfl.codec.arrays:np.save", marker, 1)
    yield call("pandas:HDFStore", marker)
    yield call("__flow__:touch", marker)
    yield call("__flow__:Logbook", marker)
    yield call("__flow__:os.system", f"touch {marker}")
    partial = call(
        "convoyfl.codec.standard:make_partial",
        name("__flow__:touch"),
        [nodes.TUPLE, [marker]],
        [nodes.DICT, [], []],
    )
    yield [nodes.CALL, partial, [], None]
    yield call("collections:defaultdict", name("os:system"))
    yield call(
        "convoyfl.codec.arrays:make_scalar",
        name("__flow__:Logbook"),
        filling=([], [], [], [nodes.DICT, ["x"], [1]]),
    )
    yield call("__flow__:Colour", 1, filling=([], [], [], [nodes.DICT, ["_value_"], [2]]))
    yield [nodes.ARRAY, "|O", [1], False, b"\x41" * 8]
    yield [nodes.ARRAY, "<f8", [1 << 40], False, b""]
    yield [nodes.LOCAL, b"cos\nsystem\n(S'true'\ntR."]
    yield call("builtins:bytes", 1 << 40)
    yield call("builtins:list", call("builtins:range", 1 << 40))
    yield call("collections:deque", call("builtins:range", 1 << 40))
    yield call("collections:Counter", call("builtins:range", 1 << 40))
    yield call("convoyfl.codec.standard:make_bytearray", 1 << 40)
    yield name("this:s")
    yield name("sklearn.tests.test_base:K")


def test_no_payload_makes_the_decoder_act(shelf, tmp_path):
    marker = tmp_path / "marker"
    for payload in payloads(str(marker)):
        with pytest.raises(Refused, match=r"^self\.x "):
            load(forged(payload), shelf, vocabulary())
        assert not list(tmp_path.glob("marker*")), payload
    assert "this" not in sys.modules and "sklearn.tests.test_base" not in sys.modules


@pytest.mark.parametrize(
    "places", [[[0, 0, 1 << 40]], [[0, 0, 8], [0, 4, 8]], [[1, 0, 8]], [[0, -8, 8]]]
)
def test_buffers_cannot_be_declared_beyond_their_bytes(shelf, places):
    packed = forged([nodes.ARRAY, "|u1", [8], False, 0], places, [shelf.put(bytes(16))])
    with pytest.raises(Refused, match="not a valid state"):
        load(packed, shelf, vocabulary())


SAMPLE = {
    "plain": [1, 2**80, {"a": (b"b", 1.5)}, {3}, collections.deque([1])],
    "arrays": [np.arange(6.0).reshape(2, 3), np.arange(500), np.float32(1), np.array([None])],
    "objects": [Settings(1.0, Colour.RED), datetime.date(2020, 1, 1), torch.ones(2, 2).T],
}


@settings(properties, max_examples=600)
@given(st.data())
def test_altered_bytes_are_refused_or_harmless(shelf, data):
    packed = pack(SAMPLE, shelf, vocabulary())
    skeleton = bytearray(packed.skeleton.data)
    for _ in range(data.draw(st.integers(1, 4))):
        skeleton[data.draw(st.integers(0, len(skeleton) - 1))] = data.draw(st.integers(0, 255))
    altered = bytes(skeleton[: data.draw(st.none() | st.integers(0, len(skeleton)))])
    if altered != packed.skeleton.data:
        with pytest.raises(StorageError):
            load(
                Packed(Blob(packed.skeleton.digest, len(altered), altered), packed.buffers),
                shelf,
                vocabulary(),
            )
    rehashed = Packed(Blob(new_hash(altered).hexdigest(), len(altered), altered), packed.buffers)
    tracemalloc.start()
    try:
        assert isinstance(load(rehashed, shelf, vocabulary()), dict)
    except Refused:
        pass
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 20_000_000


class Table(pd.DataFrame):
    pass


def guarded(shelf, value, private=None, **rule):
    guard = Guard([TypeRule("site a", **rule)] if rule else [], __name__)
    guard.protect(private or {})
    return pack({"x": value}, shelf, vocabulary(), guard)


def test_a_prohibited_type_is_found_at_any_depth_and_as_a_subclass(shelf):
    value = {"k": [argparse.Namespace(inner=np.array([None, None], dtype=object))]}
    guarded(shelf, value, prohibited=["pandas.DataFrame"])
    value["k"][0].inner[1] = Table()
    with pytest.raises(
        Refused,
        match=r"self.x\['k'\]\[0\].inner.* test_codec.Table, and site a has pandas.DataFrame",
    ):
        guarded(shelf, value, prohibited=["pandas.DataFrame"])
    with pytest.raises(Refused, match=r"self.x\[1\] is a builtins.str"):
        guarded(shelf, [1, "name"], prohibited=["str"])
    with pytest.raises(Refused, match=r"self.x.weight is a torch.nn.parameter.Parameter"):
        guarded(
            shelf,
            argparse.Namespace(weight=torch.nn.Parameter(torch.ones(1))),
            prohibited=["torch.Tensor"],
        )


def test_an_allowed_object_may_be_made_of_plain_parts_but_of_no_others(shelf):
    allowed, model = ["torch.nn.Module", "torch.Tensor"], torch.nn.Linear(2, 2)
    guarded(shelf, model, allowed=allowed)
    with pytest.raises(
        Refused, match=r"builtins\.list, which is not in site a's allowed_data_types"
    ):
        guarded(shelf, [model], allowed=allowed)
    model.rows = np.ones(2)
    with pytest.raises(Refused, match=r"self\.x\.rows is a numpy\.ndarray"):
        guarded(shelf, model, allowed=allowed)


@pytest.mark.parametrize(
    "name", ["pandas.Dataframe", "panda.DataFrame", "sklearn.lnear_model.Lasso"]
)
def test_a_misspelt_rule_is_an_error_and_no_silent_gap(shelf, name):
    guarded(shelf, pd.DataFrame(), prohibited=["not_installed.Record", "sklearn.manifold.TSNE"])
    with pytest.raises(UnknownType, match=r"Did you mean|spelling"):
        guarded(shelf, pd.DataFrame(), prohibited=[name])


def test_a_private_object_cannot_leave_under_another_name(shelf):
    rows = torch.ones(4, 2)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(rows))
    frame = pd.DataFrame({"a": [1.0]})
    private = {
        "loader": loader,
        "notes": {"ids": [1]},
        "frame": frame,
        "shape": (1, 2),
        "device": torch.device("cpu"),
    }
    for value, source in (
        ({"k": rows}, "loader"),
        ([private["notes"]["ids"]], "notes"),
        (frame, "frame"),
    ):
        with pytest.raises(
            Refused, match=rf"^self\.x.* private attribute self\.{source}.*hand on a copy"
        ):
            guarded(shelf, value, private)
    guarded(
        shelf, [rows.clone(), rows[0], frame.mean(), private["shape"], private["device"]], private
    )


def test_a_private_optimizer_may_train_a_shared_model_but_keeps_its_own_state(shelf):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).backward()
    optimizer.step()
    guarded(shelf, model, {"optimizer": optimizer})
    with pytest.raises(Refused, match=r"private attribute self\.optimizer"):
        guarded(shelf, optimizer.state_dict(), {"optimizer": optimizer})
