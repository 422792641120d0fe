"""A node that runs for long: floods of output, other programs, wrong clocks, odd disks."""

import asyncio
import errno
import os
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest
from flows.scripted import Scripted
from support import convoy, failure_of, finish, until, until_all_wait
from support.injection import restart_with

from convoyfl import FederatedRuntime, limits
from convoyfl.director.journal import Journal
from convoyfl.disk.blobs import BlobFolder
from convoyfl.errors import StorageError
from convoyfl.protocol.events import Notice, Printed, RoundOpened
from convoyfl.protocol.messages import Blob, new_hash
from convoyfl.transport import certificates, transfer

CAP = limits.OUTPUT_FIRST_BYTES + limits.OUTPUT_LATEST_BYTES


@pytest.mark.parametrize("kind", [Printed, Notice])
def test_a_run_keeps_the_first_and_the_latest_of_a_flood_through_restarts(tmp_path, kind):
    number = 0
    for _ in range(6):
        with closing(Journal(tmp_path)) as journal, journal.transaction():
            for _ in range(500):
                number += 1
                each = RoundOpened if number % 100 == 50 else kind
                event = each(round=1, text="x" * 10_000, number=number)
                journal.history.add("run", number, event.kind, event)
    with closing(Journal(tmp_path)) as journal:
        events = journal.history.read("run", 0, None, 1 << 30)[0]
    flood = [event for event in events if isinstance(event, kind)]
    (mark,) = [event for event in flood if "left out here" in event.text]
    assert (flood[0].number, flood[-1].number) == (1, 3000) and 150 < mark.number < 250
    assert 0.9 * CAP < sum(len(event.text) for event in flood) < CAP
    assert len(events) - len(flood) == 30
    assert (tmp_path / "journal.sqlite").stat().st_size < 1.5 * CAP


def test_a_director_caps_what_an_aggregator_prints(new_federation, tmp_path):
    federation = new_federation("a")
    smaller = """
        from convoyfl import limits
        limits.OUTPUT_FIRST_BYTES = limits.OUTPUT_LATEST_BYTES = 100_000
    """
    restart_with(federation.director, tmp_path, smaller)
    run = finish(federation, Scripted(tmp_path, {"aggregator:1": "flood"}, rounds=1))
    texts = [event.text for event in run.history(["output"])]
    assert sum(map(len, texts)) < 400_000 and sum("left out here" in text for text in texts) == 1


@pytest.mark.parametrize("role", ["director", "envoy"])
def test_a_reader_of_the_journal_holds_up_only_the_scrubbing(new_federation, tmp_path, role):
    federation = new_federation("a", envoy_settings={"error_detail": "full"})
    node = federation.director if role == "director" else federation.envoys["a"]
    run = failure_of(federation, Scripted(tmp_path, {"a:1": "raise"})).run_id
    until_all_wait(federation)

    def traces():
        # In another process: closing any descriptor of a file would drop this one's locks on it.
        line = ["grep", "-l", "ValueError: planted", *node.folder.glob("journal.sqlite*")]
        return subprocess.run(line, capture_output=True).stdout

    with closing(sqlite3.connect(node.folder / "journal.sqlite", isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM audit").fetchone()
        began = time.monotonic()
        if role == "director":
            convoy("delete", run, "--identity", federation.identity)
        else:
            assert "traces stay" in convoy("envoy", "delete", node.folder, run)
        assert finish(federation, Scripted(tmp_path, rounds=1)).status == "completed"
        assert time.monotonic() - began < 25 and traces()
    until(lambda: not traces())


def test_certificates_made_while_the_clock_was_ahead_lock_nobody_out(new_federation, tmp_path):
    federation = new_federation("a")
    ahead = f"""
        import datetime as real
        from convoyfl.director import server
        from convoyfl.transport import certificates
        class Ahead(real.datetime):
            @classmethod
            def now(cls, zone):
                days = 300 if os.path.exists({str(tmp_path / "ahead")!r}) else 0
                return real.datetime.now(zone) + real.timedelta(days=days)
        certificates.datetime = server.datetime = Ahead
    """
    restart_with(federation.director, tmp_path, ahead)
    (tmp_path / "ahead").touch()
    user = federation.add_user("late")
    (tmp_path / "ahead").unlink()
    expires = certificates.read((user / "certificate.pem").read_bytes()).expires
    assert expires.timestamp() - time.time() > 600 * 86400
    assert FederatedRuntime(identity=user).status().director == "waiting"


def receive(folder, data, chunk):
    blob = Blob(new_hash(data).hexdigest(), len(data))
    chunks = iter(range(0, len(data), chunk))

    async def next_chunk():
        at = next(chunks)
        return data[at : at + chunk]

    wanted = [(blob.digest, 0)]
    asyncio.run(transfer.receive_files(BlobFolder(folder), {blob.digest: blob}, wanted, next_chunk))
    return (folder / blob.digest).read_bytes()


def test_thousands_of_small_chunks_and_short_writes_arrive_whole(tmp_path, monkeypatch):
    data = os.urandom(300_000)
    pwritev = os.pwritev
    monkeypatch.setattr(transfer, "_BATCH_SECONDS", 60)
    assert receive(tmp_path, data, 100) == data
    monkeypatch.setattr(
        os, "pwritev", lambda to, parts, at: pwritev(to, [b"".join(parts)[:777]], at)
    )
    assert receive(tmp_path, data[1:], 100) == data[1:]


@pytest.mark.parametrize(
    ("number", "cure"),
    [(errno.ENOSPC, "Make room"), (errno.EIO, "Check that"), (errno.EROFS, "Mount its disk")],
)
def test_only_a_full_disk_is_called_one(tmp_path, monkeypatch, number, cure):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "pwritev", refuse)
    with pytest.raises(StorageError, match=f"{os.strerror(number)}. {cure}"):
        receive(tmp_path, b"data", 4)


@pytest.mark.parametrize("role", ["director", "envoy"])
def test_an_operator_accepts_new_data_for_the_states_that_the_node_holds(
    new_federation, tmp_path, role
):
    federation = new_federation("a")
    node = federation.director if role == "director" else federation.envoys["a"]
    spy = f"""
        from msgspec.structs import replace
        from convoyfl.node.supervisor.process import Worker
        send, pass_on = Worker.send, Worker._pass_on
        def noting(worker, job):
            if hasattr(job, "accepted_build"):
                with open({str(tmp_path / "setups")!r}, "a") as file:
                    print(job.accepted_build is not None, file=file)
            send(worker, job)
        def naming(worker, reply):
            if hasattr(reply, "own") and not reply.own.build:
                reply.own = replace(reply.own, build="first")
            pass_on(worker, reply)
        Worker.send, Worker._pass_on = noting, naming
    """
    restart_with(node, tmp_path, spy)
    flow = Scripted(tmp_path, {"a:2": "raise"})
    run = federation.runtime().attach(failure_of(federation, flow).run_id)

    def flag_after_resuming():
        before = len(flow.calls("a", 2))
        convoy("resume", run.id, "--redo", "--identity", federation.identity)
        until(lambda: len(flow.calls("a", 2)) > before and run.status == "failed")
        return (tmp_path / "setups").read_text().split()[-1]

    assert flag_after_resuming() == "False"
    assert f"convoy resume {run.id}" in convoy(role, "accept", node.folder, run.id)
    assert flag_after_resuming() == "True"
    assert "accepted new data" in convoy(role, "audit", node.folder)
    node.stop()
    assert "may go on" in convoy(role, "accept", node.folder, run.id)
    assert "no run 'x'" in convoy(role, "accept", node.folder, "x", status=1)
