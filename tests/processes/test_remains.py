"""A temporary federation goes with its block, but for what an error sends its reader to."""

import tempfile
from contextlib import suppress

import numpy as np
import pytest
from support import convoy, files_holding, python, write

from convoyfl import Collaborator, ConvoyError, ExperimentStopped, FlowError
from convoyfl.testing import Federation
from convoyfl.testing.remains import temporary_folder

FLOW = """
    import numpy as np
    from convoyfl import *
    from convoyfl.testing import Federation

    class Study(FLSpec):
        @aggregator
        def start(self):
            self.sites = self.runtime.collaborators
            self.next(self.train, foreach="sites")

        @collaborator
        def train(self):
            self.rows[0] += 1
            self.rows.tofile("copy")
            print("so far, so good")
            if getattr(self, "is_second", False):
                raise KeyError(self.rows[0].item())
            self.next(self.join)

        @aggregator
        def join(self, inputs):
            self.is_second = True
            self.next(self.train if self.sites else self.end, foreach="sites")

        @aggregator
        def end(self):
            pass

    if __name__ == "__main__":
        rows = np.full(100_000, 0.375)
        with Federation([Collaborator("a", private_attributes={"rows": rows})]) as federation:
            flow = Study()
            flow.runtime = federation.runtime()
            flow.run()
"""


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_a_failed_run_leaves_its_logs_and_errors_but_not_the_data(temporary, tmp_path):
    seen = python(write(tmp_path / "study.py", FLOW), status=1)
    (folder,) = temporary.iterdir()
    site = folder / "envoys/a"
    assert f"kept in {folder}" in seen and "convoy envoy errors DIR" in seen
    assert "KeyError: 2.375" in convoy("envoy", "errors", site)
    assert "task finished" in (site / "log").read_text()
    assert "so far, so good" in next(site.glob("runs/*/output.log")).read_text()
    assert files_holding(folder, np.full(100, 0.375).tobytes()) == []


def test_a_node_that_does_not_start_leaves_its_log(temporary, tmp_path, monkeypatch):
    write(tmp_path / "broken/grpc.py", "raise ImportError('built for another Python')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "broken"))
    federation = Federation([Collaborator("a")])
    with pytest.raises(ConvoyError, match="did not start"), federation:
        pass
    assert "built for another Python" in federation.director.log.read_text()


@pytest.mark.parametrize("error", [None, KeyError(), FlowError(), ExperimentStopped("run")])
def test_nothing_stays_if_the_nodes_have_nothing_to_add(temporary, error):
    with suppress(Exception), temporary_folder() as folder:
        (folder / "log").touch()
        if error:
            raise error
    assert list(temporary.iterdir()) == []
