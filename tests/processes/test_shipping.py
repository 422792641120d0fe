"""What travels from a user's script, and what stays behind."""

import asyncio
import os
import random
import subprocess
import venv
import zipfile

import pytest
from flows.scripted import Scripted
from support import convoy, files_holding, finish, paths_under, python, write

from convoyfl import Collaborator, FlowError, collaborator
from convoyfl.node.supervisor.environment import prepare
from convoyfl.protocol.messages import Bundle

FLOW = """
    from convoyfl import FLSpec, FederatedRuntime, aggregator, collaborator
    {top}

    class Flow(FLSpec):
        scale = 1

        @aggregator
        def start(self):
            self.sites = self.runtime.collaborators
            self.next(self.train, foreach="sites")

        @collaborator
        def train(self):
            self.value = {value}
            self.next(self.end)

        @aggregator
        def end(self, inputs):
            self.value = inputs[0].value

    {bottom}
"""
RUN = 'flow = Flow(); flow.runtime = FederatedRuntime(["a"]); flow.run(); print("got", flow.value)'


def source(value, top="", before="", guarded=True, run=RUN):
    lines = [*before.split("\n"), *run.split("; ")]
    bottom = (
        ['if __name__ == "__main__":', *(f"    {line}" for line in lines)] if guarded else lines
    )
    return FLOW.format(value=value, top=top.replace("\n", "\n    "), bottom="\n    ".join(bottom))


@pytest.fixture
def script(federation, tmp_path):
    def run(text, *arguments, status=0, path=""):
        env = os.environ | {"CONVOY_IDENTITY": str(federation.identity), "PYTHONPATH": str(path)}
        return python(
            write(tmp_path / "train.py", text), *arguments, env=env, cwd=tmp_path, status=status
        )

    return run


def test_own_modules_travel_and_nothing_else_does(script, federation, tmp_path):
    write(tmp_path / "tools" / "__init__.py", "from .maths import double")
    write(
        tmp_path / "tools" / "maths.py",
        "def double(x):\n    from lazy import TWO\n    return TWO * x",
    )
    write(tmp_path / "lazy.py", "TWO = 2")
    secret = os.urandom(8).hex()  # another test ships this module's own text
    write(tmp_path / "credentials.py", f"TOKEN = '{secret}'")
    write(tmp_path / "tools" / "data.csv", secret)
    text = source("tools.double(21)", "import tools", f"import credentials\nKEY = '{secret}'")
    assert "got 42" in script(text)
    assert files_holding(federation.folder, secret.encode()) == []


def test_tracebacks_show_the_users_own_files_and_lines(script, tmp_path):
    write(tmp_path / "helper.py", "\n# a comment\ndef divide(x):\n    return 1 / x")
    told = script(source("helper.divide(0)", "import helper"), status=1)
    assert (
        f'File "{tmp_path / "train.py"}", line 14, in train\n    self.value = helper.divide(0)'
        in told
    )
    assert f'File "{tmp_path / "helper.py"}", line 3, in divide\n    return 1 / x' in told


@pytest.mark.parametrize("run", [RUN, f"def main():;     {RUN.replace('; ', ';     ')}; main()"])
def test_a_script_without_a_guard_works_and_submits_once(script, federation, run):
    before = len(federation.runtime().runs())
    assert script(source("7", guarded=False, run=run)).count("got 7") == 1
    assert len(federation.runtime().runs()) == before + 1


def test_a_script_may_start_its_own_federation_without_a_guard(script):
    top = "import copy\nclass Model:\n    weight = 3"
    run = (
        "from convoyfl import Collaborator; from convoyfl.testing import Federation; "
        'sites = [Collaborator("a", private_attributes={"model": Model()})]; '
        "with Federation(sites) as federation:;     flow = Flow(); "
        "    flow.runtime = federation.runtime(); "
        '    flow.run(); print("got", type(flow.value) is Model)'
    )
    assert "got True" in script(source("copy.deepcopy(self.model)", top, guarded=False, run=run))


def test_an_import_that_would_start_a_run_is_told_what_to_change(script, tmp_path):
    write(tmp_path / "eager.py", "import convoyfl\nconvoyfl.FederatedRuntime().status()")
    told = script(source("1", "import eager"), status=1)
    assert (
        "eager.py:2: this line dials the Director" in told
        and 'under `if __name__ == "__main__":`' in told
    )


def test_values_set_outside_the_top_level_travel_and_are_listed(script, tmp_path):
    write(tmp_path / "config.py", "DEPTH = 1\nUNREAD = 1")
    top = "import argparse, config\nRATE = 1\nOPTIONS = {'warm': False}\nWIDTH = len('computed')"
    before = (
        "parser = argparse.ArgumentParser()\nparser.add_argument('--n', type=int)\n"
        "args = parser.parse_args()\n"
        "RATE = 0.5\nOPTIONS['warm'] = True\nFlow.scale = 4\nconfig.DEPTH = config.UNREAD = 9"
    )
    told = script(
        source("args.n, RATE, OPTIONS, self.scale, config.DEPTH, WIDTH", top, before), "--n", "3"
    )
    assert "got (3, 0.5, {'warm': True}, 4, 9, 8)" in told
    (listed,) = [line for line in told.splitlines() if line.startswith("Sending values")]
    assert "RATE = 0.5" in listed and "Flow.scale = 4" in listed
    assert "WIDTH" not in listed and "UNREAD" not in listed


def test_an_unguarded_command_line_gives_the_users_values_and_not_the_defaults(script):
    top = "import sys\nSIZE = int(sys.argv[1])\ndef area(side=SIZE):\n    return side * side"
    assert "got 25" in script(source("area()", top, guarded=False), "5")


def test_a_number_that_the_top_level_computes_differently_is_pointed_out(script):
    told = script(source("PROCESS == os.getpid()", "import os\nPROCESS = os.getpid()"))
    assert (
        "got True" in told
        and "PROCESS is computed at the top level, and comes out differently at a than" in told
    )


@pytest.mark.parametrize(
    "before", ["import json as tool", "import threading\ntool = threading.Lock()"]
)
def test_a_name_that_nodes_would_lack_is_refused_at_submission(script, before):
    told = script(source("str(tool)", before=before), status=1)
    assert "the flow needs 'tool'" in told and "submitted" not in told


def test_a_flow_in_a_package_runs_with_python_m(federation, tmp_path):
    write(tmp_path / "study" / "__init__.py", "")
    write(
        tmp_path / "study" / "model.py",
        "class Model:\n    def __repr__(self):\n        return 'a model'",
    )
    write(tmp_path / "study" / "train.py", source("Model()", "from .model import Model"))
    env = os.environ | {"CONVOY_IDENTITY": str(federation.identity)}
    assert "got a model" in python("-m", "study.train", cwd=tmp_path, env=env)


def test_a_class_of_the_script_travels_with_a_flow_from_a_module(script, tmp_path):
    write(tmp_path / "flow.py", source("self.model.grow()", run="pass"))
    text = """
        from convoyfl import FederatedRuntime
        from flow import Flow

        class Model:
            def grow(self):
                return Model()

        flow = Flow()
        flow.model, flow.runtime = Model(), FederatedRuntime(["a"])
        flow.run()
        print("got", type(flow.value) is Model)
    """
    assert "got True" in script(text)


def test_a_source_file_as_windows_saves_it_runs_the_same(federation, tmp_path):
    path = write(tmp_path / "train.py", source("'Zoë' == 'Zo\\xeb'", guarded=False))
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert "got True" in python(
        path, env=os.environ | {"CONVOY_IDENTITY": str(federation.identity)}
    )


def test_an_error_while_a_site_imports_the_flow_is_that_sites_failure(script):
    top = "import os\nassert os.path.basename(os.path.dirname(os.getcwd())) != 'b'"
    told = script(source("1", top, run=RUN.replace('["a"]', '["b", "a"]')))
    assert (
        "got 1" in told
        and "round 1, b: exception: AssertionError" in told
        and "line 3, in <module>" in told
    )


SITES = [Collaborator("a")]


class InATestModule(Scripted):
    @collaborator
    def train(self):
        assert self.gain == 1
        self.counted = []
        self.next(self.join)


@pytest.mark.parametrize("site", SITES)
def test_a_flow_may_stand_in_a_test_module_beside_its_participants(federation, tmp_path, site):
    assert finish(federation, InATestModule(tmp_path), [site.name]).failures == []


def test_a_flow_defined_in_a_function_is_refused(federation, tmp_path):
    class Inner(Scripted):
        pass

    flow = Inner(tmp_path)
    flow.runtime = federation.runtime()
    with pytest.raises(FlowError, match="Move the class to the top level"):
        flow.run()


@pytest.fixture
def wheel(tmp_path):
    """A package that the user has installed and the nodes have not."""
    path = tmp_path / "wheels" / "rare_package-1.0-py3-none-any.whl"
    path.parent.mkdir()
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("rare.py", "ANSWER = 42")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: rare-package\nVersion: 1.0\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "rare.py,,\n",
        }.items():
            archive.writestr(f"rare_package-1.0.dist-info/{name}", text)
    with zipfile.ZipFile(path) as archive:
        archive.extractall(tmp_path / "installed")
    return path


def test_a_site_that_lacks_a_package_says_so_first_or_installs_it_apart(
    new_federation, wheel, tmp_path
):
    federation = new_federation("ab")
    installing = {
        "CONVOY_INSTALL_REQUIREMENTS": "true",
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(wheel.parent),
    }
    for node in (federation.director, federation.envoys["a"]):
        node.stop()
        node.start(installing)
    text = source("self.gain = rare.ANSWER", "import rare", run=RUN.replace('["a"]', '["a", "b"]'))
    env = os.environ | {
        "CONVOY_IDENTITY": str(federation.identity),
        "PYTHONPATH": str(tmp_path / "installed"),
    }
    assert "got 42" in python(write(tmp_path / "train.py", text), env=env)
    first = federation.runtime().runs()[0].failures[0]
    assert (first.origin, first.round) == (
        "b",
        0,
    ) and "b lacks the package rare" in first.error_traceback
    assert federation.envoys["b"].is_running and paths_under(
        federation.envoys["a"].folder, "rare.py"
    )
    assert "No module named 'rare'" in python("-c", "import rare", status=1)
    run_id = federation.runtime().runs()[0].id
    site = federation.envoys["a"].folder
    assert "holds gain" in convoy("envoy", "export", site, run_id, cwd=tmp_path)


def test_runs_that_need_the_same_packages_at_once_build_one_environment(
    wheel, tmp_path, monkeypatch
):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheel.parent))
    built = []
    create = venv.create
    monkeypatch.setattr(venv, "create", lambda home, **how: built.append(create(home, **how)))
    bundle = Bundle([], "flow", "Flow", needs={"rare": "rare-package==1.0"})

    async def both():
        folder = tmp_path / "environments"
        return await asyncio.gather(*(prepare(bundle, "a", True, folder) for _ in range(2)))

    one, two = asyncio.run(both())
    assert len(built) == 1 and one == two
    assert subprocess.check_output([one.python, "-c", "import rare; print(rare.ANSWER)"]) == b"42\n"


def test_settings_objects_travel_however_they_were_changed(script, tmp_path):
    config = "import dataclasses\n@dataclasses.dataclass\nclass Config:\n    lr: float = 1\n"
    write(tmp_path / "config.py", f"{config}CFG = Config()\ndef rate():\n    return CFG.lr")
    top = (
        "from config import CFG, Config, rate\nclass Plain:\n    lr = 1\n"
        "plain, unchanged = Plain(), Config()\nrecord = Config()\noptions = dict(lr=1)"
    )
    before = "CFG.lr = 2\nplain.lr = 3\nsetattr(record, 'lr', 4)\n"
    before += "dict.update(options, lr=5)\nFlow.scale = 6"
    value = "rate(), plain.lr, record.lr, options['lr'], getattr(self, 'scale'), unchanged.lr"
    assert "got (2, 3, 4, 5, 6, 1)" in script(source(value, top, before))


def test_an_unguarded_script_seeds_the_nodes_and_keeps_its_data_to_itself(script, tmp_path):
    write(tmp_path / "rows.txt", "data")
    top = "import random, sys\nSEED = int(sys.argv[1])\nrandom.seed(SEED)\n"
    top += "rows = open('rows.txt').read()"
    run = RUN.replace("Flow();", "Flow(); flow.size = len(rows);")
    told = script(source("random.random()", top, guarded=False, run=run), "7")
    assert f"got {random.Random(7).random()}" in told


def test_what_an_unguarded_script_computes_from_its_arguments_is_computed_on_each_node(script):
    top = (
        "import os, sys\ndef ask():\n    return int(sys.argv[1])\nN = ask()\nHERE = N * os.getpid()"
    )
    assert "got True" in script(source("HERE == 2 * os.getpid()", top, guarded=False), "2")


def test_a_file_that_the_top_level_reads_is_explained(script, tmp_path):
    write(tmp_path / "rate.txt", "1")
    assert "opens a file that was not sent" in script(
        source("RATE", "RATE = open('rate.txt').read()"), status=1
    )


def test_a_file_is_found_both_ways_and_a_resume_brings_its_new_contents(
    script, federation, tmp_path
):
    write(tmp_path / "conf" / "rate.txt", "0")
    top = "import sys\nfrom pathlib import Path\nAT_IMPORT = Path('conf/rate.txt').read_text()"
    beside = "(Path(__file__).parent / 'conf' / 'rate.txt').read_text()"
    run = RUN.replace('["a"]', '["a"], files=["conf/rate.txt"]')
    run = run.replace("run()", "run(resume=sys.argv[1] or None)")
    text = source(f"8 // int(Path('conf/rate.txt').read_text()), AT_IMPORT, {beside}", top, run=run)
    told = script(text, "", status=1)
    assert "Sending files: conf/rate.txt" in told and "ZeroDivisionError" in told
    write(tmp_path / "conf" / "rate.txt", "2")
    assert "got (4, '2', '2')" in script(text, federation.runtime().runs()[-1].id)


def test_a_file_that_is_not_sent_is_pointed_out_before_the_run(script, tmp_path):
    write(tmp_path / "labels.json", "[]")
    told = script(source("open('labels.json').read()"), status=1)
    assert told.index("files=['labels.json']") < told.index("submitted")
