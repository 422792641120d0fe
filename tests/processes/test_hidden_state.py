"""State that a library keeps in C, or in memory that it shares, survives a restart."""

import pytest
from support import write
from support.lives import Site

from convoyfl.errors import StorageError

ROUNDS = [1, 2, 3]

BOOSTING = """
    import numpy as np, xgboost as xgb
    ROWS = np.random.default_rng(0).normal(size=(100, 6))
    PARAMETERS = {{"subsample": 0.5, "colsample_bytree": 0.5, "nthread": 1}}
    def build():
        rows = xgb.DMatrix(ROWS, ROWS.sum(1))
        return {{"rows": rows, "booster": xgb.train(PARAMETERS, rows, 1)}}
    def step(flow):
        {train}
        return flow.booster.predict(flow.rows).tolist()
"""

SHARING = """
    import numpy as np, pandas as pd
    def made():
        array = np.zeros((4, 2))
        return array, pd.DataFrame(array{part}, copy=False)
    def build():
        return {{"pair": {built}}}
    def step(flow):
        array, frame = flow.pair = flow.pair or made()
        array[0, 0] += 1
        frame.iloc[1, 0] += 1
        {more}
        return array.tolist(), frame.to_numpy().tolist(), pd.get_option("display.width")
"""


def sites(tmp_path, source):
    code = write(tmp_path / "code" / "study.py", source).parent
    return [Site(tmp_path / name, "study", [code]) for name in ("calm", "restarted")]


@pytest.mark.libraries
@pytest.mark.parametrize(
    "train",
    [
        "flow.booster = xgb.train(PARAMETERS, flow.rows, 2, xgb_model=flow.booster)",
        "flow.booster.update(flow.rows, flow.round)",
    ],
)
def test_xgboost_samples_the_same_rows_and_columns_unless_it_is_salted(train, tmp_path):
    calm, restarted = sites(tmp_path, BOOSTING.format(train=train))
    life = calm.live(ROUNDS)
    assert restarted.restarted_after_each(ROUNDS) == life.outputs
    assert calm.live([2], life.states[0], b"salt").outputs[0] != life.outputs[1]


@pytest.mark.parametrize(("built", "part"), [("made()", ""), ("None", "[:2]")])
def test_a_frame_goes_on_sharing_memory_with_an_array(built, part, tmp_path):
    more = "pd.set_option('display.width', pd.get_option('display.width') + 1)"
    calm, restarted = sites(tmp_path, SHARING.format(built=built, part=part, more=more))
    expected = calm.live(ROUNDS).outputs
    assert expected[-1][1][0][0] == 3
    assert restarted.restarted_after_each(ROUNDS) == expected


@pytest.mark.parametrize(("part", "more"), [("", "flow._top = frame[:2]"), ("[::2]", "")])
def test_sharing_that_cannot_come_back_fails_the_restart_by_name(part, more, tmp_path):
    site, _ = sites(tmp_path, SHARING.format(built="None", part=part, more=more))
    with pytest.raises(StorageError, match=r"self\.pair\[1\] shares its memory"):
        site.live([2], site.live([1]).saved)


def test_frames_that_share_memory_until_one_is_written_stay_apart(tmp_path):
    source = """
        import pandas as pd
        build = dict
        def step(flow):
            if flow.round == 1:
                flow._all = pd.DataFrame({"x": [0.0, 0.0]})
                flow._top = flow._all[:1]
            else:
                flow._all.iloc[0, 0] += 1
            return flow._all.x.tolist(), flow._top.x.tolist()
    """
    calm, restarted = sites(tmp_path, source)
    assert restarted.restarted_after_each(ROUNDS) == calm.live(ROUNDS).outputs
