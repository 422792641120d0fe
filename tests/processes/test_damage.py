"""Damage to a node's folder deletes nothing and alters nothing."""

import os
import random
import shutil
import sqlite3
from collections import Counter
from contextlib import closing

import msgspec
import pytest
from flows.scripted import Scripted
from flows.stateful import Stateful, participants
from support import (
    ROOT,
    convoy,
    convoy_json,
    failure_of,
    finish,
    paths_under,
    start,
    until,
    until_all_wait,
)

from convoyfl import ExperimentFailed
from convoyfl.director import records as director_records
from convoyfl.director.journal import DamagedRun
from convoyfl.director.journal import Journal as DirectorJournal
from convoyfl.envoy import records as envoy_records
from convoyfl.envoy.journal import Journal as EnvoyJournal
from convoyfl.envoy.operator import Site
from convoyfl.errors import ConvoyError, StorageError
from convoyfl.node.folder import locked
from convoyfl.node.journal.tables import Table
from convoyfl.protocol.messages import encode

MODEL = 20_000
FLIPS = int(os.environ.get("FLIPS", 700))
FORMAT_1 = ROOT / "tests" / "formats" / "1"
JOURNALS = {"director": DirectorJournal, "envoy": EnvoyJournal}


def stored_folder(role, tmp_path):
    """A copy of a real node's folder, in format 1."""
    source = FORMAT_1 / ("director" if role == "director" else "envoys/a")
    return shutil.copytree(source, tmp_path / role)


def contents(folder):
    """But for SQLite's scratch files and the log, which any start may write."""
    files = (path for path in paths_under(folder) if path.is_file() and path.stat().st_size)
    scratch = ("lock", "log", "journal.sqlite-shm")
    return {path: path.read_bytes() for path in files if path.name not in scratch}


def blobs(node, run):
    return {path for path in paths_under(node.folder / "runs" / run.id) if len(path.name) == 32}


def flip_record(node, table, run):
    with closing(sqlite3.connect(node.folder / "journal.sqlite")) as journal, journal:
        where = f"WHERE {table.key[0]} = ?"
        row, record = journal.execute(
            f"SELECT rowid, record FROM {table.name} {where}", (run,)
        ).fetchone()
        damaged = flipped(record, len(record) - 1, 0)
        journal.execute(f"UPDATE {table.name} SET record = ? WHERE rowid = ?", (damaged, row))


def put_back(node, copy):
    node.stop()
    shutil.rmtree(node.folder)
    shutil.copytree(copy, node.folder)
    node.start()


def take_copy(node, copy):
    node.stop()
    shutil.copytree(node.folder, copy)
    node.start()
    return copy


# A journal that is lost


def remove(journal):
    for path in journal.parent.glob("journal.sqlite*"):
        path.unlink()


def replace_with_another(journal):
    other = journal.parent.parent / "other"
    other.mkdir()
    JOURNALS[journal.parent.name](other).close()
    remove(journal)
    shutil.copy(other / journal.name, journal)


def flip_a_bit_in_the_log(journal):
    log = journal.with_name("journal.sqlite-wal")
    data = bytearray(log.read_bytes())
    data[-100] ^= 1
    log.write_bytes(data)
    journal.with_name("journal.sqlite-shm").unlink()


LOSSES = {
    "is missing": remove,
    "is empty": lambda journal: os.truncate(journal, 0),
    "is damaged": lambda journal: os.truncate(journal, journal.stat().st_size // 2),
    "is not this folder's own": replace_with_another,
    "has lost its": lambda journal: journal.with_name("journal.sqlite-wal").unlink(),
    "is older than the files": flip_a_bit_in_the_log,
}


@pytest.mark.parametrize("role", JOURNALS)
@pytest.mark.parametrize("loss", LOSSES)
def test_a_folder_that_has_lost_its_journal_is_refused_and_left_alone(role, loss, tmp_path):
    live = stored_folder(role, tmp_path / "live")
    with closing(JOURNALS[role](live)) as journal:
        journal.audit("someone", "did", "this")
        folder = shutil.copytree(live, tmp_path / role)  # as a kill leaves it, with its log
    LOSSES[loss](folder / "journal.sqlite")
    before = contents(folder)
    with pytest.raises(StorageError, match=f"{loss}.*Nothing was deleted"):
        JOURNALS[role](folder)
    assert contents(folder) == before


def test_nodes_and_commands_refuse_such_a_folder_in_words(new_federation, tmp_path):
    federation = new_federation("a")
    finish(federation, Scripted(tmp_path, size=MODEL))
    for role, node in (("envoy", federation.envoys["a"]), ("director", federation.director)):
        node.kill()
        remove(node.folder / "journal.sqlite")
        before = contents(node.folder)
        for command in ("start", "audit"):
            said = convoy(role, command, node.folder, status=1)
            assert "is missing" in said and "Put the journal back" in said
            assert "Traceback" not in said
        assert contents(node.folder) == before


@pytest.mark.parametrize("role", JOURNALS)
def test_an_older_journal_that_is_used_all_the_same_costs_no_newer_file(
    new_federation, tmp_path, role
):
    federation = new_federation("a")
    node = federation.director if role == "director" else federation.envoys["a"]
    flow = Scripted(tmp_path, {"a:2": "hold", "a:4": "raise"}, rounds=4, size=MODEL)
    run = start(federation, flow)
    until(lambda: flow.calls("a", 2))
    old = take_copy(node, tmp_path / "copy")
    flow.release("a")
    until(lambda: run.status == "failed")
    until_all_wait(federation)
    node.stop()
    newer = blobs(node, run)
    shutil.copy(old / "journal.sqlite", node.folder)
    with pytest.raises(ConvoyError, match="older than the files beside it"):
        node.start()
    (node.folder / "commits").unlink()
    node.start()
    if role == "envoy":
        convoy("resume", run.id, "--identity", federation.identity)
    with pytest.raises(ExperimentFailed) as caught:
        federation.runtime().attach(run.id).wait(60)
    until_all_wait(federation)
    assert caught.value.kind == "storage" and newer and newer <= blobs(node, run)


# Flipped bits


def in_use(journal):
    """Most of a journal's bytes are empty, so flips go where something is."""
    return [at for at in range(len(journal)) if any(journal[max(at - 2, 0) : at + 3])]


def flipped(data, at, bit):
    return data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def read_director(journal):
    """Each thing that a Director acts on, or None where the journal says that it is damaged."""
    found = {"audit": or_none(journal.audit_trail(), lambda entry: entry[2] == "damaged")}
    for table in director_records.ALL[:4]:
        found[table.name] = journal.all(table)
    summaries = journal.summaries(None)
    unfinished = [state.id for state in journal.runs_to_recover()]
    found["runs"] = list(summaries)
    for run, summary in summaries.items():
        state = journal.run(run)
        is_damaged = isinstance(state, DamagedRun)
        row = state, summary, run in unfinished, journal.recollection(run)
        found["run", run] = None if is_damaged else row
        found["source", run] = unless_damaged(journal.experiment, run)
        events = journal.history.read(run, 0, None, 1 << 30)[0]
        found["events", run] = or_none(events, lambda each: "damaged" in each.sentence)
        found["metrics", run] = unless_damaged(journal.history.read, run, 0, ["metrics"], 1 << 30)
    return found


def read_envoy(journal):
    found = {
        "audit": or_none(journal.audit_trail(), lambda entry: entry[2] == "damaged"),
        "errors": or_none(journal.errors(), lambda error: "damaged" in error.text),
        "holdings": or_none(journal.holdings(), lambda holding: holding.is_damaged),
    }
    for run, request in journal.all(envoy_records.REQUESTS).items():
        found["request", run] = request, journal.has_left(run), journal.verdict(request.source)
        found["source", run] = unless_damaged(journal.bundle, request.source)
    return found


def or_none(items, is_damaged):
    return None if any(map(is_damaged, items)) else items


def unless_damaged(read, *arguments):
    try:
        return read(*arguments)
    except StorageError as error:
        assert "damaged" in str(error)
        return None


def add_decisions(role, journal):
    if role == "director":
        journal.put(director_records.MEMBERS, director_records.Membership("user", "k", True), "eve")
        journal.delete_run(journal.run(journal.run_ids(None)[-1]))
    else:
        run = journal.holdings()[0].run
        journal.withdraw(run)
        journal.set_verdict(journal.source_of(run), "rejected")
        journal.add_error(run, 1, "train", "planted")


@pytest.mark.parametrize(("role", "read"), [("director", read_director), ("envoy", read_envoy)])
def test_no_flipped_bit_changes_what_is_read(role, read, tmp_path):
    folder = stored_folder(role, tmp_path)
    with closing(JOURNALS[role](folder)) as journal:
        add_decisions(role, journal)
        truth = read(journal)
    path = folder / "journal.sqlite"
    witness = (folder / "commits").read_bytes()
    sound = path.read_bytes()
    generator = random.Random(0)
    outcomes = Counter()
    for at in [*range(100), *generator.sample(in_use(sound), FLIPS)]:  # the header, and any
        bit = generator.randrange(8)
        remove(path)
        path.write_bytes(flipped(sound, at, bit))
        (folder / "commits").write_bytes(witness)
        try:
            journal = JOURNALS[role](folder)
        except ConvoyError as error:
            assert "damaged" in str(error), (at, bit)
            outcomes["refused"] += 1
            continue
        with closing(journal):
            found = read(journal)
        assert found.keys() == truth.keys(), (at, bit)
        assert all(found[name] in (None, truth[name]) for name in truth), (at, bit)
        outcomes["unchanged" if found == truth else "reported"] += 1
    assert outcomes["refused"] > 50 and outcomes["reported"] > 50


def test_a_damaged_run_fails_alone_and_keeps_its_files(new_federation, tmp_path):
    federation = new_federation("ab")
    flows = [Scripted(tmp_path, {f"{site}:2": "hold"}, size=MODEL) for site in "ab"]
    damaged, sound = (start(federation, flow, [s]) for flow, s in zip(flows, "ab", strict=True))
    until(lambda: flows[0].calls("a", 2) and flows[1].calls("b", 2))
    federation.director.stop()
    files = blobs(federation.director, damaged)
    flip_record(federation.director, director_records.RUNS, damaged.id)
    flip_record(federation.director, director_records.EVENTS, sound.id)
    federation.director.start()
    flows[1].release("b")
    with pytest.raises(ExperimentFailed, match="is damaged") as caught:
        damaged.wait(60)
    assert caught.value.kind == "storage" and files <= blobs(federation.director, damaged)
    assert sound.wait(60).state()["model"][0] == 6
    assert "Entry 1 of the history" in sound.history()[0].failure.summary
    assert "is damaged" in convoy("resume", damaged.id, "--identity", federation.identity, status=1)
    convoy("delete", damaged.id, "--identity", federation.identity)
    assert [run.id for run in federation.runtime().runs()] == [sound.id]


def test_a_damaged_holding_fails_that_site_in_that_run(new_federation, tmp_path):
    federation = new_federation("a")
    flow = Scripted(tmp_path, {"a:2": "once hold"}, size=MODEL)
    run = start(federation, flow)
    envoy = federation.envoys["a"]
    until(lambda: flow.calls("a", 2))
    envoy.stop()
    files = blobs(envoy, run)
    flip_record(envoy, envoy_records.HOLDINGS, run.id)
    envoy.start()
    with pytest.raises(ExperimentFailed, match="stored record of this run is damaged") as caught:
        run.wait(60)
    assert finish(federation, Scripted(tmp_path)).status == "completed"
    assert caught.value.kind == "storage" and files and files <= blobs(envoy, run)
    assert convoy_json("envoy", "status", envoy.folder)["runs"][0]["state"] == "damaged"
    assert "is damaged" in convoy("envoy", "export", envoy.folder, run.id, status=1, cwd=tmp_path)


# Old copies


def test_an_old_copy_of_the_director_takes_nothing_from_a_site(new_federation, tmp_path):
    federation = new_federation(**participants("a"))
    director = federation.director
    envoy = federation.envoys["a"]
    before_the_run = take_copy(director, tmp_path / "before")
    envoy.stop()
    run = start(federation, Stateful(tmp_path, rounds=None))
    before_round_1 = take_copy(director, tmp_path / "queued")
    envoy.start()
    until(lambda: run.round >= 2)
    run.stop()
    until_all_wait(federation)
    with closing(Site(envoy.folder)) as site:
        held = site.journal.holding(run.id)
    latest = take_copy(director, tmp_path / "latest")

    put_back(director, before_the_run)
    finish(federation, Stateful(tmp_path, rounds=1))  # by then the site has asked about the first
    put_back(director, before_round_1)
    with pytest.raises(ExperimentFailed, match="the Director's folder is an old copy") as caught:
        federation.runtime().attach(run.id).wait(60)
    assert (caught.value.origin, caught.value.kind) == ("a", "storage")
    convoy("delete", run.id, "--identity", federation.identity)
    finish(federation, Stateful(tmp_path, rounds=1))
    with closing(Site(envoy.folder)) as site:
        assert site.journal.holding(run.id) == held

    put_back(director, latest)
    convoy("resume", run.id, "--identity", federation.identity)
    until(lambda: run.round > held.finished.round)
    assert run.failures == []


def test_an_old_copy_of_a_site_does_not_pass_its_state_off_as_the_last(new_federation, tmp_path):
    federation = new_federation("a")
    envoy = federation.envoys["a"]
    flow = Scripted(tmp_path, {"a:2": "hold"})
    run = start(federation, flow)
    until(lambda: flow.calls("a", 2))
    old = take_copy(envoy, tmp_path / "copy")
    flow.release("a")
    run.wait(60)
    put_back(envoy, old)
    until(lambda: convoy_json("envoy", "status", envoy.folder)["runs"][0]["state"] != "resumable")
    said = convoy("envoy", "export", envoy.folder, run.id, "--out", tmp_path / "out")
    assert "not the run's final results" in said


def test_a_site_that_was_away_hears_of_a_deletion_after_the_directors_restart(
    new_federation, tmp_path
):
    federation = new_federation("a")
    envoy = federation.envoys["a"]
    error = failure_of(federation, Scripted(tmp_path, {"aggregator:2": "raise"}, size=MODEL))
    run = federation.runtime().attach(error.run_id)
    envoy.stop()
    first_files = envoy.folder / "runs" / run.id / "first-files"
    first_files.touch()
    assert blobs(envoy, run)
    convoy("delete", run.id, "--identity", federation.identity)
    federation.director.kill()
    federation.director.start()
    envoy.start()
    until(lambda: not (blobs(envoy, run) or first_files.exists()))


# Migration


def storage_format(folder):
    with closing(sqlite3.connect(folder / "journal.sqlite")) as journal:
        return journal.execute("PRAGMA user_version").fetchone()[0]


@pytest.mark.parametrize("role", JOURNALS)
def test_a_crash_during_the_migration_leaves_format_1_whole(role, tmp_path):
    folder = stored_folder(role, tmp_path)
    expected = convoy_json(role, "audit", stored_folder(role, tmp_path / "undisturbed"))
    crashing = os.environ | {"CONVOY_CRASH_AT": "journal.before_migration_commit"}
    convoy(role, "audit", folder, status=-9, env=crashing)
    assert storage_format(folder) == 1
    assert expected and convoy_json(role, "audit", folder) == expected
    assert storage_format(folder) == 2


@pytest.mark.parametrize("role", JOURNALS)
def test_a_command_does_not_migrate_under_an_older_node(role, tmp_path):
    folder = stored_folder(role, tmp_path)
    with locked(folder, role):  # as every release's node does
        assert "Restart it with this release" in convoy(role, "audit", folder, status=1)
    assert storage_format(folder) == 1


@pytest.mark.parametrize("role", JOURNALS)
def test_a_damaged_journal_of_format_1_is_migrated_or_refused_in_words(role, tmp_path):
    folder = stored_folder(role, tmp_path)
    path = folder / "journal.sqlite"
    generator = random.Random(0)
    refusals = []
    sound = path.read_bytes()
    for at in generator.sample(in_use(sound), FLIPS // 7):
        remove(path)
        (folder / "commits").unlink(missing_ok=True)
        path.write_bytes(flipped(sound, at, generator.randrange(8)))
        try:
            JOURNALS[role](folder).close()
        except ConvoyError as error:
            refusals.append(str(error))
    assert refusals and all("damaged" in text for text in refusals)


def test_the_migration_keeps_decisions_and_marks_what_may_have_left(tmp_path):
    folder = stored_folder("envoy", tmp_path)
    with closing(sqlite3.connect(folder / "journal.sqlite")) as old, old:
        old.execute("UPDATE sources SET verdict = 'rejected', decided = 1.0")
        old.execute("UPDATE requests SET withdrawn = 1")
    with closing(EnvoyJournal(folder)) as journal:
        completed, *unsettled = journal.holdings()
        run = completed.run
        assert journal.has_left(run) and journal.verdict(journal.source_of(run)) == "rejected"
        assert journal.times_offered(run) == 1
    for holding in unsettled:
        (base, _), (last, _) = holding.states
        assert holding.released_from(base) and not holding.released_from(last)


def test_a_later_release_adds_tables_and_fields_without_a_new_format(tmp_path):
    class Note(msgspec.Struct):
        text: str
        urgent: bool = False

    notes = Table("notes", ("name",), Note)

    class Later(EnvoyJournal):
        TABLES = (*EnvoyJournal.TABLES, notes)

    EnvoyJournal(tmp_path).close()
    with closing(Later(tmp_path)) as journal:
        journal.put(notes, msgspec.Raw(encode({"text": "kept"})), "first")
    with closing(EnvoyJournal(tmp_path)) as journal:
        journal.audit("someone", "went back", "")
    with closing(Later(tmp_path)) as journal:
        assert journal.get(notes, "first") == Note("kept")
