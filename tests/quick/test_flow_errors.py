"""A malformed flow is told the step, the line and the cure."""

import importlib.util
import re
import sys
import textwrap

import pytest

from convoyfl import Collaborator, FlowError, LocalRuntime
from convoyfl.flow.joins.verdict import positional_joins, steps_before_positional_joins

FAN_OUT = 'self.next(self.work, foreach="sites")'
SOUND = {
    "start": f"@aggregator\ndef start(self):\n    self.sites = ['a', 'b']\n    {FAN_OUT}",
    "work": "@collaborator\ndef work(self):\n    self.next(self.join)",
    "join": "@aggregator\ndef join(self, inputs):\n    self.next(self.end)",
    "end": "@aggregator\ndef end(self):\n    pass",
}


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Makes a flow class in a file, from the sound steps and some replacements."""

    def define(**steps):
        body = "\n\n".join(textwrap.indent(each, "    ") for each in (SOUND | steps).values())
        path = tmp_path / "malformed.py"
        path.write_text(
            f"import numpy as np; from convoyfl import *\n\nclass Flow(FLSpec):\n{body}\n"
        )
        spec = importlib.util.spec_from_file_location("malformed", path)
        monkeypatch.setitem(sys.modules, "malformed", importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules["malformed"])
        return sys.modules["malformed"].Flow

    return define


def run(flow_class):
    flow = flow_class()
    flow.runtime = LocalRuntime(collaborators=[Collaborator("a"), Collaborator("b")])
    return flow.run()


def step(name, *lines):
    """One of the sound steps with a new body."""
    return "\n    ".join([SOUND[name].partition("\n    ")[0], *lines])


def start(call, sites="['a', 'b']"):
    return {"start": step("start", f"self.sites, self.model = {sites}, 0", f"{call}  # here")}


def fan_out(keywords):
    return start(f"self.next(self.work, foreach='sites', {keywords})")


MISTAKES = {
    "unmarked start": ({"start": "def start(self):  # here\n    pass"}, "Mark 'start' @aggregator"),
    "end at a site": (
        {"end": "@collaborator\ndef end(self):  # here\n    pass"},
        "Mark 'end' @aggregator",
    ),
    "start with a parameter": (
        {"start": "@aggregator\ndef start(self, inputs):  # here\n    pass"},
        "step 'start' takes a parameter.*Remove",
    ),
    "inputs at a site": (
        {"work": "@collaborator\ndef work(self, inputs):  # here\n    self.next(self.join)"},
        "step 'work' takes `inputs`.*mark it @aggregator",
    ),
    "no next": (
        {"work": "@collaborator\ndef work(self):  # here\n    self.x = 1"},
        "step 'work' never calls self.next",
    ),
    "a path without next": (
        {"work": "@collaborator\ndef work(self):  # here\n    if 0: self.next(self.join)"},
        "step 'work' returned without calling self.next",
    ),
    "next in end": ({"end": step("end", "self.next(self.start)  # here")}, "step 'end'.*Remove"),
    "an unmarked target": (
        {"work": "def work(self):\n    pass", **start(FAN_OUT)},
        "step 'start' leads to 'work', which is not a step. Mark it",
    ),
    "a join without a parameter": (
        {
            "work": step("work", "self.next(self.join)  # here"),
            "join": "@aggregator\ndef join(self):\n    self.next(self.end)",
        },
        r"step 'work'.*def join\(self, inputs\)",
    ),
    "foreach at a site": (
        {"work": step("work", f"{FAN_OUT}  # here")},
        "step 'work' uses foreach.*Remove",
    ),
    "no foreach": (start("self.next(self.work)"), "step 'start'.*Add foreach="),
    "foreach to the aggregator": (start("self.next(self.end, foreach='sites')"), "Remove foreach"),
    "straight to a join": (start("self.next(self.join)"), "no inputs for it. Fan out"),
    "a name for a step": (start("self.next('end')"), r"as in self.next\(self.end\)"),
    "a list for foreach": (
        start("self.next(self.work, foreach=self.sites)"),
        "the name of an attribute",
    ),
    "foreach unset": (start("self.next(self.work, foreach='all')"), "self.all, which is not set"),
    "no sites": (start(FAN_OUT, "[]"), "which is empty. Select"),
    "one name for sites": (start(FAN_OUT, "'a'"), "is a str. Make it a list"),
    "an unknown site": (start(FAN_OUT, "['a', 'c']"), "holds 'c'. The runtime's sites are a"),
    "a repeated site": (start(FAN_OUT, "['a', 'a']"), "names 'a' twice"),
    "an unknown include": (fan_out("include=['modle']"), "'modle' in include.*mean 'model'"),
    "an unknown exclude": (fan_out("exclude=['model', 'x']"), "'x' in exclude.*Set it before"),
    "both filters": (fan_out("include=[], exclude=[]"), "both include and exclude. Keep one"),
    "a string for a filter": (fan_out("exclude='model'"), "a list of names"),
    "a stranger in require": (fan_out("require=['c']"), "lacks c, named in require"),
    "a misspelt keyword": (fan_out("exclud=['model']"), "gives next 'exclud'.*mean 'exclude'"),
    "a keyword with a value": (fan_out("rate=1, n=2"), "gives next 'rate', 'n'.*set an attribute"),
    "a keyword in a dict": (fan_out("**dict(inclde=[])"), "gives next 'inclde'.*mean 'include'"),
    "require alone": (start("self.next(self.end, require='all')"), "require= without foreach="),
}


@pytest.mark.parametrize(("steps", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_reported_with_its_line_and_cure(define, tmp_path, steps, message):
    with pytest.raises(FlowError, match=message) as caught:
        run(define(**steps))
    filename, line = re.match(r"(.*?):(\d+): ", str(caught.value)).groups()
    assert filename == str(tmp_path / "malformed.py")
    assert (tmp_path / filename).read_text().splitlines()[int(line) - 1].endswith("# here")


def test_a_flow_without_start_is_told_to_add_it(define):
    with pytest.raises(FlowError, match=r"malformed.py:3: .*Add `@aggregator def start"):
        run(define(start=""))


def test_what_the_source_shows_is_refused_before_any_step_runs(define):
    with pytest.raises(FlowError, match="step 'join' never calls"):
        run(define(start=step("start", "1 / 0", FAN_OUT), join=step("join", "pass")))


@pytest.mark.parametrize(
    "steps",
    [
        {"join": step("join", "self.next(self.end, round=2)")},
        {"join": step("join", "self.next(getattr(self, 'end'), round=2, **{})")},
        {"join": step("join", "self.go()"), "go": "def go(self): self.next(self.end, round=2)"},
    ],
    ids=["plain", "with unknown parts", "in a method"],
)
def test_an_unknown_keyword_is_refused_before_any_step_runs(define, steps):
    with pytest.raises(FlowError, match="step 'join' gives next 'round'"):
        run(define(start=step("start", "1 / 0", FAN_OUT), **steps))


SOUND_ODDITIES = {
    "next in a method": {
        "join": step("join", "self.go()"),
        "go": "def go(self):\n    self.next(self.end)",
    },
    "next by getattr": {"join": step("join", "self.next(getattr(self, 'e' + 'nd'))")},
    "a broken step that nothing reaches": {"spare": "@collaborator\ndef spare(self):\n    pass"},
    "a join with a default": {
        **start("self.next(self.join)"),
        "join": "@aggregator\ndef join(self, inputs=None):\n    self.next(self.end)",
    },
    "a keyword for another object's next": {
        "join": step("join", "if not inputs: self.pages.next(size=2)", "self.next(self.end)")
    },
    "a keyword for the flow's own next": {
        "join": step("join", "self.next(self.end, note='done')"),
        "next": "def next(self, step, note='', **rest):\n    super().next(step, **rest)",
    },
    "a keyword for the step": start("self.next(step=self.work, foreach='sites')"),
}


@pytest.mark.parametrize("steps", SOUND_ODDITIES.values(), ids=SOUND_ODDITIES)
def test_an_unusual_but_sound_flow_runs(define, steps):
    assert run(define(**steps)).status == "completed"


HELPER = "def pick(self, items):\n    return items[1]"


@pytest.mark.parametrize(
    "code",
    [
        "x = inputs[1].model",
        "left, right = inputs",
        "left, right = (i.model for i in inputs)",
        "models = [i.model for i in inputs]; x = models[2]",
        "x = zip(inputs, self.weights)",
        "x = dict(zip(self.sites, [i.model for i in inputs]))",
        "x = fedavg([i.model for i in inputs], self.weights)",
        "x = np.average([i.loss for i in inputs], weights=[1, 2])",
        "for n, i in enumerate(inputs): self.total += self.weights[n] * i.loss",
        "x = [inputs[n].loss * self.weights[n] for n in range(len(inputs))]",
        "x = self.pick(inputs)",
        "x = self.pick(items=inputs)",
        "models: list = [i.model for i in inputs]; x = models[1]",
        "x = zip(inputs[1:], self.weights[1:])",
        "self.totals = [t + i.loss for t, i in zip(self.totals, inputs)]",
        "x = fedavg([i.model for i in inputs], self.weights[: len(inputs)])",
        "x = zip(self.sites, map(str, inputs))",
    ],
)
def test_a_join_that_relies_on_positions_is_found(define, code):
    flow_class = define(join=step("join", code, "self.next(self.end)"), pick=HELPER)
    doubt = positional_joins(flow_class)["join"]
    assert re.search(r"malformed.py:\d+$", doubt.where) and "`inputs`" in doubt.problem
    assert steps_before_positional_joins(flow_class) == ["work"]


@pytest.mark.parametrize(
    "code",
    [
        "x = inputs[0].model",
        "x = inputs[-1]",
        "x = inputs['b'].model",
        "first, *rest = inputs",
        "for i in inputs[1:]: self.total += i.loss",
        "x = [i.shape[1] for i in inputs]",
        "x = zip([i.model for i in inputs], [i.count for i in inputs])",
        "counts = [i.count for i in inputs]; x = zip(inputs, [c / sum(counts) for c in counts])",
        "x = fedavg([i.model for i in inputs], weights=[i.count for i in inputs])",
        "x = fedavg([i.model for i in inputs], weights=None)",
        "x = [self.weights[i.input] * i.loss for i in inputs]",
        "self.n = [i.count for i in inputs]; self.n = [n * i.loss for n, i in zip(self.n, inputs)]",
        "x = zip(*[i.layers for i in inputs])",
        "for n, i in enumerate(inputs): print(n, inputs[n].loss)",
        "x = np.stack([i.scores for i in inputs], axis=1)[1]",
    ],
)
def test_a_join_that_an_absence_cannot_mislead_is_left_alone(define, code):
    flow_class = define(join=step("join", code, "self.next(self.end)"))
    assert positional_joins(flow_class) == {}
    assert steps_before_positional_joins(flow_class) == []


def test_only_the_fan_out_that_ends_in_a_positional_join_needs_all_its_sites(define):
    flow_class = define(
        join=step("join", "self.next(self.score, foreach='sites')"),
        score="@collaborator\ndef score(self):\n    self.next(self.end)",
        end="@aggregator\ndef end(self, inputs):\n    left, right = inputs",
    )
    assert steps_before_positional_joins(flow_class) == ["score"]
