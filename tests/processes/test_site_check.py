"""`convoy envoy check` finds each thing that keeps a site from working."""

import json
import os
import re
import shutil
import socket
from contextlib import ExitStack

import pytest
from support import convoy, is_alive, until, write
from support.services import hold_port

import convoyfl
from convoyfl.check import site
from convoyfl.protocol.jobs import PrivateSource
from convoyfl.transport.identity import Identity

CHECKS = [
    "name lookup",
    "connection",
    "certificates",
    "clock",
    "disk",
    "worker",
    "private attributes",
]


def check(folder, *words, status):
    found = json.loads(convoy("envoy", "check", folder, "--json", *words, status=status))
    assert [each["check"] for each in found] == CHECKS
    return [each["verdict"] for each in found], {each["check"]: each["text"] for each in found}


def try_loading(folder, body, timeout=60):
    write(folder / "site_data.py", f"import ctypes, os, time\ndef load():\n    {body}\n")
    source = PrivateSource([str(folder)], function="site_data.load")
    return site.check_private_attributes("a", source, timeout)


def test_a_sound_site_passes_and_its_running_envoy_is_left_alone(federation):
    envoy = federation.envoys["a"]
    log = federation.director.log
    before = len(log.read_text())
    seen = convoy("envoy", "check", envoy.folder)
    assert [line.split("  ")[0] for line in seen.splitlines()] == ["ok"] * len(CHECKS)
    # A run's lines are written a little late, so those of an earlier test may be among these.
    lines = [line for line in log.read_text()[before:].splitlines() if "run=" not in line]
    assert "gain: int" in seen and not any("site=a" in line for line in lines)


def test_a_closed_port_is_named_and_the_local_checks_still_run(federation, tmp_path):
    with ExitStack() as stack:
        config = write(tmp_path / "e.yaml", f"settings: {{director_port: {hold_port(stack)}}}")
        verdicts, texts = check(federation.envoys["a"].folder, "-c", config, status=1)
    assert verdicts == ["ok", "failed", "skipped", "skipped", "ok", "ok", "warning"]
    assert "whether the Director is running" in texts["connection"]
    assert "None are configured" in texts["private attributes"]


def test_a_wrong_host_name_and_a_revoked_certificate_are_told_apart(federation, tmp_path):
    director = federation.director.folder
    folder = tmp_path / "site"
    convoy("director", "invite", director, "checked", "--out", tmp_path / "invitation")
    convoy("join", tmp_path / "invitation", folder)
    convoy("director", "revoke", director, "checked")
    config = write(tmp_path / "envoy.yaml", "settings: {director_host: localhost}")
    for words, cause in ([], "revoked"), (["-c", config], "wrong host name"):
        verdicts, texts = check(folder, *words, status=1)
        assert verdicts[:4] == ["ok", "ok", "failed", "skipped"] and cause in texts["certificates"]


def test_a_name_that_is_not_found_points_to_dns(federation, monkeypatch):
    def not_found(*arguments, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    folder = federation.envoys["a"].folder
    monkeypatch.setattr(socket, "getaddrinfo", not_found)
    first, second, *_ = site.check_site(folder, Identity.load(folder), PrivateSource(), 1)
    assert (first.verdict, second.verdict) == ("failed", "skipped") and "DNS" in first.text


def test_a_clock_that_is_off_is_measured_against_the_directors(federation, monkeypatch):
    folder = federation.envoys["a"].folder
    real = site.time.time
    monkeypatch.setattr(site.time, "time", lambda: real() - 3 * 3600)
    clock = list(site.check_site(folder, Identity.load(folder), PrivateSource(), 1))[3]
    assert clock.verdict == "warning" and "3 h behind" in clock.text


@pytest.mark.parametrize(("free", "verdict"), [(5e9, "ok"), (5e8, "warning"), (1e6, "failed")])
def test_a_disk_is_judged_by_its_room(tmp_path, monkeypatch, free, verdict):
    usage = shutil.disk_usage(tmp_path)._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert site.check_disk(tmp_path).verdict == verdict


def test_a_folder_that_cannot_be_written_fails(tmp_path):
    assert "cannot be written" in site.check_disk(write(tmp_path / "file", "")).text


@pytest.mark.parametrize(
    ("start_up", "words"),
    [
        ("sys.modules['msgspec'] = None", "import of msgspec halted"),
        ("os.kill(os.getpid(), 4)", "SIGILL"),
        ("sys.modules['convoyfl.worker.collaborator'] = None", "ModuleNotFoundError"),
    ],
)
def test_a_worker_that_cannot_start_fails_with_its_cause(tmp_path, monkeypatch, start_up, words):
    write(tmp_path / "path" / "sitecustomize.py", f"import os, sys; {start_up}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "path"), prepend=os.pathsep)
    found = site.check_worker(tmp_path, "a")
    assert found.verdict == "failed" and words in found.detail
    assert os.listdir(tmp_path) == ["path"]


def test_a_worker_that_hangs_or_has_no_folder_fails(tmp_path, monkeypatch):
    file = write(tmp_path / "sitecustomize.py", "import time; time.sleep(600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert "not ready" in site.check_worker(tmp_path, "a", timeout=0.1).detail
    assert f"may write in {file}" in site.check_worker(file, "a").text


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return 1 / 0", 'site_data.py", line 3, in load'),
        ("return [1]", "must be a dict"),
        ("return {'rows': open('site_data.py').read()}", "by absolute path"),
        ("ctypes.string_at(0)", "crashed the process (Segmentation fault)"),
        ("os._exit(0)", "could not be loaded"),
        ("pass\ndel load", "site_data has no 'load'"),
    ],
)
def test_a_broken_callable_fails_with_its_cause(tmp_path, monkeypatch, body, words):
    monkeypatch.chdir(tmp_path)
    found = try_loading(tmp_path, body)
    assert found.verdict == "failed" and words in found.text + found.detail
    assert os.path.dirname(convoyfl.__file__) not in found.detail


def test_a_callable_that_hangs_is_given_up(tmp_path):
    assert "--timeout" in try_loading(tmp_path, "time.sleep(600)", timeout=0.5).text


def test_what_the_callable_started_is_ended_and_no_value_is_shown(tmp_path):
    record = tmp_path / "pid"
    found = try_loading(
        tmp_path,
        "child = os.spawnlp(os.P_NOWAIT, 'sleep', 'sleep', '600'); print('secret'); "
        f"open({str(record)!r}, 'w').write(str(child)); return {{'name': 'secret'}}",
    )
    assert "name: str" in found.text and "secret" not in found.text + found.detail
    until(lambda: not is_alive(int(record.read_text())))


@pytest.mark.parametrize(("name", "verdict"), [("ndarray", "ok"), ("ndaray", "failed")])
def test_a_misspelt_data_type_is_found_before_a_run_fails_on_it(
    federation, tmp_path, name, verdict
):
    text = f"settings: {{allowed_data_types: [int, a_flows_module.Record, numpy.{name}]}}"
    words = federation.envoys["a"].folder, "-c", write(tmp_path / "envoy.yaml", text)
    seen = convoy("envoy", "check", *words, status=int(verdict == "failed"))
    assert re.search(rf"{verdict} +data types .*ndarray", seen)
