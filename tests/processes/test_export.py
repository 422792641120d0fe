"""An export loads, and loses no more than what truly cannot be pickled."""

import pickle

import pytest
import torch
from flows.noisy import Releasing, secrets
from support import convoy, failure_of

from convoyfl import Collaborator
from convoyfl.codec.blob_store import BlobStore
from convoyfl.errors import StorageError
from convoyfl.worker.export import pickled


class Unloadable:
    """Like Opacus's optimizer, it can be pickled but not loaded again."""

    def __reduce__(self):
        return int, ("no number",)


class Wrapper(Unloadable):
    def state_dict(self):
        return {"steps": 3}


def test_only_the_part_that_cannot_be_pickled_comes_as_its_state_dict(capsys):
    plain = torch.nn.Linear(2, 1)
    normed = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 1))
    optimizer = torch.optim.Adam(plain.parameters())
    given = {"nets": {"both": [plain, normed], "count": 2}, "optimizer": optimizer}
    loaded = pickle.loads(pickled(given | {"wrapper": Wrapper(), "hopeless": Unloadable()}))
    model, state = loaded["nets"]["both"]
    assert loaded["optimizer"].param_groups[0]["params"][0] is model.weight
    torch.testing.assert_close(state, normed.state_dict())
    assert loaded["nets"]["count"] == 2
    assert loaded["wrapper"] == {"steps": 3} and loaded["hopeless"] is None
    said = capsys.readouterr().out
    assert [name for name in loaded if f"self.{name} " in said] == ["nets", "wrapper", "hopeless"]


def test_the_export_of_an_unfinished_run_names_its_round(new_federation, tmp_path):
    federation = new_federation([Collaborator("a", secrets)])
    run = failure_of(federation, Releasing(tmp_path, slip=2)).run_id
    said = convoy("envoy", "export", federation.envoys["a"].folder, run, "--out", tmp_path / "out")
    assert "task in round 2, whether or not a join has counted it" in said


def test_a_damaged_file_is_named_with_its_cure_each_time_that_it_is_needed(tmp_path):
    blob = BlobStore(tmp_path).put(memoryview(bytes(100_000)))
    (tmp_path / blob.digest).write_bytes(b"x" * 100_000)
    for _ in range(2):
        with pytest.raises(StorageError, match=rf"aside as {blob.digest}\.damaged.*restore"):
            BlobStore(tmp_path).get(blob)
