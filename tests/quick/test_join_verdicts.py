"""Which joins may run without a site.

The files in `joins/` hold the bodies of joins, with a blank line between two. What follows
`# then` is the body of the next aggregator step. The sites are a, b and c, and a is absent.
"""

import copy
import importlib.util
import sys
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from flows import join_helpers

from convoyfl.flow.joins.reading import Attendance
from convoyfl.flow.joins.verdict import doubt_about, positional_joins
from convoyfl.flow.spec import RuntimeView, blank

SITES = ["a", "b", "c"]
MODULE = """\
import collections, copy, functools, itertools, math, operator, random, statistics
import numpy as np
import pandas as pd
import torch
from flows import join_helpers as helpers
from convoyfl import FLSpec, aggregator, collaborator, fedavg, log_metrics

SHARES = [0.5, 0.25, 0.25]
exec("def unreadable(values): return sum(values) / 3")

class Flow(FLSpec):
    @collaborator
    def work(self):
        self.scaled = self.x / len(self.sites)
        self.next(self.join)

    @aggregator
    def join(self, inputs):
{join}
        self.next(self.after)

    @aggregator
    def after(self):
{after}
        self.next(self.work, foreach="sites")
"""
JOIN_LINE = MODULE.splitlines().index("{join}") + 1


def bodies(name):
    return (Path(__file__).parents[1] / "joins" / name).read_text().strip().split("\n\n")


def aggregators_state():
    return {
        "sites": list(SITES),
        "site_count": 3,
        "shares": [0.5, 0.25, 0.25],
        "share_of": {"a": 0.5, "b": 0.25, "c": 0.25},
        "sizes": {"a": 10, "b": 10, "c": 20},
        "all_samples": 40,
        "history": {site: [] for site in SITES},
        "latest": dict.fromkeys(SITES, 0.0),
        "table": np.zeros((3, 3)),
        "frame": pd.DataFrame({"share": [0.5, 0.25, 0.25]}, index=SITES),
        "heads": [torch.nn.Linear(3, 1) for _ in SITES],
        "config": {"clients": 3, "lr": 0.01},
        "log": [],
        "best": 0.0,
        "previous": None,
        "round": 3,
        "lr": 0.1,
        "mean": 0.0,
        "total": 0,
        "w": np.zeros(3),
        "velocity": np.zeros(3),
        "model": torch.nn.Linear(3, 2),
        "fixed": join_helpers.Fixed(3),
        "by_three": join_helpers.divider(3),
        "momentum": join_helpers.Momentum(),
    }


@pytest.fixture
def flow_with(tmp_path, monkeypatch):
    def flow_with(body):
        join, _, after = body.partition("\n# then\n")
        path = tmp_path / "joined.py"
        join, after = (textwrap.indent(each, " " * 8) for each in (join, after))
        path.write_text(MODULE.format(join=join, after=after))
        spec = importlib.util.spec_from_file_location("joined", path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "joined", module)
        spec.loader.exec_module(module)
        return blank(module.Flow, RuntimeView(SITES), aggregators_state())

    return flow_with


def doubt_without_a(flow):
    private = {"secret_total": 40, "batches": [(torch.ones(2, 3), torch.ones(2))]}
    return doubt_about(flow, private, "work", "join", Attendance(SITES, SITES, ["a"]))


@pytest.mark.parametrize("body", bodies("misled.txt"), ids=str)
def test_a_join_that_an_absence_would_mislead_is_doubted(flow_with, body):
    doubt = doubt_without_a(flow_with(body))
    assert doubt and "could not be followed" not in doubt.problem


@pytest.mark.parametrize("body", bodies("sound.txt"), ids=str)
def test_a_sound_join_goes_on(flow_with, body):
    flow = flow_with(body)
    assert doubt_without_a(flow) is None
    assert positional_joins(type(flow)) == {}


def test_the_line_with_the_factor_is_named(flow_with):
    doubt = doubt_without_a(flow_with("total = sum(i.x for i in inputs)\nself.mean = total / 3"))
    assert doubt.where.endswith(f"joined.py:{JOIN_LINE + 1}")


def test_live_values_settle_which_branch_counts(flow_with):
    flow = flow_with("if self.round == 1:\n    self.mean = sum(i.x for i in inputs) / 3")
    assert doubt_without_a(flow) is None
    flow.round = 1
    assert doubt_without_a(flow)


def test_reading_a_join_changes_nothing(flow_with):
    body = "self.history['b'].append(1)\nself.shares.pop()\nself.w = self.momentum(0, [1])"
    flow = flow_with(body)
    before = copy.deepcopy((flow.history, flow.shares, vars(flow.momentum)))
    doubt_without_a(flow)
    assert (flow.history, flow.shares, vars(flow.momentum)) == before


def test_a_join_whose_own_source_is_gone_is_doubted(flow_with):
    flow = flow_with("self.mean = np.mean([i.x for i in inputs])")
    join = type(flow).join
    join.__code__ = join.__code__.replace(co_filename="<gone>")
    assert "source cannot be read" in doubt_without_a(flow).problem


def test_a_rate_of_descent_is_doubted_only_where_it_is_one_sites_share(flow_with):
    flow = flow_with("self.w -= 0.25 * sum(i.vector for i in inputs)")
    four = [*SITES, "d"]
    assert doubt_without_a(flow) is None
    assert doubt_about(flow, {}, "work", "join", Attendance(four, four, ["a"]))


def test_weights_that_are_divided_by_a_stored_total_are_doubted_at_the_division(flow_with):
    body = "total = sum(i.x * i.n for i in inputs)\nself.mean = total / self.all_samples"
    doubt = doubt_without_a(flow_with(body))
    assert doubt.where.endswith(f":{JOIN_LINE + 1}") and doubt.problem.startswith("divides")
