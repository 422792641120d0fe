"""A notebook that has no marks and was never saved, in a real kernel."""

import os
import textwrap

import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook
from support import files_holding, write

from convoyfl import Collaborator
from convoyfl.testing import Federation

SECRET = os.urandom(8).hex()
FLOW = """
    class Study(FLSpec):
        divisor = 1

        @aggregator
        def start(self):
            self.sites = self.runtime.collaborators
            self.next(self.train, foreach="sites")

        @collaborator
        def train(self):
            self.seen = grow(MEAN), TABLE["late"](), SCALER.factor, tools.LEVEL, random.random()
            self.model.weight = WIDTH // self.divisor
            self.next(self.end)

        @aggregator
        def end(self, inputs):
            self.seen, self.model = inputs[0].seen, inputs[0].model
"""
RUN = """
    flow = Study()
    flow.model, flow.runtime = Model(), FederatedRuntime(["a"])
    run = flow.run()
    print("got", flow.seen, type(flow.model) is Model, flow.model.weight)
"""
CELLS = [
    "from __future__ import annotations",
    """
    %config Completer.use_jedi = False
    import functools, random
    import not_installed
    """,
    f"""
    import numpy as np
    import tools
    from convoyfl import *
    TOKEN = "{SECRET}"  # {SECRET}
    rows = np.loadtxt("rows.txt")
    MEAN = float(rows.mean()); print(TOKEN)
    tools.LEVEL = 9
    """,
    "def grow(x):\n    return 'an old version'",
    """
    SHIFT = 1
    def shifted(function):
        shift = SHIFT
        return functools.wraps(function)(lambda x: function(x) + shift)

    @shifted
    def grow(x: Undefined):
        return 2 * x
    """,
    "1 / 0\ndef grow(x):\n    return 'never defined'",
    """
    class Scaler:
        def __init__(self):
            self.lock = __import__("threading").Lock()
        def fit(self, factor):
            self.factor = factor
    class Model:
        pass
    SCALER = Scaler()
    TABLE = {}
    """,
    "SCALER.fit(3)\ndef late():\n    return 'late'\nTABLE['late'] = late",
    "SCALER = Scaler(no_such_argument=1)",
    "%%time\nWIDTH = 4",
    "def make_repeatable(n):\n    random.seed(n)\nmake_repeatable(7)",
    FLOW,
    "WIDTH *= 2",
    f"{RUN}    # first",
    FLOW,
    f"{RUN}    # again",
    "aggregator = collaborator = None\nStudy.divisor = 0\nflow.run()  # failing",
    "Study.divisor = 1\nSCALER = (flow.runtime, iter([]))\nflow.run()  # unsendable",
]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    desk = tmp_path_factory.mktemp("desk")
    write(desk / "rows.txt", "1 2 3")
    write(desk / "tools.py", "LEVEL = len('a')")
    cells = [new_code_cell(textwrap.dedent(cell).strip("\n")) for cell in CELLS]
    with Federation([Collaborator("a")]) as federation:
        environment = os.environ | {"CONVOY_IDENTITY": str(federation.identity)}
        client = NotebookClient(new_notebook(cells=cells), allow_errors=True, timeout=120)
        outputs = {
            cell.source.rpartition("# ")[2]: "".join(
                each.get("text") or each.get("evalue", "") for each in cell.outputs
            )
            for cell in client.execute(cwd=desk, env=environment).cells
        }
        yield federation, outputs


def test_the_nodes_run_what_the_kernel_runs(study):
    _, outputs = study
    assert "got (5.0, 'late', 3, 9, 0.32383276483316237) True 8" in outputs["first"]


def test_nothing_leaves_that_the_flow_does_not_use(study):
    federation, _ = study
    for text in (SECRET, "rows.txt", "an old version", "never defined"):
        assert files_holding(federation.folder, text.encode()) == []


def test_running_a_cell_again_needs_no_new_approval(study):
    federation, _ = study
    first, again = (run.history("submitted")[0] for run in federation.runtime().runs()[:2])
    assert first.source == again.source


def test_a_traceback_names_the_cell_by_its_prompt(study):
    _, outputs = study
    place = '"notebook.ipynb", cell 15, line 12, in train\n    self.model.weight'
    assert place in outputs["failing"]


def test_what_cannot_be_sent_is_refused_by_name(study):
    _, outputs = study
    assert "the flow needs 'SCALER'" in outputs["unsendable"]
