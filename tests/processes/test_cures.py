"""A refusal names all that is missing, and advises only what has been seen to work."""

import ast
import ipaddress
import os
import re
import sqlite3
import string
import subprocess
import sys
import threading
import types

import pytest
from support import write
from support.crashes import segfault

from convoyfl import FLSpec, aggregator, collaborator
from convoyfl.codec.encoder import pack
from convoyfl.codec.refusal import Refused
from convoyfl.errors import ExperimentFailed


class Own:
    def __init__(self, part):
        self.part = part


class Reducing:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced

    def state_dict(self):
        return {"weight": 1}


def advised(text):
    return ast.literal_eval(re.search(r"trusted_types=(\[.*?\])", text)[1])


@pytest.fixture
def refusal(blob_store, vocabulary):
    def words(trusted=(), **values):
        with pytest.raises(Refused) as caught:
            pack(values, blob_store, vocabulary(trusted))
        return str(caught.value)

    return words


def test_one_line_admits_all_that_is_missing_and_keeps_what_was_trusted(refusal, trip):
    template = string.Template("$a")
    template.more = [Own(ipaddress.ip_address("127.0.0.1")), lambda: 1, string.Formatter()]
    values = {"x": template, "fine": 1, "y": ipaddress.ip_network("127.0.0.0/8")}
    text = refusal(["string.Formatter"], **values)
    assert "self.x is a string.Template" in text and "self.y is a ipaddress.IPv4Network" in text
    assert trip(values, advised(text))["x"].substitute(a=1) == "1"


def test_trust_is_not_advised_where_something_else_is_in_the_way(refusal):
    template = string.Template("$a")
    template.lock = threading.Lock()
    text = refusal(x=template)
    assert "trusted_types" not in text and "self.x.lock is a _thread.lock" in text


def test_trust_is_not_advised_for_what_crashes_when_it_is_loaded(refusal):
    text = refusal(x=Reducing(segfault, ()), y=string.Template("$a"))
    assert advised(text) == ["string.Template"]
    assert "could not be loaded. Send its state_dict()" in text


@pytest.mark.parametrize("acts", [subprocess.call, open, os.mkdir, sqlite3.connect])
def test_what_would_act_when_loaded_is_neither_advised_nor_tried(refusal, tmp_path, acts):
    marker = str(tmp_path / "marker")
    arguments = {subprocess.call: (["touch", marker],), open: (marker, "w")}.get(acts, (marker,))
    text = refusal(x=Reducing(acts, arguments))
    assert "trusted_types" not in text and "could let any node run code" in text
    assert not (tmp_path / "marker").exists()


def test_trust_is_not_advised_for_a_class_that_other_nodes_cannot_import(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "made_up", types.ModuleType("made_up"))
    exec("class Thing: pass", vars(sys.modules["made_up"]))
    text = refusal(x=sys.modules["made_up"].Thing())
    assert "trusted_types" not in text and "Send plain data" in text


class HandsOn(FLSpec):
    @aggregator
    def start(self):
        self.sites = ["a"]
        self.next(self.work, foreach="sites")

    @collaborator
    def work(self):
        self.out = [Own(string.Template("$a")), ipaddress.ip_address("127.0.0.1")]
        self.next(self.end)

    @aggregator
    def end(self, inputs):
        self.out = inputs[0].out


def test_the_line_that_a_site_advises_makes_the_next_run_work(federation):
    flow = HandsOn()
    flow.runtime = federation.runtime()
    with pytest.raises(ExperimentFailed) as caught:
        flow.run()
    flow.runtime = federation.runtime(trusted_types=advised(str(caught.value)))
    flow.run()
    assert flow.out[0].part.template == "$a"


SCRIPT = """
    import string
    import sys

    from convoyfl import Collaborator, FLSpec, aggregator, collaborator
    from convoyfl.errors import FlowError
    from convoyfl.testing import Federation

    BASE = 2
    RULES = {"square": lambda x: x**BASE}

    class Holder:
        pass

    class Study(FLSpec):
        def __init__(self, rule):
            super().__init__()
            self.rule = rule

        @aggregator
        def start(self):
            self.sites = self.runtime.collaborators
            self.next(self.work, foreach="sites")

        @collaborator
        def work(self):
            rule = self.rule
            self.rule = lambda x: rule(x) + len(RULES)
            self.next(self.end)

        @aggregator
        def end(self, inputs):
            self.rule = inputs[0].rule

    if __name__ == "__main__":
        BASE = 3
        holder = Holder()
        holder.text = string.Template("")
        with Federation([Collaborator("a")]) as federation:
            for flow in Study(RULES["square"]), Study(lambda x: x), Study(holder):
                flow.runtime = federation.runtime()
                try:
                    flow.run()
                    print("gives", flow.rule(2), file=sys.stderr)
                except FlowError as error:
                    print(error, file=sys.stderr)
"""


def test_a_scripts_lambdas_travel_unless_nodes_do_not_get_their_source(tmp_path):
    script = write(tmp_path / "study.py", SCRIPT)
    said = subprocess.run([sys.executable, script], capture_output=True, text=True).stderr
    assert "gives 9" in said
    assert "self.rule needs <lambda>, which other nodes cannot find" in said
    assert advised(said) == ["string.Template"]
