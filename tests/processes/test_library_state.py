"""What steps change in installed libraries comes back after a restart, or fails it by name."""

import sqlite3
import textwrap
from contextlib import closing

import pytest
from support import write
from support.lives import Site

from convoyfl.errors import StorageError

LIBRARY = """
    import types
    import numpy as np
    LEVEL = 0
    _mode = "plain"
    REGISTRY = {"old": 0, "inner": {"depth": 0}}
    HOOKS = []
    TABLE = np.zeros(3)
    config = types.SimpleNamespace(rate=1)
    _handlers = {}
    _memo = {}
    _rng = None
    class Layer:
        scale = 1
        def forward(self):
            return self.scale
    def double(x):
        return 2 * x
    def set_mode(mode):
        global _mode
        _mode = mode
    def mode():
        return _mode
    def on(event, handler):
        _handlers[event] = handler
    def fire(event):
        return _handlers.get(event, int)()
    def remembered(key):
        return _memo.setdefault(key, (each for each in "ab")) is not None
    def noise():
        global _rng
        if _rng is None:
            _rng = np.random.default_rng(0)
        return _rng.random()
"""

STUDY = """
import builtins, functools, logging, sys, threading, warnings
from unittest import mock
import numpy as np, pandas as pd, torch
{top}
build = dict
def step(flow):
    import shelf
    shelf.remembered(flow.round)
    if flow.round == 2:
{change}
    return repr({look})
"""

# What the second round does, and an expression that shows it.
CHANGES = {
    "a constant": ("shelf.LEVEL = 3", "shelf.LEVEL"),
    "a new name": ("np.foo = [1]", "getattr(np, 'foo', None)"),
    "a deleted name": ("del shelf.LEVEL", "hasattr(shelf, 'LEVEL')"),
    "a computed name": ("setattr(shelf, 'level'.upper(), 4)", "getattr(shelf, 'level'.upper())"),
    "a class attribute": ("shelf.Layer.scale = 5", "shelf.Layer().forward()"),
    "a method": (
        "torch.nn.Linear.forward = lambda self, x: 7",
        "type(torch.nn.Linear(1, 1)(torch.ones(1)))",
    ),
    "a wrapper under the same name": (
        "old = shelf.double\nshelf.double = functools.wraps(old)(lambda x: old(x) + 1)",
        "shelf.double(1)",
    ),
    "a wrapper of C code": (
        "old = torch.relu\ntorch.relu = lambda x: old(x) + 1",
        "torch.relu(torch.ones(1))",
    ),
    "a patch with state": (
        "calls = []\nshelf.double = lambda x: calls.append(x) or len(calls)",
        "shelf.double(5)",
    ),
    "mock.patch": ("mock.patch('shelf.double', lambda x: 9).start()", "shelf.double(1)"),
    "a mock": ("mock.patch('shelf.double', return_value=9).start()", "shelf.double(1)"),
    "a setting": ("options = shelf.config\noptions.rate = 2", "shelf.config"),
    "a registry": ("shelf.REGISTRY['new'] = len\ndel shelf.REGISTRY['old']", "shelf.REGISTRY"),
    "a nested dict": ("shelf.REGISTRY['inner'].update(depth=1)", "shelf.REGISTRY"),
    "a list": ("shelf.HOOKS.append(1)", "shelf.HOOKS"),
    "a setter": ("shelf.set_mode('fancy')", "shelf.mode()"),
    "a hidden registry": ("shelf.on('end', lambda: 8)", "shelf.fire('end')"),
    "a global hook": (
        "torch.nn.modules.module.register_module_forward_hook(lambda *_: 6)",
        "torch.nn.Identity()(1)",
    ),
    "pandas' options": ("pd.options.display.max_rows = 3", "pd.get_option('display.max_rows')"),
    "a property": ("torch.backends.mkldnn.enabled = False", "torch._C._get_mkldnn_enabled()"),
    "builtins": ("builtins.answer = 42", "getattr(builtins, 'answer', None)"),
    "the recursion limit": ("sys.setrecursionlimit(4321)", "sys.getrecursionlimit()"),
    "warnings": ("warnings.simplefilter('error', UserWarning)", "warnings.filters[0]"),
    "a logger": (
        "logging.basicConfig(level=10, format='%(message)s!', force=True)",
        "(logging.root.level, [each.formatter._fmt for each in logging.root.handlers])",
    ),
    "a log file": (
        "logging.getLogger('run').addHandler(logging.FileHandler('log', 'w'))",
        "logging.getLogger('run').error(flow.round) or flow.round > 1 and open('log').read()",
    ),
    "a lazy generator": ("pass", "flow.round > 1 and shelf.noise()"),
}


def sites(tmp_path, source):
    code = write(tmp_path / "code" / "study.py", source).parent
    installed = write(tmp_path / "site-packages" / "shelf.py", LIBRARY).parent
    return [Site(tmp_path / name, "study", [code, installed]) for name in ("calm", "restarted")]


def study(change, look, top="import shelf"):
    return STUDY.format(top=top, change=textwrap.indent(change, " " * 8), look=look)


def assert_comes_back(tmp_path, source):
    calm, restarted = sites(tmp_path, source)
    expected = calm.live([1, 2, 3, 4]).outputs
    assert expected[0] != expected[2]
    first = restarted.live([1, 2])
    second = restarted.live([3], first.saved)
    assert first.outputs + second.outputs + restarted.live([4], second.saved).outputs == expected


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_a_library_comes_back(name, tmp_path):
    assert_comes_back(tmp_path, study(*CHANGES[name]))


def test_a_library_may_be_changed_by_the_step_that_first_imports_it(tmp_path):
    source = """
        build = dict
        def step(flow):
            if flow.round > 1:
                import shelf
                shelf.LEVEL += 1
                return shelf.LEVEL, shelf.noise()
    """
    assert_comes_back(tmp_path, source)


def test_state_that_only_a_library_holds_comes_back(tmp_path):
    top = "import shelf\nshelf.double = (lambda calls: lambda: calls.append(0) or len(calls))([])"
    assert_comes_back(tmp_path, study("shelf.TABLE[0] = 1", "(shelf.double(), shelf.TABLE)", top))


def test_a_librarys_container_that_a_step_keeps_is_still_the_librarys(tmp_path):
    look = "flow.round > 1 and (flow._hooks.append(1), shelf.HOOKS)"
    assert_comes_back(tmp_path, study("flow._hooks = shelf.HOOKS", look))


def test_what_cannot_be_saved_in_a_library_fails_the_restart_by_name(tmp_path):
    site, _ = sites(tmp_path, study("shelf.config.rate = (x for x in 'ab')", "0"))
    with pytest.raises(StorageError, match=r"the global shelf\.config\.rate is an iterator"):
        site.live([3], site.live([1, 2]).saved)


def test_a_librarys_generator_that_a_step_made_takes_a_salt(tmp_path):
    site, _ = sites(tmp_path, study("pass", "shelf.noise()"))
    calm = site.live([1, 2])
    assert site.live([2], calm.states[0], b"salt").outputs[0] not in calm.outputs


def test_a_file_that_the_callable_built_and_a_step_deleted_stays_deleted(tmp_path):
    source = """
        from pathlib import Path
        def build():
            Path("todo").write_text("once")
            return {}
        def step(flow):
            if flow.round == 2:
                Path("todo").unlink()
            return Path("todo").exists()
    """
    assert_comes_back(tmp_path, source)
    site, _ = sites(tmp_path / "uncounted", source)
    assert site.live([3], site.live([1, 2]).states[0]).outputs == [True]


def test_other_rows_in_a_database_fail_the_restart_until_they_are_accepted(tmp_path):
    def run(script):
        with closing(sqlite3.connect(tmp_path / "data.db")) as database:
            database.executescript(script)

    source = f"""
        import sqlite3
        def build():
            return {{"rows": sqlite3.connect({str(tmp_path / "data.db")!r})}}
        def step(flow):
            return flow.rows.execute("SELECT sum(x) FROM data").fetchone()[0]
    """
    site, _ = sites(tmp_path, source)
    run("CREATE TABLE data (x); CREATE TABLE log (x); INSERT INTO data VALUES (1)")
    saved = site.live([1]).saved
    run("INSERT INTO log VALUES (1)")
    saved = site.live([2], saved).saved
    run("UPDATE data SET x = 2")
    with pytest.raises(StorageError, match=r"self\.rows came out differently"):
        site.live([3], saved)
    accepted = site.live([3], saved, accepted_build="")
    assert site.live([4], accepted.saved).outputs == [2]
