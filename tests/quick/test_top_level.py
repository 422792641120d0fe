"""A step that is run from the bundle sees what it sees in the user's process."""

import json
import runpy
import sys
import textwrap
import types

import pytest
from support import write

from convoyfl import FlowError
from convoyfl.bundle import collect, load
from convoyfl.bundle.modules import ModuleFinder
from convoyfl.flow import analysis

SCRIPT = """
from convoyfl import FLSpec, aggregator
{top}

class Flow(FLSpec):
    @aggregator
    def start(self):
        self.value = {value}
        self.next(self.end)

    @aggregator
    def end(self):
        pass

    def far(self):
        return FAR

if __name__ == "__main__":
{guard}
    submit(Flow)
"""
ARGS = """
import argparse, random
import numpy as np
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int)
args = parser.parse_args()
"""


def first_step(flow_class):
    flow = flow_class.__new__(flow_class)
    vars(flow).update(next=lambda step: None, key="DEPTH")
    flow_class.start(flow)
    return repr(flow.value)


@pytest.fixture
def send(tmp_path, monkeypatch):
    """Runs a script, and then its bundle in the same process, with the script's modules gone."""
    home = tmp_path / "home"
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(sys, "argv", ["train.py", "--seed", "7"])
    monkeypatch.syspath_prepend(home)

    def forget():
        for name, module in list(sys.modules.items()):
            if str(tmp_path) in str(vars(module).get("__file__") if module else ""):
                del sys.modules[name]

    def send(value, top="", guard="", beside=None, **extras):
        for name, text in (beside or {}).items():
            write(home / name, text)
        guard = textwrap.indent(guard, "    ")
        script = write(home / "train.py", SCRIPT.format(top=top, value=value, guard=guard))
        sent = types.SimpleNamespace(notices=[])

        def submit(flow_class):
            sent.bundle = collect.whole_flow(
                analysis.code_of(flow_class),
                ModuleFinder(extras.get("modules", ())),
                in_state=[],
                notebook_path=None,
                requirements=[],
                trusted_types=[],
                extras=collect.Extras(**extras),
                notify=sent.notices.append,
            )
            sent.local = first_step(flow_class)

        monkeypatch.chdir(home)
        runpy.run_path(str(script), {"submit": submit}, "__main__")
        forget()
        monkeypatch.chdir(tmp_path)
        home.rename(tmp_path / "elsewhere")
        assert first_step(load.install(sent.bundle, tmp_path / "node")) == sent.local
        return sent

    yield send
    forget()


@pytest.mark.parametrize(
    "seeding",
    [
        "def make_deterministic(n):\n    random.seed(n)\nmake_deterministic(args.seed)",
        "def inner(n):\n    import random as r\n    r.seed(n)\n"
        "def prepare(options):\n    inner(options.seed)\nprepare(args)",
        "from tools import fix\nfix(args.seed)",
        "if args.seed:\n    print('seeding')\n    random.seed(args.seed)",
        "for each in [args.seed]:\n    random.seed(each)",
    ],
)
def test_seeding_runs_on_nodes_whatever_it_is_called(send, seeding):
    tools = {"tools.py": "from random import seed as sow\ndef fix(n):\n    sow(n)"}
    send("random.random()", ARGS + seeding, beside=tools)


def test_a_call_that_only_reads_the_seed_stays_with_the_user(send):
    top = "def report(options):\n    print(options.seed)\nreport(args)"
    assert "report(args)" not in send("1", ARGS + top).bundle.modules[0].source


@pytest.mark.parametrize(
    "top",
    [
        "np.random.seed(0)\nrows = np.random.rand(9)\nW = np.random.rand(3)",
        "random.seed(0)\ndef draw():\n    return random.random()\nrows = [draw()]\nW = draw()",
        "rng = np.random.default_rng(0)\nrows = rng.random(9)\nW = rng.random(3)",
        "np.random.seed(0)\nrows = np.random.rand(9)\nW = list(range(9))\nnp.random.shuffle(W)",
        "np.random.seed(0)\nrows = np.random.rand(9)\nV = np.random.rand(3)\ndef W(v=V): return v",
        "rows = [0]\nW = np.random.rand(3)",
    ],
)
def test_a_drawn_constant_is_the_users_whatever_is_left_out(send, top):
    sent = send("W() if callable(W) else W", ARGS + top, "print(len(rows))")
    assert "rows" not in sent.bundle.modules[0].source


@pytest.mark.parametrize(
    ("top", "draw"),
    [
        ("np.random.seed(0)\nrows = np.random.rand(9)", "np.random.rand()"),
        ("random.seed(0)\nrows = [random.random()]", "random.random()"),
        ("rng = np.random.default_rng(0)\nrows = rng.random(9)", "rng.random()"),
    ],
)
def test_a_step_draws_from_where_the_top_level_left_off(send, top, draw):
    send(draw, ARGS + top, "print(len(rows))")


def test_a_seeded_constant_that_nothing_shifts_is_drawn_on_nodes(send):
    top = "np.random.seed(0)\nW = np.random.rand(3)\nrows = np.random.rand(9)"
    bundle = send("W", ARGS + top, "print(len(rows))").bundle
    assert not bundle.values and not bundle.generators


def test_a_shifted_draw_that_cannot_be_sent_is_refused_by_name(send):
    top = "random.seed(0)\nrows = [random.random()]\nW = iter([random.random()])"
    with pytest.raises(FlowError, match=r"needs 'W'.*Seed the generator again"):
        send("next(W)", ARGS + top, "print(len(rows))")


@pytest.mark.parametrize(
    "top",
    [
        "def twice(f):\n    n = args.seed\n    return lambda: n\n@twice\ndef get(): pass",
        "class Box:\n    def __init__(self):\n        self.n = args.seed\nget = Box().n.__abs__",
    ],
)
def test_a_decorator_or_constructor_that_reads_the_command_line_is_given_it(send, top):
    assert send("get()", ARGS + top).local == "7"


def test_a_drawn_tensor_is_the_users(send):
    top = "import torch\ntorch.manual_seed(0)\nrows = torch.nn.Linear(2, 2)\nW = torch.randn(2)"
    send("W, torch.rand(1)", top, "print(rows)")


def test_what_is_made_from_a_default_that_the_command_line_overrides_is_the_users(send):
    top = "import sys\nN = 1\nif len(sys.argv) > 1:\n    N = int(sys.argv[2])\nHALF = [N / 2]"
    assert send("HALF", top).local == "[3.5]"


@pytest.mark.parametrize(
    ("value", "config", "guard"),
    [
        ("getattr(config, 'DEPTH')", "DEPTH = 1", "config.DEPTH = 5"),
        ("getattr(config, self.key)", "DEPTH = 1", "config.DEPTH = 5"),
        ("vars(config)['DEPTH']", "DEPTH = 1", "config.DEPTH = 5"),
        ("config.of(config)", "DEPTH = 1\ndef of(c): return c.DEPTH", "config.DEPTH = 5"),
        ("config.get(self.key)", "DEPTH = 1\ndef get(n): return globals()[n]", "config.DEPTH = 5"),
        ("__import__('config').DEPTH", "DEPTH = 1", "config.DEPTH = 5"),
        ("config.back(self)", "def back(flow): return flow.far()", "FAR = 5"),
        ("config.B", "A = B = 1", "config.B = 5"),
        ("config.B", "A, B = 1, 2", "config.B = 5"),
        ("config.B", "A = 1\nB = A * 2", "config.B = 5"),
        ("config.B", "if True:\n    B = 1", "setattr(config, 'B', 5)"),
        ("config.B", "B = len('a')", "for name in ['B']:\n    setattr(config, name, 5)"),
        ("config.B", "B = len('a')", "vars(config).update(B=5)"),
        ("config.T[0]", "T = [len([]), 5]\ndef turn(t): t.insert(0, 5)", "config.turn(config.T)"),
        ("config.C.b", "class C:\n    b = len('a')", "config.C.b = 5"),
        ("config.T['b']", "T = {'b': len('a')}", "from config import T\nT['b'] = 5"),
        (
            "config.STEPS['a'][0]()",
            "B = 1\ndef b(): return B\nSTEPS = {'a': [b]}",
            "config.B = 5",
        ),
    ],
)
def test_a_value_set_under_the_guard_arrives_however_it_is_set_or_read(send, value, config, guard):
    assert send(value, "import config", guard, {"config.py": config}).local == "5"


def test_a_name_that_is_written_out_sends_no_other_member_of_its_module(send):
    config = {"config.py": "DEPTH = 1\nTOKEN = ''"}
    guard = "config.DEPTH = 5\nconfig.TOKEN = 'secret'"
    sent = send("getattr(config, 'DEPTH')", "import config", guard, config)
    assert sent.bundle.values == {"config:DEPTH": "5"}


@pytest.mark.parametrize("value", ["getattr(config, 'DEPTH')", "config.B"])
def test_what_the_top_level_sets_on_every_node_is_not_sent_as_well(send, value):
    config = {"config.py": "DEPTH = 1\nA = B = 1"}
    sent = send(value, "import config\nconfig.DEPTH = config.B = 5", beside=config)
    assert (sent.local, sent.bundle.values) == ("5", {})


PLUGINS = {"zoo/__init__.py": "", "zoo/small.py": "import sizes", "sizes.py": "N = 3"}


def test_a_named_package_travels_with_all_its_modules_and_their_imports(send):
    value = "importlib.import_module('zoo.' + 'SMALL'.lower()).sizes.N"
    sent = send(value, "import importlib", beside=PLUGINS, modules=["zoo"])
    assert (sent.local, sent.notices) == ("3", [])


@pytest.mark.parametrize(
    ("name", "cause"), [("zoo.large", "no such module"), ("json", "part of"), ("numpy", "compiled")]
)
def test_a_module_that_cannot_travel_is_refused(send, name, cause):
    with pytest.raises(FlowError, match=cause):
        send("1", beside=PLUGINS, modules=[name])


@pytest.mark.parametrize("given", ["conf/a.json", "conf", "conf/*.json", "**/a.json"])
def test_a_file_lies_beside_the_module_however_it_is_named(send, given):
    beside = {"conf/a.json": json.dumps([1]), "conf/.token": "secret"}
    value = "(Path(__file__).parent / 'conf' / 'a.json').read_text()"
    sent = send(value, "from pathlib import Path", beside=beside, files=[given])
    assert ([file.path for file in sent.bundle.files], sent.notices) == (["conf/a.json"], [])


@pytest.mark.parametrize(
    ("mention", "cure"),
    [
        ("open('conf/a.json')", "files=['conf/a.json']"),
        ("os.path.join(os.path.dirname(__file__), 'conf', 'a.json')", "files=['conf/a.json']"),
        ("open(f'conf/{self.key}.json')", "files=['conf/a.json']"),
        ("__import__('zoo.small')", "modules=['zoo.small']"),
    ],
)
def test_what_the_source_names_and_is_not_sent_is_pointed_out(send, mention, cure):
    beside = PLUGINS | {"conf/a.json": "1", "rows.csv": "private"}
    top = "import os\ndef load_sites():\n    return open('rows.csv')"
    (notice,) = send(f"1 if self.key else {mention}", top, beside=beside).notices
    assert "train.py:" in notice and cure in notice
