"""A user's flow, checked by `mypy --strict` against the installed package."""

import subprocess
import sys

# Under --strict an ignore that is not needed is an error, so each marks a mistake that is caught.
STUDY = """
from collections.abc import Callable
from typing import Self, assert_type

import numpy as np

from convoyfl import (
    Collaborator, ExperimentFailed, Failure, FederatedRuntime, FLSpec, Inputs, LocalRuntime,
    Policy, Run, aggregator, collaborator, log_metrics,
)
from convoyfl import FlSpec  # type: ignore[attr-defined]
from convoyfl.testing import Federation, rehearse


class Study(FLSpec):
    rounds: int = 3

    @aggregator
    def start(self) -> None:
        self.sites = assert_type(self.runtime.collaborators, list[str])
        self.next(self.count, foreach="sites", require="all")
        self.next("count")  # type: ignore[arg-type]
        self.next(self.count, foreach=self.sites)  # type: ignore[arg-type]

    @collaborator(num_gpus=1)
    def count(self) -> None:
        self.size = len(self.rows)  # private, and declared nowhere
        assert_type(self.input, str)
        log_metrics(size=self.size, loss=np.float32(0.5))
        log_metrics(site=self.input)  # type: ignore[arg-type]
        self.next(self.join)

    @aggregator
    def join(self, inputs: Inputs[Self]) -> None:
        assert_type(inputs["north"].rounds, int)
        assert_type(inputs.absent, dict[str, Failure])
        self.next(self.end)

    @aggregator
    def plain_join(self, inputs: Inputs) -> None:
        assert_type(inputs[0].input, str)
        self.total = sum(each.size for each in inputs[1:])

    @aggregator
    def end(self) -> None:
        pass


flow = Study(checkpoint=True)
flow.anything = 1
flow.rounds = "three"  # type: ignore[assignment]
flow.join()  # type: ignore[call-arg]
flow.count(1)  # type: ignore[call-arg]
step: Callable[[], None] = flow.count

sites = [Collaborator("north", lambda path: {"rows": [path]}, path="north.csv")]
flow.runtime = LocalRuntime(collaborators=sites, trusted_types=[Study, "pandas.DataFrame"])
flow.runtime.close()
flow.runtime = "local"  # type: ignore[assignment]
run = assert_type(flow.run(mode="async"), Run)
flow.run(mode="background")  # type: ignore[arg-type]

with Federation(["north", *sites]) as federation:
    flow.runtime = assert_type(federation.runtime(policy=Policy(retries=2)), FederatedRuntime)
    assert_type(flow.runtime.attach(run.id), Run)
    assert_type(federation.envoys["north"].pid, int)
    try:
        flow.run(resume=run, update={"rounds": 5})
    except ExperimentFailed as failed:
        assert_type(failed.step, str | None)

Policy(on_collaborator_error="ignore")  # type: ignore[arg-type]
rehearse(Study, sites)
"""


def test_a_type_checker_sees_the_real_types_and_allows_any_attribute(tmp_path):
    (tmp_path / "study.py").write_text(STUDY)
    # Other libraries' source is large, and is not what is checked.
    settings = "[mypy]\n[mypy-torch.*,ray.*,jax.*,pandas.*,sklearn.*]\nfollow_imports = skip\n"
    (tmp_path / "mypy.ini").write_text(settings)
    command = [sys.executable, "-m", "mypy", "--strict", "study.py"]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
