"""Nothing leaves a node but what its steps hand on and its operator allows."""

import os
import secrets

import numpy as np
import pytest
from flows.leaky import Leaky
from flows.scripted import Scripted
from support import convoy, failure_of, files_holding, finish, start, until_all_wait

import convoyfl
from convoyfl import Aggregator, Collaborator, ExperimentFailed, FederatedRuntime, Policy
from convoyfl.testing import Federation

PATIENT = f"patient{secrets.token_hex(8)}"
ANSWERS = secrets.token_bytes(64)
IN_A_FILE = 1000  # repeats of 64 bytes. Up to 32 KiB travel in a message, and may never be stored


@pytest.fixture(scope="module")
def hospital():
    rows = np.array([[b"harmless"] * 5000, [PATIENT.encode()] * 5000])
    site = Collaborator("a", private_attributes={"patients": {"names": [PATIENT]}, "rows": rows})
    answers = np.frombuffer(ANSWERS * IN_A_FILE, np.uint8).copy()
    with Federation([site], Aggregator(private_attributes={"answers": answers})) as federation:
        yield federation


def leaky(route, **attributes):
    flow = Leaky()
    vars(flow).update(attributes, route=route)
    return flow


@pytest.mark.parametrize(
    "route",
    [
        *("message", "our error type", "cause", "context", "group", "note", "exit", "attribute"),
        *("name", "syntax", "import", "include", "crash", "alias", "slice", "key"),
        *("print", "underscore", "excluded", "copy"),
    ],
)
def test_no_route_takes_a_patients_name_out_of_the_site(hospital, capfd, route):
    flow = leaky(route)
    told = ""
    flow.checkpoint = True  # or the Director discards what the site sent before we can look
    run = start(hospital, flow, policy=Policy(retries=0))
    try:
        run.wait(60)
    except ExperimentFailed as error:
        told = str(error)
    assert bool(told) == (route not in ("print", "underscore", "excluded", "copy"))
    told += "".join(capfd.readouterr()) + repr(vars(flow)) + repr(run.history())
    assert PATIENT not in told and PATIENT not in hospital.envoys["a"].log.read_text()
    assert files_holding(hospital.director.folder, PATIENT.encode()) == []
    sent_rows = files_holding(hospital.director.folder / "runs" / run.id, b"harmless")
    assert any(path.parent.name.startswith("site-") for path in sent_rows) == (route == "copy")


def test_what_was_kept_back_is_there_for_the_sites_operator(hospital):
    error = failure_of(hospital, leaky("cause"))
    site = hospital.envoys["a"].folder
    assert "KeyError: [the message is kept at a" in str(error) and "direct cause" in str(error)
    assert f"convoy envoy errors DIR --run {error.run_id}" in str(error)
    assert PATIENT in convoy("envoy", "errors", site, "--run", error.run_id)
    run = finish(hospital, leaky("print"))
    assert (site / "runs" / run.id / "output.log").read_text().count(PATIENT) >= 4


@pytest.mark.parametrize(
    ("route", "message"),
    [
        ("typo in a name", "NameError: name 'undefined_helper' is not defined"),
        ("typo in an attribute", "AttributeError: 'Leaky' object has no attribute 'patiens'"),
        ("missing package", "ModuleNotFoundError: No module named 'a_package_that_is_absent'"),
    ],
)
def test_a_mistake_about_a_name_in_the_source_reads_in_full(hospital, route, message):
    assert message in str(failure_of(hospital, leaky(route)))


def test_a_traceback_shows_the_flows_frames_and_none_of_ours(hospital):
    text = failure_of(hospital, leaky("include")).error_traceback
    assert "in leak" in text and "FlowError: " in text
    assert os.path.dirname(convoyfl.__file__) not in text


def test_a_private_object_under_another_name_is_a_policy_failure(hospital):
    error = failure_of(hospital, leaky("alias"))
    assert (error.origin, error.kind, error.step) == ("a", "policy", "train")
    assert "self.result['all'] is the private attribute self.patients" in str(error)
    error = failure_of(hospital, flow := leaky("aggregator alias"))
    assert (error.origin, error.kind) == ("aggregator", "policy") and "self.alias" in str(error)
    assert not hasattr(flow, "alias")


def test_what_the_aggregator_keeps_or_withholds_is_nowhere_at_the_site(hospital):
    site = hospital.envoys["a"].folder
    sent = secrets.token_bytes(64)
    flow = leaky("failed join", _token=ANSWERS * IN_A_FILE, sent=sent * IN_A_FILE)
    failure_of(hospital, flow)  # a failed run's files are kept
    until_all_wait(hospital)
    assert files_holding(site, sent) and files_holding(site, ANSWERS) == []
    finish(hospital, flow := leaky("underscore"))
    assert flow.received == [["input", "route", "sites"]] and not hasattr(flow, "answers")


def test_an_object_that_would_act_when_loaded_is_refused_by_name(hospital, tmp_path):
    error = failure_of(hospital, leaky("trojan", marker=str(tmp_path / "marker")))
    assert error.kind == "policy" and "self.result is a flows.leaky.Trojan" in str(error)
    assert not (tmp_path / "marker").exists()


def test_the_aggregator_refuses_such_an_object_from_a_site_that_does_not(hospital, tmp_path):
    error = failure_of(hospital, leaky("unchecked trojan", marker=str(tmp_path / "marker")))
    assert (error.origin, error.kind) == ("a", "policy")
    assert "The result of a was refused: self.result needs" in str(error)
    assert not (tmp_path / "marker").exists()


def test_the_runtimes_type_rule_fails_the_run_at_its_first_breach(hospital):
    error = failure_of(hospital, leaky("array"), prohibited_data_types=[np.ndarray])
    assert (error.origin, error.kind) == ("a", "policy")
    assert "self.result[0] is a numpy.ndarray, and the runtime has numpy.ndarray" in str(error)


def test_a_flow_cannot_loosen_a_sites_rule_or_outlive_a_breach(new_federation, tmp_path):
    federation = new_federation("abc")
    strict = federation.envoys["b"]
    strict.stop()
    strict.start({"CONVOY_PROHIBITED_DATA_TYPES": "[numpy.ndarray]"})
    allowed = ["numpy.ndarray", "pathlib.Path", "dict", "list", "int", "str"]
    error = failure_of(federation, flow := Scripted(tmp_path), allowed_data_types=allowed)
    assert (error.origin, error.kind, flow.joined) == ("b", "policy", [])
    assert "self.model is a numpy.ndarray, and site b has" in str(error)


@pytest.mark.parametrize(
    "rules",
    [
        {"allowed_data_types": ["int"], "prohibited_data_types": ["str"]},
        {"prohibited_data_types": ["DataFrame"]},
        {"prohibited_data_types": ["pd.DataFrame"]},
    ],
)
def test_a_rule_that_makes_no_sense_is_refused(rules):
    with pytest.raises(ValueError, match=r"not both|dotted name|in full"):
        FederatedRuntime(**rules)


def test_an_operator_can_share_output_and_messages(new_federation, capfd):
    hostile = "name\x1b[2J\nround 9: forged\u202e"
    site = Collaborator("a", private_attributes={"patients": {"names": [hostile]}})
    settings = {"share_output": True, "error_detail": "full"}
    federation = new_federation(
        [site], aggregator=Aggregator(private_attributes={"answers": []}), envoy_settings=settings
    )
    finish(federation, leaky("print"))
    told = str(failure_of(federation, leaky("message")))
    printed, progress = capfd.readouterr()
    assert "[a] name\\x1b[2J\n[a] round 9: forged\\u202e" in printed and "ValueError: name" in told
    for text in (printed, progress, federation.director.log.read_text()):
        assert "\x1b" not in text and "\u202e" not in text and "\nround 9" not in text
