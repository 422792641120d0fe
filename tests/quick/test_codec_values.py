"""Values of NumPy, pandas, SciPy and the standard library arrive as they were, wherever they go."""

import datetime
import pathlib

import numpy as np
import pandas as pd
import pytest
from scipy import interpolate, stats
from support.bytes import every_byte

from convoyfl import fedavg
from convoyfl.codec.decoder import load
from convoyfl.codec.encoder import pack
from convoyfl.codec.refusal import Refused
from convoyfl.frameworks.python import MakePosixPath, MakeWindowsPath

Text = np.dtypes.StringDType
RECORDS = np.rec.array([(1, 2.0)], "i2,f4")
REPEATED = datetime.datetime(2020, 10, 25, 2, 30, fold=1)

VALUES = {
    "texts with None": np.array(["a", None], Text(na_object=None)),
    "texts with nan": np.array(["a", np.nan], Text(na_object=np.nan)),
    "texts with NA": np.array(["a", pd.NA], Text(na_object=pd.NA, coerce=False)),
    "trailing null": np.str_("a\0"),
    "trailing zero": np.bytes_(b"a\0"),
    "dtype with metadata": np.dtype("f4", metadata={"unit": ["kg"]}),
    "numbers with metadata": np.ones(2, np.dtype("f4", metadata={"unit": "kg"})),
    "objects with metadata": np.array([b"a"], np.dtype("O", metadata={"vlen": bytes})),
    "objects in columns": np.asfortranarray([[1, None], [2, "a"]]),
    "big-endian": np.arange(2, dtype=">i4"),
    "five seconds": np.array([1, "NaT"], "M8[5s]"),
    "record": RECORDS[0],
    "hard mask": np.ma.array([1, 2], mask=[0, 1], hard_mask=True),
    "default fill": np.ma.array([1, 2], "i1", mask=[0, 1]),
    "chosen fill": np.ma.array([1.0, 2], mask=[0, 1], fill_value=-1),
    "masked": np.ma.masked,
    "polynomial": np.polynomial.Polynomial([1, 2]),
    "repeated time": pd.Timestamp(REPEATED),
    "sorted index": pd.MultiIndex.from_product([[1, 2], [1]], sortorder=0),
    "offset": pd.DateOffset(months=1),
    "zoned dates": pd.date_range("2020", periods=2, freq="B", tz="Europe/Oslo"),
    "texts": pd.Series(["a", None], dtype="string"),
    "path": pathlib.Path("/a/b c"),
    "pure path": pathlib.PurePosixPath("a\\b"),
    "pure Windows path": pathlib.PureWindowsPath("C:/a"),
}


def traits(value):
    dtype = getattr(value, "dtype", value)
    found = [type(value), repr(value), repr(dtype), getattr(dtype, "metadata", None)]
    found += [getattr(value, name, None) for name in ("fold", "hardmask", "sortorder")]
    return found + ([value.flags.fnc] if type(value) is np.ndarray else [])


@pytest.mark.parametrize("name", VALUES)
def test_a_value_arrives_as_it_was(trip, name):
    assert traits(trip(VALUES[name])) == traits(VALUES[name])


def test_a_spline_arrives_ready_for_use(trip):
    spline = interpolate.CubicSpline([1, 2, 3], [1, 2, 4])
    assert trip(spline)(2.5) == spline(2.5)


def test_a_distribution_travels_but_the_code_in_its_state_does_not(trip, capsys):
    for frozen in (stats.norm(1, 2), stats.beta(1, 2), stats.randint(1, 4)):
        assert trip(frozen).mean() == frozen.mean()
    changed = stats.norm(1, 2)
    changed.dist._parse_arg_template += "print('ran')"
    with pytest.raises(Refused, match="a distribution holds code"):
        trip(changed)
    assert not capsys.readouterr().out


def test_a_path_is_stored_without_the_module_that_differs_between_pythons(blob_store, vocabulary):
    paths = [pathlib.Path("a"), pathlib.PurePosixPath("a"), pathlib.PureWindowsPath("a")]
    assert b"pathlib" not in every_byte(pack({"x": paths}, blob_store, vocabulary()), blob_store)


def test_a_path_from_another_system_is_usable_if_relative_and_else_keeps_its_meaning():
    assert MakeWindowsPath(r"data\rows.csv") == pathlib.Path("data/rows.csv")
    for text in (r"C:\data", r"\\server\share\data", r"\data", "C:data"):
        assert MakeWindowsPath(text) == pathlib.PureWindowsPath(text)
    assert type(MakePosixPath("/data")) is pathlib.PosixPath


def test_a_plain_frame_opens_where_pandas_has_no_pyarrow(blob_store, vocabulary, monkeypatch):
    frame = pd.DataFrame({"name": ["a", None], "kind": pd.Categorical(["x", "y"])}, ["p", "q"])
    packed = pack({"x": frame}, blob_store, vocabulary())
    blob_store.settle()
    monkeypatch.setattr("pandas.core.arrays.string_.HAS_PYARROW", False)
    arrived = load(packed, blob_store, vocabulary())["x"]
    assert arrived["name"].dtype.storage == arrived.columns.dtype.storage == "python"
    assert arrived.to_csv() == frame.to_csv()


def test_frames_are_averaged_column_by_column_if_their_labels_agree():
    def frame(scale, index="ab"):
        columns = {"name": ["x", "y"], "mean": np.float32([1, 2]) * scale, "count": [scale] * 2}
        return pd.DataFrame(columns, list(index)).astype({"count": "Int64"})

    models = [frame(1), frame(3)]
    pd.testing.assert_frame_equal(fedavg(models), frame(2))
    pd.testing.assert_frame_equal(models[0], frame(1))
    with pytest.raises(ValueError, match=r"'index'.* differs"):
        fedavg([frame(1), frame(3, "ba")])
