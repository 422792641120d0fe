"""The operators' port, the alert rules and JSON logs."""

import asyncio
import json
import math
import os
import re
import signal
import socket
from argparse import Namespace

import psutil
import pytest
import yaml
from flows.scripted import Scripted
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families
from support import ROOT, convoy, failure_of, start, until, write
from support.services import fetch, hold_port, running, tool

from convoyfl import Policy
from convoyfl.cli.output import show
from convoyfl.node.monitoring.port import operators_port

RULES = ROOT / "deploy/prometheus/alerts.yaml"


@pytest.fixture
def monitored(new_federation, stack):
    """A federation of a and b, and the addresses of the Director's port and of a's."""
    federation = new_federation("ab")
    addresses = []
    for node in (federation.director, federation.envoys["a"]):
        port = hold_port(stack)
        node.stop()
        node.log.unlink()
        node.start({"CONVOY_MONITORING_PORT": str(port), "CONVOY_LOG_FORMAT": "json"})
        addresses.append(f"http://127.0.0.1:{port}")
    return federation, *addresses


def metrics(address):
    families = text_string_to_metric_families(fetch(f"{address}/metrics")[1])
    return {" ".join([s.name, *s.labels.values()]): s.value for f in families for s in f.samples}


def listening(node):
    connections = psutil.Process(node.pid).net_connections()
    return {each.laddr for each in connections if each.status == psutil.CONN_LISTEN}


def test_no_port_opens_unless_it_is_asked_for(federation):
    assert listening(federation.envoys["a"]) == set()
    assert len({address.port for address in listening(federation.director)}) == 1


def test_metrics_and_json_logs_tell_what_a_run_did(monitored, tmp_path):
    federation, director, envoy = monitored
    run = start(federation, flow := Scripted(tmp_path, {"a:1": "raise", "a:3": "hold"}))
    until(lambda: flow.calls("a", 3))
    seen = metrics(director) | metrics(envoy)
    assert seen["convoy_runs running"] == seen["convoy_envoy_busy"] == 1
    assert seen[f"convoy_run_rounds {run.id}"] == 2
    flow.release("a")
    run.wait(60)

    seen = metrics(director) | metrics(envoy)
    expected = {
        "convoy_runs running": 0,
        "convoy_runs_ended_total completed": 1,
        "convoy_runs_ended_total failed": 0,
        "convoy_round_seconds_count": 3,
        "convoy_failures_total exception": 1,
        "convoy_absences_total a": 1,
        "convoy_absences_total b": 0,
        "convoy_site_up b": 1,
        "convoy_envoy_task_seconds_count": 2,
        "convoy_envoy_failures_total exception": 1,
    }
    assert {name: seen[name] for name in expected} == expected
    assert f"convoy_run_rounds {run.id}" not in seen
    for node in (federation.director, federation.envoys["a"]):
        entries = [json.loads(line) for line in node.log.read_text().splitlines()]
        (warning,) = [e for e in entries if e["level"] == "warning" and "run" in e]
        assert (warning["run"], warning["round"], warning["site"]) == (run.id, 1, "a")
        assert "ValueError" in warning["message"] and warning["time"].endswith("+00:00")


def test_an_envoy_without_its_director_is_healthy_but_not_ready(monitored):
    federation, director, envoy = monitored
    assert {address.ip for address in listening(federation.envoys["a"])} == {"127.0.0.1"}
    for address in (director, envoy):
        statuses = [fetch(address + path)[0] for path in ("/healthz", "/readyz", "/other")]
        assert statuses == [200, 200, 404]
    federation.director.kill()
    until(lambda: fetch(f"{envoy}/readyz")[0] == 503)
    assert fetch(f"{envoy}/healthz")[0] == 200 and metrics(envoy)["convoy_envoy_connected"] == 0
    federation.director.start()
    until(lambda: fetch(f"{envoy}/readyz")[0] == 200)


def test_a_node_whose_event_loop_is_stuck_is_not_healthy(stack, monkeypatch):
    monkeypatch.setattr("convoyfl.node.monitoring.port._STUCK_AFTER", 0.1)
    port = hold_port(stack)

    async def probe_while_blocking_the_loop():
        with operators_port("127.0.0.1", port, CollectorRegistry(), lambda: None):
            return fetch(f"http://127.0.0.1:{port}/healthz")

    assert asyncio.run(probe_while_blocking_the_loop())[0] == 503


def test_a_real_prometheus_raises_the_example_alerts(monitored, stack, tmp_path):
    prometheus = tool("prometheus")
    federation, director, envoy = monitored
    targets = [address.removeprefix("http://") for address in (director, envoy)]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "200ms"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": "convoy", "static_configs": [{"targets": targets}]}],
    }
    address = f"127.0.0.1:{hold_port(stack)}"
    line = [prometheus, "--config.file", write(tmp_path / "config.yaml", yaml.safe_dump(config))]
    stack.enter_context(running([*line, "--web.listen-address", address], cwd=tmp_path))

    def ask(path):
        status, text = fetch(f"http://{address}/api/v1/{path}")
        return json.loads(text)["data"] if status == 200 else {}

    def alerts():
        return {alert["labels"]["alertname"] for alert in ask("alerts")["alerts"]}

    until(lambda: len(ask("query?query=convoy_build_info").get("result", ())) == 2)
    failure_of(federation, Scripted(tmp_path, {"aggregator:1": "raise"}))
    flow = Scripted(tmp_path, {"b:2": "hold"}, require="all")
    start(federation, flow, policy=Policy(lost_after=2))
    until(lambda: flow.calls("b", 2))
    federation.envoys["b"].signal(signal.SIGKILL)
    until(lambda: alerts() >= {"ConvoyRunFailed", "ConvoySiteOffline", "ConvoyRunShortOfSites"})

    exported = set(ask("label/__name__/values"))
    assert set(re.findall(r"\bconvoy_\w+", RULES.read_text())) <= exported
    documented = re.findall(r"`(convoy_\w+)", (ROOT / "docs/operating.md").read_text())
    families = {re.sub(r"_(bucket|count|sum)$", "", n) for n in exported if "_created" not in n}
    assert {name for name in families if name.startswith("convoy_")} == set(documented)


def test_a_monitoring_port_that_is_taken_ends_the_node_with_a_json_line(tmp_path, stack):
    convoy("director", "init", tmp_path, "--address", f"127.0.0.1:{hold_port(stack)}")
    taken = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    write(tmp_path / "director.yaml", "settings: {log_format: json, unheard_of: 1}")
    environment = os.environ | {"CONVOY_MONITORING_PORT": str(taken)}
    seen = convoy("director", "start", tmp_path, status=1, env=environment)
    first, last = map(json.loads, seen.splitlines())
    assert "unheard_of" in first["message"]
    assert last["level"] == "critical" and "set monitoring_host" in last["message"]


def test_a_metric_that_is_no_number_is_null_in_a_commands_json(capsys):
    show(Namespace(json=True), {"loss": [math.nan, -math.inf, 0.5], "name": "NaN"}, str)
    assert capsys.readouterr().out == '{"loss": [null, null, 0.5], "name": "NaN"}\n'


def test_a_name_that_the_terminal_cannot_show_is_spelled_out(tmp_path):
    convoy("director", "init", tmp_path, "--address", "localhost:1")
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    words = "director", "invite", tmp_path, "Z\xfcrich", "--out", tmp_path / "invitation"
    assert "Z\\xfcrich" in convoy(*words, env=environment)
