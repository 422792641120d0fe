"""What is read from a flow's code before it runs: the names in use, and the calls of `next`."""

import importlib
import runpy
import shutil
import sys

import pytest
from support import write

from convoyfl import FlowError, fedavg
from convoyfl.bundle import collect
from convoyfl.bundle.modules import ModuleFinder
from convoyfl.flow import analysis, source

STUDY = """
    import used_tools
    from convoyfl import FLSpec, aggregator, collaborator

    def beside(flow):
        return flow._beside

    class Flow(FLSpec):
        def __init__(self):
            super().__init__()
            self._direct = self._by_text = self._in_method = self._beside = self._key = 1

        @aggregator
        def start(self):
            self.sites = self.runtime.collaborators
            self.next({fan_out})

        def helper(self):
            return self._in_method

        @collaborator
        def train(self):
            self.x = self._direct, getattr(self, "_by_text"), self.helper(), beside(self)
            self.y = used_tools.Table().look_up()
            self.next(self.end)

        @aggregator
        def end(self, inputs):
            print(self._key, used_tools.AT_END)
"""
TOOLS = """
    SCALE = 1
    AT_END = 1
    UNREAD = 1

    class Table:
        _key = "a column"

        def look_up(self):
            return self._key, SCALE
"""


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def study(fan_out='self.train, foreach="sites"'):
        write(tmp_path / "used_tools.py", TOOLS)
        write(tmp_path / "using_study.py", STUDY.format(fan_out=fan_out))
        sys.modules.pop("using_study", None)
        return importlib.import_module("using_study")

    yield study
    del sys.modules["using_study"], sys.modules["used_tools"]


def test_a_site_is_not_given_a_secret_whose_name_only_another_module_uses(study):
    seed = analysis.site_seed(study().Flow())
    assert sorted(seed) == ["_beside", "_by_text", "_direct", "_in_method"]


def test_a_global_that_only_another_module_uses_travels_to_nodes_and_actors_alike(study):
    module = study()
    module.used_tools.SCALE = module.used_tools.AT_END = module.used_tools.UNREAD = 2
    code = analysis.code_of(module.Flow)
    bundle = collect.whole_flow(
        code, ModuleFinder(), in_state=[], notebook_path=None, requirements=[], trusted_types=[]
    )
    for_actors = collect.own_modules(code, ModuleFinder(), ["using_study"], [])
    assert bundle.values == for_actors.values == {"used_tools:AT_END": "2", "used_tools:SCALE": "2"}
    assert [each.name for each in bundle.modules] == ["used_tools", "using_study"]
    assert for_actors.modules == bundle.modules


@pytest.mark.parametrize(
    "fan_out",
    ['self.end, foreach="sites"', 'self.end, "sites"', 'step=self.end, foreach="sites"'],
)
def test_a_wrong_fan_out_is_refused_however_its_arguments_are_passed(study, fan_out):
    with pytest.raises(FlowError, match=r"using_study\.py:\d+: step 'start' uses foreach, but"):
        analysis.check(study(fan_out).Flow)


@pytest.mark.parametrize(
    "fan_out", ['self.train, "sites"', 'self.train, *["sites"]', 'self.train, **{"foreach": "s"}']
)
def test_a_mended_fan_out_is_accepted_once_its_module_is_imported_again(study, fan_out):
    with pytest.raises(FlowError, match="without saying at which sites"):
        analysis.check(study("self.train").Flow)
    analysis.check(study(fan_out).Flow)


def test_our_functions_are_told_from_the_users_wherever_the_file_that_asks_lies(tmp_path):
    moved = shutil.copy(source.__file__, tmp_path)
    for is_users in (source.is_users, runpy.run_path(moved)["is_users"]):
        assert is_users(write)
        assert not any(map(is_users, [fedavg, analysis.check, shutil.copy, pytest.approx, len]))
