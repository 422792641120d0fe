"""A round's phases, and exchanges that ask only some sites, each with a message of its own."""

import msgspec
import pytest

from convoyfl.core.director.commands import Drive, Send
from convoyfl.core.director.scheduler import DirectorCore
from convoyfl.core.director.state import Phase, RunState, Trigger
from convoyfl.errors import Failure
from convoyfl.protocol.jobs import Cursor, Failed, FanOut, StepDone
from convoyfl.protocol.messages import (
    Assignment,
    Blob,
    Bundle,
    Consent,
    Experiment,
    Heartbeat,
    OwnState,
    Packed,
    Resumption,
    Submission,
    TaskResult,
    encode,
)
from convoyfl.protocol.rules import Rules


def packed(digit):
    return Packed(Blob(digit * 32, 100_000), [])


CHECKPOINT, BROADCAST, FOR_A, FOR_B, RESULT = map(packed, "01ab2")


def connect(core, sites, generation=1):
    consent = Consent(Assignment("r", generation, "user"), "willing")
    for site in sites:
        core.heartbeat(site, Heartbeat("instance", generation, consent), 0)


def core_in_a_round(sites):
    core = DirectorCore(0)
    experiment = Experiment(Bundle([], "flow", "Flow"), list(sites), Rules(retries=2), "")
    core.submit(Submission("r", experiment, CHECKPOINT, None), "user", 0, 0)
    connect(core, sites)
    own = OwnState(CHECKPOINT, [], [], {})
    fan_out = FanOut(list(sites), [], BROADCAST)
    done = StepDone("start", Cursor("train", "sites"), CHECKPOINT, [], own, fan_out)
    core.aggregator_replied("r", done, 0)
    return core


def core_in_a_second_exchange():
    """All but d have answered the broadcast, and a and b are then asked something more."""
    core = core_in_a_round("abcd")
    report(core, "abc")
    core.take_commands()
    core.active["r"].rounds.ask({"a": FOR_A, "b": FOR_B})
    core.active["r"].rounds.dispatch(0)
    return core


def report(core, sites):
    for site in sites:
        core.result(site, TaskResult(core.task_of(site), RESULT, "join"), 0)


def sent(core):
    sends = (each for each in core.take_commands() if isinstance(each, Send))
    return {each.site: each.orders.details.state for each in sends if each.orders.details}


def joined(core):
    jobs = [each.job for each in core.take_commands() if isinstance(each, Drive)]
    return [[each.site for each in job.inputs] for job in jobs if job.inputs]


def test_a_broadcast_is_stored_once_however_many_sites_are_sent_it():
    core = core_in_a_round("abcd")
    assert sent(core) == dict.fromkeys("abcd", BROADCAST)
    assert encode(core.find("r")).count(encode(BROADCAST)) == 1


def test_a_later_exchange_sends_each_site_its_own_message_and_leaves_the_others_alone():
    core = core_in_a_second_exchange()
    assert sent(core) == {"a": FOR_A, "b": FOR_B, "d": BROADCAST}
    assert {"a" * 32, "b" * 32} <= set(core.find("r").aggregator_files())
    report(core, "abd")
    assert joined(core) == [list("abcd")]


def test_an_answer_to_the_earlier_exchange_does_not_count_for_the_later_one():
    core = core_in_a_second_exchange()
    earlier = core.task_of("d")
    core.result("a", TaskResult(earlier, RESULT, "join"), 0)
    report(core, "bd")
    assert core.active["r"].rounds.pending == {"a"} and joined(core) == []


def test_a_sites_message_outlasts_a_restart_of_the_director():
    stored = encode(core_in_a_second_exchange().find("r"))
    core = DirectorCore(0)
    core.recover([msgspec.msgpack.decode(stored, type=RunState)], 0)
    connect(core, "abcd")
    assert sent(core) == {"a": FOR_A, "b": FOR_B, "d": BROADCAST}


def test_a_sites_message_outlasts_a_resume():
    core = core_in_a_second_exchange()
    state = core.find("r")
    core.stop("r", "user", 0)
    core.take_commands()
    core.resume(state, Resumption("r", "token"), "", 0)
    connect(core, "abcd", generation=2)
    assert sent(core) == {"a": FOR_A, "b": FOR_B, "d": BROADCAST}


def test_a_join_that_refuses_takes_the_round_back_to_the_absent_site_with_its_message():
    core = core_in_a_second_exchange()
    round_ = core.find("r").round
    core.skip("r", "b", "user", 0)
    report(core, "ad")
    assert round_.phase is Phase.JOINING and joined(core) == [list("acd")]
    core.aggregator_replied("r", Failed("exception", "join", "", needs_absent_sites=True), 0)
    assert round_.phase is Phase.COLLECTING and sent(core) == {"b": FOR_B}


def test_a_retry_sends_the_same_message_again():
    core = core_in_a_second_exchange()
    core.take_commands()
    failure = Failure("a", "crash", "train", 1, "SIGSEGV")
    core.result("a", TaskResult(core.task_of("a"), failure=failure, retry=True), 0)
    assert sent(core) == {"a": FOR_A}


def test_a_move_that_the_table_lacks_is_refused():
    round_ = core_in_a_round("a").find("r").round
    with pytest.raises(KeyError):
        round_.move(Trigger.JOIN_REFUSED)
    assert round_.phase is Phase.COLLECTING
