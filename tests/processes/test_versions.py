"""The user hears where a node has another version of a package that the flow imports."""

import os
import sys

import numpy
import pytest
from support import convoy, python, write
from support.wheels import install

from convoyfl.testing import Federation

FLOW = """
    import os
    import sys
    from contextlib import suppress

    import numpy
    import rare
    from convoyfl import *

    FAULT = {fault!r}

    def meet(place):
        if FAULT == place and rare.VERSION != "1.9":
            raise AttributeError("a patient's name")

    if FAULT == "import" and rare.VERSION == "1.5":
        raise ImportError("a patient's name")

    class Study(FLSpec):
        @aggregator
        def start(self):
            self.sites = self.runtime.collaborators
            self.next(self.train, foreach="sites")

        @collaborator
        def train(self):
            meet("step")
            if FAULT == "crash" and rare.VERSION != "1.9":
                os._exit(3)
            self.next(self.end)

        @aggregator
        def end(self, inputs):
            meet("join")

    if __name__ == "__main__":
        {first}
        flow = Study()
        flow.runtime = FederatedRuntime(policy=Policy(on_collaborator_error="stop", retries=0))
        with suppress(ExperimentFailed):
            flow.run()
"""
AT_SITE = "old has rare-package 1.5 (the flow was sent with 1.9)."
AT_DIRECTOR = "the Director has rare-package 2.0 (the flow was sent with 1.9)."


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    with Federation(["old", "same"]) as federation:
        nodes = federation.director, *federation.envoys.values()
        for node, version in zip(nodes, ["2.0", "1.5", "1.9"], strict=True):
            packages = install(tmp_path_factory.mktemp("packages"), version)
            node.stop()
            # The rehearsal's setting gives the aggregator a new worker for each step.
            node.start({"PYTHONPATH": str(packages), "CONVOY_REHEARSAL": "1"})
        yield federation


@pytest.fixture
def submit(federation, tmp_path):
    def run(fault, first=""):
        env = os.environ | {
            "CONVOY_IDENTITY": str(federation.identity),
            "PYTHONPATH": str(install(tmp_path / "packages", "1.9")),
        }
        seen = python(write(tmp_path / "study.py", FLOW.format(fault=fault, first=first)), env=env)
        return federation.runtime().runs()[-1], seen

    return run


def test_each_node_that_differs_says_so_once_before_the_first_round(submit):
    run, seen = submit(None)
    assert run.status == "completed" and AT_SITE in seen and AT_DIRECTOR in seen
    notices = [(each.round, each.text) for each in run.history() if each.kind == "notice"]
    assert sorted(notices) == [(0, AT_SITE), (0, AT_DIRECTOR)]


@pytest.mark.parametrize(
    ("fault", "summary"),
    [("import", "ImportError"), ("step", "AttributeError"), ("crash", "exited with status 3")],
)
def test_it_stands_beside_a_sites_failure_whose_message_is_hidden(
    federation, submit, fault, summary
):
    run, _ = submit(fault)
    failure = run.failures[0]
    assert failure.origin == "old" and summary in failure.summary
    assert f"This may be the cause: {AT_SITE}" in run.info().failure.error_traceback
    assert "patient's name" not in failure.summary
    assert AT_SITE in convoy("envoy", "errors", federation.envoys["old"].folder, "--run", run.id)


def test_it_stands_beside_the_aggregators_failure(submit):
    run, _ = submit("join")
    assert AT_DIRECTOR in run.info().failure.error_traceback


def test_python_and_numpy_count_too(submit):
    pose = (
        "import convoyfl.client.shipping as s, types; "
        "s.np = types.SimpleNamespace(__version__='1.0'); "
        "s.sys = types.SimpleNamespace(modules=sys.modules, "
        "version_info=types.SimpleNamespace(major=3, minor=9))"
    )
    _, seen = submit(None, pose)
    python = f"Python 3.{sys.version_info.minor} (the flow was sent with 3.9)"
    assert f"same has numpy {numpy.__version__} (the flow was sent with 1.0), {python}." in seen
