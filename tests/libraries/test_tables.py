"""Trees, tables and configurations travel as they are, and take nothing else along."""

import copy
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from support.bytes import every_byte

from convoyfl import Collaborator, LocalRuntime, fedavg
from convoyfl.codec import names
from convoyfl.codec.decoder import load
from convoyfl.codec.encoder import pack
from convoyfl.codec.grammar import Recipe
from convoyfl.codec.guard import Guard
from convoyfl.codec.refusal import Refused
from convoyfl.recovery import format1
from convoyfl.testing import Federation
from convoyfl.testing.rehearsal import _restart_nodes

pytestmark = [pytest.mark.libraries, pytest.mark.timeout(600)]

SECRET = "SECRET" * 4  # too long to lie in a text's view
PUBLIC = "public" * 4


@pytest.fixture(scope="module")
def tables():
    """Imported late, since the other suites run without these libraries."""
    from flows.libraries import tables

    return tables


@pytest.fixture
def hand_on(blob_store, vocabulary):
    def guarded(value, private):
        guard = Guard([], __name__)
        guard.protect({"rows": private})
        return pack({"x": value}, blob_store, vocabulary(), guard)

    return guarded


def check_relay(tables, runtime):
    flow = tables.Relay(tables.everything())
    flow.runtime = runtime
    flow.run()
    for name, value in tables.everything().items():
        assert tables.seen(flow.values[name]) == tables.seen(value), name
        assert tables.seen(flow.kept[name]) == tables.seen(value), name
    assert list(map(tables.seen, flow.figures)) == list(map(tables.seen, tables.figures(2)))


def sites(tables):
    return [Collaborator(name, tables.build, scale=scale) for name, scale in [("a", 1), ("b", 3)]]


def test_they_are_sent_averaged_and_kept_through_restarts(tables):
    with Federation(sites(tables), envoy_settings={"error_detail": "full"}) as federation:
        _restart_nodes(federation, {"CONVOY_REHEARSAL": "1"})  # workers restart after each task
        check_relay(tables, federation.runtime())


def test_a_simulation_gives_the_same(tables):
    check_relay(tables, LocalRuntime(collaborators=sites(tables)))


def test_each_arrives_as_it_was(tables, trip):
    for name, value in tables.everything().items():
        assert tables.seen(trip(value)) == tables.seen(value), name


def test_boosted_trees_are_not_averaged_and_the_error_says_what_to_do(tables):
    for model in tables.trees().values():
        with pytest.raises(TypeError, match=r"no mean.*(xgb|init)_model="):
            fedavg([model, model])


def test_tables_are_averaged_only_if_they_line_up_and_have_no_gaps(tables):
    pl, pa = tables.pl, tables.pa
    for make in (pl.DataFrame, pa.table, lambda data: pd.DataFrame(data).convert_dtypes()):
        one = make({"name": ["a"], "mean": [1.5]})
        with pytest.raises(ValueError, match=r"'name'.* differs"):
            fedavg([one, make({"name": ["b"], "mean": [1.5]})])
        gaps = make({"mean": [1.5, None]})
        with pytest.raises(ValueError, match=r"missing values.*fill"):
            fedavg([gaps, gaps])


def columns_of_every_sort(pl):
    texts = pl.Series([SECRET, PUBLIC] * 20)
    number = pl.Series(np.frombuffer(b"SECRET..public.." * 20, np.int64).copy())
    frame = pl.DataFrame({"text": texts, "number": number})
    return frame.with_columns(
        kind=pl.col("text").cast(pl.Categorical),
        flag=pl.col("text") == PUBLIC,
        seen=pl.col("number").cast(pl.Duration("ns")),
        items=pl.concat_list("text"),
        pair=pl.concat_arr("number", "number"),
        record=pl.struct("text", "number"),
    )


@pytest.mark.parametrize("library", ["polars", "arrow"])
def test_a_slice_of_a_private_table_is_refused_and_the_advised_copy_is_not(
    tables, hand_on, library
):
    frame = columns_of_every_sort(tables.pl)
    private = frame if library == "polars" else frame.to_arrow()
    cures = {"polars": lambda x: x[np.arange(len(x))], "arrow": copy.deepcopy}
    advice = {"polars": r"x\[numpy.arange", "arrow": "deepcopy"}
    for view in [private, private[3:4], *(private[name][3:30] for name in frame.columns)]:
        with pytest.raises(Refused, match=rf"private attribute self.rows.*{advice[library]}"):
            hand_on(view, private)
        hand_on(cures[library](view), private)
    with pytest.raises(Refused, match="view of the private attribute"):
        hand_on(private["number"][3:].to_numpy(), private)


def test_what_is_computed_from_a_private_frame_may_leave(tables, hand_on):
    pl = tables.pl

    def blanks():
        return pl.select(a=pl.zeros(9), b=pl.repeat(None, 9, dtype=pl.Int64), c=pl.repeat(False, 9))

    frame = columns_of_every_sort(pl)
    results = [frame.describe(), frame.group_by("kind").len(), frame.filter("flag"), blanks()]
    hand_on(results, [frame, blanks()])


def test_of_a_slice_only_its_own_elements_leave(tables, blob_store, vocabulary):
    pl, pa = tables.pl, tables.pa
    frame = columns_of_every_sort(pl)
    masked = frame.select(pl.when("flag").then(pl.all()))
    parts = {"slice": frame[1:2], "filtered": frame.filter("flag"), "masked": masked}
    for level in (pl.CompatLevel.oldest(), pl.CompatLevel.newest()):
        table = frame.to_arrow(compat_level=level)
        parts[f"Arrow slice {level}"] = table[1:2]
        parts[f"Arrow masked {level}"] = masked.to_arrow(compat_level=level)
    parts["pandas"] = frame.to_arrow().to_pandas(types_mapper=pd.ArrowDtype)[1:2]
    parts["scalar"] = pa.array([[SECRET], [PUBLIC]])[1]
    parts["configuration"] = tables.OmegaConf.create({"a": SECRET, "b": [PUBLIC]}).b
    for name, part in parts.items():
        sent = every_byte(pack({"x": part}, blob_store, vocabulary()), blob_store)
        assert b"public" in sent and b"SECRET" not in sent, name


def test_what_would_not_arrive_whole_is_refused_by_the_sender(tables, blob_store, vocabulary):
    pl, pa = tables.pl, tables.pa

    class Unregistered(pa.ExtensionType):
        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage, data):
            return cls(storage, "study.unit")

    unit = Unregistered(pa.int64(), "study.unit").wrap_array(pa.array([1]))
    for value in (pl.Series([object()]), pl.LazyFrame({"a": [1]}), unit):
        with pytest.raises(Refused, match=r"^self\.x"):
            pack({"x": value}, blob_store, vocabulary())


def test_a_structured_configuration_keeps_checking_its_types(tables, trip):
    config = trip(tables.configurations()["structured"])
    config.name, config.rate, config.either, config.loss = "a", "0.5", "b", "SQUARED"
    for change in ({"rate": "x"}, {"sizes": {"a": ["x"]}}, {"either": 0.5}, {"other": 1}):
        with pytest.raises((ValueError, KeyError)):
            tables.OmegaConf.merge(config, change)
    expected = tables.Settings("a", 0.5, 0.5, tables.Loss.SQUARED, either="b")
    assert tables.OmegaConf.to_object(config) == expected


def test_a_private_configuration_stays_and_its_copy_may_leave(tables, hand_on):
    config = tables.configurations()["config"]
    for part in (config, config.data):
        with pytest.raises(Refused, match=r"private attribute self\.rows"):
            hand_on(part, config)
        hand_on(copy.deepcopy(part), config)


@pytest.mark.parametrize(
    "text",
    ["${oc.env:HOME}", "a ${oc.select:x,${oc.env:HOME}}", "${${name}:HOME}", "${oc.decode:'1'}"],
)
def test_a_configuration_cannot_call_a_resolver_at_its_receiver(
    tables, blob_store, vocabulary, monkeypatch, text
):
    from convoyfl.frameworks import omegaconf as adapter

    config = tables.OmegaConf.create({"name": "oc.env", "deep": [{"home": text}]})
    with pytest.raises(Refused, match=r"^self\.x .*OmegaConf.resolve"):
        pack({"x": config}, blob_store, vocabulary())
    with monkeypatch.context() as careless:
        recipe = Recipe(adapter.make_config, (adapter._describe(config), {}, None))
        careless.setattr(adapter.ADAPTER, "recipe", lambda value: recipe)
        packed = pack({"x": config}, blob_store, vocabulary())
    blob_store.settle()
    with pytest.raises(Refused, match="would call the resolver"):
        load(packed, blob_store, vocabulary())


def test_storage_format_1_counts_them_without_the_recipes_that_came_later(tables, vocabulary):
    """A recipe's constructor would be counted, and so move every object behind it."""
    values = [tables.everything(), pd.DataFrame({"a": ["text"]}), scipy.stats.randint(1, 3)]
    counted = format1._Rebuilt({"x": values}, vocabulary()).objects.values()
    functions = [each for each in counted if isinstance(each, types.FunctionType)]
    stored = (names.to_store(each.__module__, each.__qualname__) for each in functions)
    ours = {name for module, name in stored if module == names.OURS}
    known = {stable_id for ids in names._FORMAT_1.values() for stable_id in ids.values()}
    assert "pandas.array" in ours and ours <= known


def test_the_xgboost_example_learns_from_all_its_turns():
    script = Path(__file__).parents[2] / "examples" / "xgboost_trees.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Trees: 36" in done.stdout
    assert float(done.stdout.rpartition("held-out rows:")[2]) > 0.9
