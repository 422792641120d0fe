"""Events as users see them, and what storage format 1 left of events and rounds."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
from msgspec.msgpack import decode, encode

from convoyfl.core.director.state import Phase
from convoyfl.director.journal import Journal
from convoyfl.protocol.events import EVENT_KINDS, HistoryEvent
from convoyfl.ui.history import History

FORMAT_1 = Path(__file__).parents[1] / "formats" / "1" / "director"
CRASH = {"origin": "a", "kind": "crash", "step": "train", "round": 1, "error_traceback": "Died."}

# Each kind as format 1 wrote it, with the sentence that it makes.
STORED = [
    (
        {"kind": "submitted", "round": 0, "text": "by user", "data": {"source": "f" * 64}},
        "submitted by user (source ffffffffffff)",
    ),
    (
        {"kind": "resumed", "round": 1, "data": {"source": "e" * 64}},
        "resumed (source eeeeeeeeeeee)",
    ),
    ({"kind": "started", "round": 0}, "started"),
    ({"kind": "round_opened", "round": 1}, "round opened"),
    (
        {
            "kind": "round_joined",
            "round": 1,
            "data": {"reported": {"a": [3.0, 1.0]}, "absent": {"b": "lost"}},
        },
        "joined 1 of 2 sites; absent: b",
    ),
    ({"kind": "output", "round": 1, "text": "hello", "site": "a"}, "hello"),
    (
        {"kind": "metrics", "round": 1, "data": {"values": [["train", "loss", 0.5]], "calls": [0]}},
        "loss=0.5",
    ),
    ({"kind": "step", "round": 1, "text": "train", "data": {"state": b"\xc0"}}, "step train"),
    ({"kind": "notice", "round": 1, "text": "a is back.", "site": "a"}, "a is back."),
    (
        {"kind": "failure", "round": 1, "text": "going on without it", "failure": CRASH},
        "crash in step train: Died. (going on without it)",
    ),
    ({"kind": "completed", "round": 1}, "completed"),
    ({"kind": "failed", "round": 1}, "failed"),
    ({"kind": "stopped", "round": 1, "text": "by user"}, "stopped by user"),
]


def test_the_kinds_are_the_documented_ones():
    assert [stored["kind"] for stored, _ in STORED] == EVENT_KINDS


@pytest.mark.parametrize(("stored", "sentence"), STORED, ids=EVENT_KINDS)
def test_a_stored_event_shows_users_what_was_stored(stored, sentence):
    event = decode(encode(stored), type=HistoryEvent)
    assert (event.kind, event.round) == (stored["kind"], stored["round"])
    assert (event.text, event.site) == (stored.get("text", ""), stored.get("site"))
    assert (event.data, event.sentence) == (stored.get("data", {}), sentence)
    assert msgspec.json.decode(msgspec.json.encode(event)) == msgspec.json.decode(
        msgspec.json.encode(stored)
    )


@pytest.fixture
def old_journal(tmp_path):
    """A connection to a journal of format 1, for changing it before it is first opened."""
    shutil.copy(FORMAT_1 / "journal.sqlite", tmp_path)
    with closing(sqlite3.connect(tmp_path / "journal.sqlite", isolation_level=None)) as connection:
        yield connection


def test_a_retry_that_format_1_only_put_in_words_is_still_marked(old_journal, tmp_path):
    rows = [
        encode({"kind": "failure", "round": 1, "text": text, "failure": CRASH})
        for text in ("trying again", "")
    ]
    for number, row in enumerate([*rows, b"damaged"], start=1):
        insert = "INSERT INTO events (run, number, kind, event) VALUES ('r', ?, 'failure', ?)"
        old_journal.execute(insert, (number, row))
    old_journal.close()
    history = History(1)
    with closing(Journal(tmp_path)) as journal:
        for event in journal.history.read("r", 0, None, 1 << 20)[0]:
            history.add(event)
    assert history.sites["a"].retries == {1: 1} and history.failure_count == 3


@pytest.mark.parametrize(("closed", "phase"), [(False, Phase.COLLECTING), (True, Phase.JOINING)])
def test_a_round_of_format_1_keeps_its_phase(old_journal, tmp_path, closed, phase):
    states = [decode(stored) for (stored,) in old_journal.execute("SELECT state FROM runs")]
    state = next(each for each in states if each["round"])
    state["round"]["closed"] = closed
    old_journal.execute("UPDATE runs SET state = ? WHERE id = ?", (encode(state), state["id"]))
    old_journal.close()
    with closing(Journal(tmp_path)) as journal:
        assert journal.run(state["id"]).round.phase is phase
