"""What stays on disk, and what happens when it is full or damaged."""

import os
import pickle
import shutil
import sqlite3
import time
from contextlib import ExitStack, chdir, closing
from unittest.mock import Mock

import numpy as np
import pytest
from flows.scripted import Scripted
from flows.stateful import SIZE, Stateful, participants
from support import (
    convoy,
    convoy_json,
    disk_use,
    disks,
    failure_of,
    finish,
    kinds,
    paths_under,
    start,
    until,
    until_all_wait,
    write,
)

from convoyfl import ExperimentFailed
from convoyfl.cli import main
from convoyfl.disk.blobs import BlobFolder
from convoyfl.envoy.files import SiteFiles
from convoyfl.errors import StorageError
from convoyfl.protocol.messages import Blob

MODEL = 250_000
MODEL_BYTES = 8 * MODEL


def stored(node, run):
    return disk_use(node.folder / "runs" / run.id)


def test_use_is_bounded_while_a_run_goes_on_and_after_it(federation, tmp_path):
    flow = Scripted(tmp_path, {"aggregator:20": "hold"}, rounds=20, size=MODEL)
    run = start(federation, flow)
    until(lambda: flow.calls("aggregator", 20))
    # Three results, the checkpoint, and the file that the next checkpoint will be written over.
    until(lambda: stored(federation.director, run) < 5.5 * MODEL_BYTES)
    until(lambda: stored(federation.envoys["a"], run) < 3.5 * MODEL_BYTES)
    flow.release("aggregator")
    run.wait(60)
    until(lambda: MODEL_BYTES <= stored(federation.director, run) < 1.1 * MODEL_BYTES)
    until(lambda: stored(federation.envoys["a"], run) == 0)
    assert run.state()["model"][0] == 40


def test_twenty_runs_with_mixed_endings_each_leave_a_bounded_amount(federation, tmp_path):
    director = federation.director
    site = federation.envoys["a"]
    runs = []
    plans = {"completed": {}, "failed": {"aggregator:2": "raise"}, "stopped": {"a:2": "hold"}}
    endings = (list(plans) * 7)[:20]
    for number, ending in enumerate(endings):
        (folder := tmp_path / str(number)).mkdir()
        flow = Scripted(folder, plans[ending], rounds=2, size=MODEL)
        runs.append(run := start(federation, flow, ["a"]))
        if ending == "stopped":
            until(lambda flow=flow: flow.calls("a", 2))
            run.stop()
        until(lambda run=run, ending=ending: run.status == ending)
    until_all_wait(federation)

    def models(node, run):
        return round(stored(node, run) / MODEL_BYTES, 1)

    # What can be resumed keeps its state until it is deleted.
    most = {"completed": (1, 0), "failed": (2, 3), "stopped": (1, 2)}
    for run, ending in zip(runs, endings, strict=True):
        until(lambda run=run, limit=most[ending][0]: 1 <= models(director, run) <= limit)
        until(lambda run=run, limit=most[ending][1]: models(site, run) <= limit)
        main(["delete", run.id, "--identity", str(federation.identity)])
    until(lambda: not any(stored(node, run) for node in (director, site) for run in runs))


def test_a_site_keeps_a_failed_runs_state_until_the_run_is_deleted(federation, tmp_path):
    flow = Scripted(tmp_path, {"aggregator:2": "raise"}, size=MODEL)
    envoy = federation.envoys["a"]
    run = federation.runtime().attach(failure_of(federation, flow).run_id)
    until_all_wait(federation)
    envoy.stop()
    assert stored(envoy, run) >= 2 * MODEL_BYTES
    convoy("delete", run.id, "--identity", federation.identity)
    envoy.start()
    until(lambda: stored(envoy, run) == 0 and stored(federation.envoys["b"], run) == 0)


def test_a_start_sweeps_what_is_known_to_be_over_and_nothing_else(federation, tmp_path):
    run, deleted = (finish(federation, Scripted(tmp_path, size=MODEL)) for _ in range(2))
    convoy("delete", deleted.id, "--identity", federation.identity)
    until_all_wait(federation)
    federation.director.kill()
    runs = federation.director.folder / "runs"
    unknown = write(runs / "never-recorded" / "blob", "perhaps the only copy")
    strays = [runs / deleted.id / "blob", runs / run.id / "aggregator" / f"{'0' * 32}.part"]
    for path in strays:
        write(path, "left over")
    federation.director.start()
    until(lambda: not any(path.exists() for path in strays))
    assert run.state()["model"][0] == 6 and unknown.exists()
    assert "does not know never-recorded" in federation.director.log.read_text()


def test_a_nodes_own_results_stay_until_its_operator_deletes_them(new_federation, tmp_path):
    federation = new_federation(**participants("a"))
    run = finish(federation, Stateful(tmp_path))
    site = federation.envoys["a"].folder
    until_all_wait(federation)
    convoy("export", run.id, "--out", tmp_path / "owner", "--identity", federation.identity)
    private = pickle.loads((tmp_path / "owner" / "private_attributes.pkl").read_bytes())
    assert len(private["log"]) == 4 and private["momentum"].shape == (SIZE,)
    assert (tmp_path / "owner" / "files" / "report.txt").read_text() == "round 4"

    convoy("delete", run.id, "--identity", federation.identity)
    until(lambda: stored(federation.envoys["a"], run) < 8.1 * SIZE)
    convoy("envoy", "export", site, run.id, "--out", tmp_path / "site")
    private = pickle.loads((tmp_path / "site" / "private_attributes.pkl").read_bytes())
    generator = np.random.default_rng(0)
    assert private.keys() == {"variate", "tasks"} and private["tasks"] == 4
    assert np.array_equal(private["variate"], sum(generator.normal(size=SIZE) for _ in range(4)))
    assert (tmp_path / "site" / "files" / "notes.txt").read_text() == "a trained round 4"
    assert site.stat().st_mode & 0o077 == 0

    (shown,) = convoy_json("envoy", "status", site)["runs"]
    assert shown["results_sent"] == 4 and shown["attributes_sent"]["model"] == "numpy.ndarray"
    convoy("envoy", "delete", site, run.id)
    assert not paths_under(site, f"*{run.id}*")


def test_a_run_that_goes_on_can_be_exported(new_federation, tmp_path):
    federation = new_federation(**participants("a"))
    run = start(federation, Stateful(tmp_path, rounds=None))
    site = federation.envoys["a"].folder
    until(lambda: run.round >= 2)
    convoy("envoy", "export", site, run.id, "--out", tmp_path / "site")
    private = pickle.loads((tmp_path / "site" / "private_attributes.pkl").read_bytes())
    generator = np.random.default_rng(0)
    draws = (generator.normal(size=SIZE) for _ in range(private["tasks"]))
    assert np.array_equal(private["variate"], sum(draws))
    shown = convoy("export", run.id, "--out", tmp_path / "owner", "--identity", federation.identity)
    assert "once the run has ended" in shown


def test_a_delete_that_was_interrupted_is_finished_by_the_next(tmp_path, monkeypatch):
    write((files := SiteFiles(tmp_path)).work("run") / "notes.txt", "private")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "rmtree", Mock(side_effect=KeyboardInterrupt))
        files.delete("run")
    files.delete("run")
    assert paths_under(tmp_path) == []


def test_uploads_that_became_no_run_do_not_stay(federation, tmp_path):
    uploads = federation.director.folder / "uploads"
    old, recent = (write(uploads / name / "blob.part", "x") for name in ("old", "recent"))
    for path in (old, old.parent):
        os.utime(path, (0, time.time() - 3700))
    with pytest.raises(ValueError, match="No site named"):
        start(federation, Scripted(tmp_path, size=MODEL), ["nobody"])
    until(lambda: not old.exists() and disk_use(uploads) < MODEL_BYTES)
    assert recent.exists()


def test_a_model_whose_class_is_the_operators_own_can_be_exported(new_federation, tmp_path):
    source = """
        class Gain:
            uses = 0
            __array_ufunc__ = None

            def __radd__(self, model):
                self.uses += 1
                return model

            def __float__(self):
                return 0.0

            item, ndim = __float__, 0

        attributes = {"gain": Gain()}
    """
    write(tmp_path / "operator" / "site_data.py", source)
    federation = new_federation("a")
    envoy = federation.envoys["a"]
    envoy.stop()
    write(envoy.folder / "envoy.yaml", "a: {private_attributes: site_data.attributes}")
    with chdir(tmp_path / "operator"):
        envoy.start()
    run = finish(federation, Scripted(tmp_path))
    convoy("envoy", "export", envoy.folder, run.id, "--out", tmp_path / "out")
    assert (
        pickle.loads((tmp_path / "out" / "private_attributes.pkl").read_bytes())["gain"].uses == 3
    )


def damage(folder):
    paths = [
        path
        for path in paths_under(folder)
        if path.is_file() and path.stat().st_size >= MODEL_BYTES
    ]
    for path in paths:
        with path.open("r+b") as file:
            file.seek(1000)
            file.write(b"damage")
    assert paths


def test_a_damaged_file_at_a_site_is_that_sites_error(federation, tmp_path):
    flow = Scripted(tmp_path, {"b:2": "once hold"}, 2, MODEL)
    envoy = federation.envoys["b"]
    run = start(federation, flow)
    until(lambda: flow.calls("b", 2))
    envoy.kill()
    damage(envoy.folder / "runs" / run.id)
    envoy.start()
    assert kinds(run.wait(60)) == [("b", "storage", 2)] and flow.model[125] == 129
    assert "fails its checksum" in run.failures[0].error_traceback


def test_a_damaged_result_at_the_director_fails_a_run_that_can_be_resumed(federation, tmp_path):
    flow = Scripted(tmp_path, {"b:2": "hold"}, size=MODEL)
    run = start(federation, flow, ["a", "b"])
    until(lambda: flow.calls("b", 2) and run.info().reported == ["a"])
    for folder in (federation.director.folder / "runs" / run.id).glob("site-*"):
        damage(folder)
    flow.release("b")
    with pytest.raises(ExperimentFailed, match="fails its checksum") as caught:
        run.wait(60)
    assert (caught.value.origin, caught.value.kind, flow.model[125]) == (
        "aggregator",
        "storage",
        126.5,
    )
    flow.run(resume=run.id)
    assert flow.model[125] == 129.5


def test_a_damaged_broadcast_is_the_directors_failure_and_is_never_loaded(federation, tmp_path):
    flow = Scripted(tmp_path, {"aggregator:1": "hold"}, size=MODEL)
    envoy = federation.envoys["b"]
    run = start(federation, flow, ["a", "b"])
    until(lambda: flow.calls("aggregator", 1))
    envoy.kill()
    flow.release("aggregator")
    until(lambda: run.info().open_round == 2 and run.info().reported == ["a"])
    damage(federation.director.folder / "runs" / run.id / "aggregator")
    envoy.start()
    with pytest.raises(ExperimentFailed, match="fails its checksum"):
        run.wait(60)
    assert kinds(run) == [("aggregator", "storage", 2)] and not flow.calls("b", 2)


@pytest.fixture
def small_disk():
    """Mounts 80 MB at a folder, and gives a function that fills it."""
    with ExitStack() as stack:

        def mount(folder):
            if not stack.enter_context(disks.small_disk_at(folder)):
                pytest.skip("mounting a small file system needs root")

            def fill():
                until(lambda: not paths_under(folder, "discarded-*"))  # their room is yet to come
                return disks.fill(folder)

            return fill

        yield mount


@pytest.mark.parametrize(("where", "size"), [("aggregator", MODEL), ("a", MODEL), ("a", 4)])
def test_a_full_disk_at_the_director_fails_a_run_that_can_be_resumed(
    small_disk, new_federation, tmp_path, where, size
):
    fill = small_disk(tmp_path / "federation" / "director")
    federation = new_federation("ab")
    flow = Scripted(tmp_path, {f"{where}:2": "hold"}, size=size)
    run = start(federation, flow)
    until(lambda: flow.calls(where, 2))
    for spare in paths_under(federation.director.folder, "aggregator/spare-*"):
        # Or the checkpoint would need no room. Moved and not removed: the room of a removed file
        # comes free only when the Aggregator unmaps it, which may be after the disk was filled.
        spare.rename(federation.director.folder / f"moved-{spare.name}")
    filler = fill()
    flow.release(where)
    with pytest.raises(ExperimentFailed, match="Make room") as caught:
        run.wait(60)
    assert (caught.value.origin, caught.value.kind, flow.model[0]) == ("aggregator", "storage", 1.5)
    filler.unlink()
    federation.director.kill()
    federation.director.start()
    flow.run(resume=run.id)
    assert flow.model[0] == 4.5


@pytest.mark.parametrize("size", [MODEL, 4])
def test_a_full_disk_at_a_site_is_that_sites_error(small_disk, new_federation, tmp_path, size):
    fill = small_disk(tmp_path / "federation" / "envoys" / "b")
    flow = Scripted(tmp_path, {"b:2": "hold", "aggregator:2": "hold"}, size=size)
    run = start(new_federation("ab"), flow)
    until(lambda: flow.calls("b", 2))
    filler = fill()
    flow.release("b")
    until(lambda: flow.calls("aggregator", 2))
    filler.unlink()
    flow.release("aggregator")
    assert kinds(run.wait(60)) == [("b", "storage", 2)] and flow.tasks["b"] == [1, 3]


def test_a_refusal_for_lack_of_room_explains_why_what_is_free_is_too_little(small_disk, tmp_path):
    os.truncate(small_disk(tmp_path / "disk")(), 70 << 20)
    with pytest.raises(StorageError, match=r"1 MB more, besides 16\.8 MB .* 10\.5 MB free"):
        BlobFolder(tmp_path / "disk").wanted([Blob("0" * 32, 1_000_000)])


def test_a_newer_storage_format_is_refused_and_left_alone(tmp_path):
    convoy("director", "init", tmp_path, "--address", "localhost:1")
    with closing(sqlite3.connect(tmp_path / "journal.sqlite")) as journal:
        journal.execute("PRAGMA user_version = 99")
    before = (tmp_path / "journal.sqlite").read_bytes()
    assert "storage format 99, which is newer than the format 2" in convoy(
        "director", "start", tmp_path, status=1
    )
    assert (tmp_path / "journal.sqlite").read_bytes() == before
