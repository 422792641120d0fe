"""The Helm charts, the image's files and the systemd units."""

import configparser
import json
import re
import secrets
import shlex
import shutil
import ssl
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml
from flows.scripted import Scripted
from support import ROOT, convoy, until, write
from support.pods import Pod
from support.services import fetch, hold_port, running, tool

from convoyfl import FederatedRuntime
from convoyfl.cli.parser import build_parser
from convoyfl.transport import certificates
from convoyfl.version import __version__

CHARTS = ROOT / "deploy/helm"
IMAGE = {"image": {"repository": "convoyfl"}}
REQUIRED = {
    "director": IMAGE | {"address": "fl.example.org:443"},
    "envoy": IMAGE | {"invitationSecret": "invitation"},
}
GPU_AND_DATA = {
    "resources": {"limits": {"nvidia.com/gpu": 1}},
    "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "records"}}],
    "volumeMounts": [{"name": "data", "mountPath": "/data", "readOnly": True}],
    "env": [{"name": "CONVOY_USERS", "value": "[alice]"}],
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "runtimeClassName": "nvidia",
    "storage": {"className": "fast"},
    "podAnnotations": {"prometheus.io/scrape": True},
    "files": {"site_data.py": '  # "odd": {{ text }}\n---\n'},
}


def helm(action, role, values, *words, release=()):
    line = [tool("helm"), action, *release, CHARTS / f"convoy-{role}", "--values", "-", *words]
    return subprocess.run(line, input=json.dumps(values), capture_output=True, text=True)


def rendered(role, values, release=None):
    done = helm("template", role, REQUIRED[role] | values, release=[release or role])
    assert done.returncode == 0, done.stderr
    return list(filter(None, yaml.safe_load_all(done.stdout)))


def by_kind(objects):
    return {each["kind"]: each for each in objects}


@pytest.fixture
def create(stack, tmp_path):
    """Sends an object to a real API server, which has no nodes, and returns what it stored."""
    etcd, server = tool("etcd"), tool("kube-apiserver")
    store, peers, api = (f"127.0.0.1:{hold_port(stack)}" for _ in range(3))
    # For service accounts, which go unused. The server takes the public key from a certificate.
    token, signer = secrets.token_hex(16), certificates.Authority.create()
    key = write(tmp_path / "key", signer.key.decode())
    public = write(tmp_path / "public", signer.certificate.decode())
    tokens = write(tmp_path / "tokens", f"{token},tester,1,system:masters\n")
    lines = (
        f"{etcd} --data-dir etcd --listen-client-urls http://{store} --advertise-client-urls "
        f"http://{store} --listen-peer-urls http://{peers}",
        f"{server} --etcd-servers http://{store} --bind-address 127.0.0.1 --advertise-address "
        f"127.0.0.1 --secure-port {api.partition(':')[2]} --permit-address-sharing --cert-dir . "
        f"--endpoint-reconciler-type none --token-auth-file {tokens} --authorization-mode RBAC "
        f"--service-account-issuer test --service-account-key-file {public} "
        f"--service-account-signing-key-file {key} --disable-admission-plugins ServiceAccount",
    )
    processes = [stack.enter_context(running(line.split(), cwd=tmp_path)) for line in lines]

    def call(path, *request):
        assert [process.poll() for process in processes] == [None, None]
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        context = ssl.create_default_context(cafile=tmp_path / "apiserver.crt")
        return fetch(f"https://{api}{path}", *request, headers=headers, context=context)

    until((tmp_path / "apiserver.key").exists)  # which is written after the certificate
    until(lambda: call("/readyz")[0] == 200, timeout=150)

    def create(thing, namespace="/namespaces/convoy"):
        group = "/api/v1" if thing["apiVersion"] == "v1" else f"/apis/{thing['apiVersion']}"
        path = f"{group}{namespace}/{thing['kind'].lower()}s?fieldValidation=Strict"
        status, text = call(path, "POST", json.dumps(thing))
        assert status == 201, text
        return json.loads(text)

    return create


@pytest.mark.parametrize("role", REQUIRED)
def test_a_chart_passes_strict_lint_and_names_what_it_must_be_told(role):
    for values in ({}, GPU_AND_DATA):
        done = helm("lint", role, REQUIRED[role] | values, "--strict")
        assert done.returncode == 0, done.stdout + done.stderr
    for key in REQUIRED[role]:
        done = helm("template", role, {k: v for k, v in REQUIRED[role].items() if k != key})
        assert done.returncode and f"Set {key}" in done.stderr
    chart = yaml.safe_load((CHARTS / f"convoy-{role}/Chart.yaml").read_text())
    assert chart["appVersion"] == __version__


def test_a_real_api_server_accepts_the_charts_and_their_pods_as_restricted(create):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    metadata = {"name": "convoy", "labels": labels}
    create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}, namespace="")
    for role in REQUIRED:
        plain = by_kind(create(each) for each in rendered(role, {}))
        full = by_kind(create(each) for each in rendered(role, GPU_AND_DATA, f"{role}-gpu"))
        spec = full["StatefulSet"]["spec"]["template"]["spec"]
        assert spec["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "1"}
        assert GPU_AND_DATA["volumeMounts"][0] in spec["containers"][0]["volumeMounts"]
        assert full["ConfigMap"]["data"]["site_data.py"] == GPU_AND_DATA["files"]["site_data.py"]

        # The pod that the StatefulSet's controller would ask for.
        template = plain["StatefulSet"]["spec"]["template"]
        template["metadata"]["name"] = f"{role}-0"
        claim = {"name": "state", "persistentVolumeClaim": {"claimName": f"state-{role}-0"}}
        template["spec"]["volumes"].append(claim)
        pod = create({"apiVersion": "v1", "kind": "Pod", **template})["spec"]
        for container in pod["initContainers"] + pod["containers"]:
            assert container["securityContext"]["readOnlyRootFilesystem"]


def test_the_rendered_commands_enrol_a_site_and_finish_a_run_through_deleted_pods(stack, tmp_path):
    port = hold_port(stack)
    values = {"address": f"127.0.0.1:{port}", "listenPort": port}
    objects = rendered("director", values | {"monitoringPort": hold_port(stack)})
    director = Pod(by_kind(objects), tmp_path / "director")
    stack.callback(director.delete)
    director.start()
    (service,) = [each for each in objects if each["kind"] == "Service" and "type" in each["spec"]]
    (route,) = service["spec"]["ports"]
    assert route["port"] == director.port(route["targetPort"]) == port

    def from_the_notes(role, pod, name="", *more):
        notes = (CHARTS / f"convoy-{role}/templates/NOTES.txt").read_text()
        lines = re.findall(r" -- ([^>\n]*)", notes.replace("NAME", name))
        return [pod.execute(*line.split(), *more * ("--out" in line)) for line in lines][-1]

    numbers = {"rate": 1e-6, "rows": 5_000_000}  # which Helm may write with exponents
    values = {
        "monitoringPort": hold_port(stack),
        "config": {"a": {"callable_func": {"template": "site_data.load", "settings": numbers}}},
        "files": {"site_data.py": "def load(rate, rows):\n    return {'gain': round(rate * rows)}"},
    }
    secret = {"invitation": {"invitation": from_the_notes("director", director, "a")}}
    envoy = Pod(by_kind(rendered("envoy", values)), tmp_path / "envoy", secret)
    stack.callback(envoy.delete)
    envoy.start()
    until(lambda: director.probe("readinessProbe") == envoy.probe("readinessProbe") == 200)
    assert "gain: int" in from_the_notes("envoy", envoy)
    invitation = from_the_notes("director", director, "alice", "--role", "user")
    convoy("join", write(tmp_path / "invitation", invitation), tmp_path / "alice")

    flow = Scripted(tmp_path, {"a:2": "hold"})
    flow.runtime = FederatedRuntime(identity=tmp_path / "alice")
    run = flow.run(mode="async")
    until(lambda: flow.calls("a", 2))
    director.delete()
    envoy.delete()
    flow.release("a")
    envoy.start()  # with its spent invitation, and no Director to ask
    assert (envoy.probe("livenessProbe"), envoy.probe("readinessProbe")) == (200, 503)
    director.start()
    run.wait(90)
    assert list(flow.model) == [15, 16, 17, 18] and run.failures == []
    assert director.probe("livenessProbe") == 200


def test_joining_if_new_takes_only_a_new_invitation(federation, tmp_path):
    invitation, folder = tmp_path / "invitation", tmp_path / "member"

    def join(status=0):
        convoy("join", invitation, folder, "--if-new", status=status)
        return status or (folder / "key.pem").read_bytes()

    def invite():
        words = federation.director.folder, "rejoiner", "--role", "user", "--out", invitation
        convoy("director", "invite", *words)

    join(status=1)
    invite()
    first = join()
    (folder / "invitation.sha256").unlink()  # as after a crash just before it was written
    assert join() == first
    invitation.unlink()
    assert join() == first
    invite()
    assert join() != first
    convoy("runs", "--identity", folder)


def test_a_director_keeps_its_authority_and_refuses_another_address(tmp_path):
    words = "director", "init", tmp_path, "--if-new", "--address"
    convoy(*words, "localhost:1")
    authority = (tmp_path / "ca.pem").read_bytes()
    assert "was set up for localhost:1" in convoy(*words, "localhost:2", status=1)
    assert (tmp_path / "ca.pem").read_bytes() == authority


def test_what_the_dockerfile_copies_builds_a_package_with_its_pages(tmp_path):
    dockerfile = (ROOT / "Dockerfile").read_text()
    copied = [w for line in re.findall(r"^COPY (.*) \S+$", dockerfile, re.M) for w in line.split()]
    assert copied == re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)
    for name in copied:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=tmp_path, check=True
    )
    (wheel,) = tmp_path.glob("dist/*.whl")
    pages = {str(p.relative_to(ROOT / "src")) for p in ROOT.glob("src/convoyfl/ui/[st]*/*")}
    assert pages and pages <= set(zipfile.ZipFile(wheel).namelist())
    for role in REQUIRED:
        values = yaml.safe_load((CHARTS / f"convoy-{role}/values.yaml").read_text())
        assert f"USER {values['podSecurityContext']['runAsUser']}:" in dockerfile


@pytest.mark.parametrize("role", REQUIRED)
def test_a_unit_starts_its_node_in_the_folder_that_it_may_write(role):
    unit = configparser.ConfigParser()
    unit.read(ROOT / f"deploy/systemd/convoy-{role}.service")
    options = build_parser().parse_args(shlex.split(unit["Service"]["ExecStart"])[1:])
    assert options.handler == f"cli.nodes:start_{role}"
    assert options.dir.is_relative_to(f"/var/lib/{unit['Service']['StateDirectory']}")


@pytest.mark.parametrize("role", REQUIRED)
def test_systemd_has_no_complaint_about_a_unit(role, tmp_path):
    text = (ROOT / f"deploy/systemd/convoy-{role}.service").read_text()
    installed = text.replace("/opt/convoy/bin", str(Path(sys.executable).parent))
    unit = write(tmp_path / f"convoy-{role}.service", installed)
    analyze = shutil.which("systemd-analyze") or pytest.skip("needs systemd-analyze")
    done = subprocess.run([analyze, "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr
