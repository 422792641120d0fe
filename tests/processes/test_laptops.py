"""All that a researcher does works without Linux, and on a terminal that knows few characters.

`support/laptop` says what is taken away. The federation at the other end is a real one.
"""

import json
import os
import pickle
import subprocess
import urllib.request

import pytest
from support import ROOT, command, convoy, python, write

from convoyfl import Aggregator, Collaborator
from convoyfl.testing import Federation

LAPTOP = {
    "PYTHONPATH": str(ROOT / "tests/support/laptop"),
    "PYTHONIOENCODING": "cp1252",
    "PYTHONWARNDEFAULTENCODING": "1",
}
FLOW = """
    import os
    import sys
    from pathlib import Path

    import numpy as np

    from convoyfl import *


    class Study(FLSpec):
        @aggregator
        def start(self):
            self.sites = self.runtime.collaborators
            self.model = np.zeros(300_000)  # large enough to be a file
            self.rounds = 0
            self.next(self.train, foreach="sites")

        @collaborator
        def train(self):
            print("trained ✓")
            sys.stdout.writelines(["Zürich \\udc80\\n"])
            self.model += self.gain
            self.next(self.join)

        @aggregator
        def join(self, inputs):
            self.model = fedavg([each.model for each in inputs])
            self.rounds += 1
            log_metrics(größe=self.model[0])
            if self.rounds < 2:
                self.next(self.train, foreach="sites")
            else:
                self.next(self.end)

        @aggregator
        def end(self):
            assert not getattr(self, "fails", False), "asked to ✗"
            print("done ✓")
            self.seen.append(self.model.copy())
            os.makedirs("plots", exist_ok=True)
            Path("plots/größe.txt").write_bytes(b"3")


    if __name__ == "__main__":
        flow = Study(checkpoint=sys.argv[1:] == ["checkpoint"])
        sites = [Collaborator(n, private_attributes={"gain": g}) for n, g in [("a", 1), ("b", 2)]]
        local = LocalRuntime(Aggregator(private_attributes={"seen": []}), sites)
"""


def on_laptop(folder, driver, *arguments, status=0, **variables):
    text = FLOW + "".join(f"        {line.strip()}\n" for line in driver.strip().splitlines())
    script = write(folder / "study.py", text)
    env = os.environ | LAPTOP | variables
    return python(script, *arguments, status=status, env=env, cwd=folder, encoding="cp1252")


@pytest.fixture(scope="module")
def federation():
    sites = [Collaborator(name, private_attributes={"gain": i + 1}) for i, name in enumerate("ab")]
    with Federation(sites, Aggregator(private_attributes={"seen": []})) as federation:
        yield federation


@pytest.mark.parametrize(
    ("call", "refusal"),
    [
        ("linux.files.try_lock(0)", "No module named 'fcntl'"),
        ("linux.files.read_start(0, 1)", "no attribute 'pread'"),
        ("linux.files.memory_file('x')", "no C library"),
        ("linux.processes.die()", "no attribute 'SIGKILL'"),
        ("linux.processes.thread_ids(1)", "FileNotFoundError"),
        ("disk.files.sync(Path('.'))", "Permission denied"),
        ("file = open('x', 'wb'); disk.files.write_private(Path('x'), b'')", "used"),
    ],
)
def test_the_imitation_refuses_what_windows_would(tmp_path, call, refusal):
    imports = "import convoyfl.linux.files, convoyfl.linux.processes, convoyfl.disk.files"
    code = f"{imports}; from convoyfl import linux, disk; from pathlib import Path; {call}"
    assert refusal in python("-c", code, status=1, env=os.environ | LAPTOP, cwd=tmp_path)


@pytest.mark.parametrize("checkpoint", ["", "checkpoint"])
@pytest.mark.parametrize("how", ["flow.run()", "flow.run(mode='async').wait()"])
def test_a_simulation_runs(tmp_path, how, checkpoint):
    driver = f"""
        flow.runtime = local
        run = {how}
        steps = [step.state()["rounds"] for step in run.steps()] if flow.checkpoint else []
        print("got", flow.model[-1], flow.rounds, len(steps), sys.stdout is sys.__stdout__)
    """
    seen = on_laptop(tmp_path, driver, checkpoint)
    assert f"got 3.0 2 {8 if checkpoint else 0} True" in seen
    assert "trained \\u2713\nZürich \\udc80\n" in seen and "done \\u2713" in seen


def test_a_participants_callable_may_print_anything(tmp_path):
    driver = """
        load = lambda: print("loaded ✓") or {"gain": 1}
        flow.runtime = LocalRuntime(Aggregator(private_attributes={"seen": []}), [
        Collaborator("a", load)])
        flow.run()
    """
    assert "loaded \\u2713" in on_laptop(tmp_path, driver)


def test_a_user_joins_submits_resumes_and_uses_every_command(federation, tmp_path):
    identity = tmp_path / "Zoë Smith"
    variables = {"CONVOY_IDENTITY": str(identity)}
    env = os.environ | LAPTOP | variables

    def laptop(*words):
        return convoy(*words, env=env, cwd=tmp_path, encoding="cp1252")

    invitation = tmp_path / "zoe.json"
    invite = ["director", "invite", federation.director.folder, "zoë", "--role", "user"]
    convoy(*invite, "--out", invitation)
    assert "Joined as zoë" in laptop("join", invitation, identity)

    driver = """
        flow.runtime = FederatedRuntime()
        flow.fails = True
        run = flow.run(mode="async")
        import contextlib
        with contextlib.suppress(ExperimentFailed): run.wait()
        print("first", run.status, flow.model[-1], flow.runtime.get_envoys())
        flow.run(resume=run.id, update={"fails": False})
        again = FederatedRuntime().attach(run.id)
        print("then", again.status, again.state()["model"][-1], len(list(again.steps())) > 7)
        flow.fails = True
        with contextlib.suppress(ExperimentFailed): flow.run()
    """
    seen = on_laptop(tmp_path, driver, "checkpoint", **variables)
    assert "first failed 3.0 ['a', 'b']" in seen and "then completed 3.0 True" in seen
    assert "done \\u2713" in seen

    run, failed = (each["id"] for each in json.loads(laptop("runs", "--json")))
    assert "LAST HEARD" in laptop("envoys")
    assert "asked to \\u2717" in laptop("status", failed)
    assert "done \\u2713" in laptop("logs", run, "--follow")
    assert failed in laptop("resume", failed) and failed in laptop("stop", failed)
    assert "Deleted" in laptop("delete", failed)
    assert "convoy: " in convoy("skip", run, "a", status=1, env=env, encoding="cp1252")

    laptop("report", run, "--out", "report.html")
    assert "größe" in (tmp_path / "report.html").read_text("utf-8")
    laptop("export", run, "--out", "out")
    assert (tmp_path / "out/files/plots/größe.txt").read_bytes() == b"3"
    exported = pickle.loads((tmp_path / "out/private_attributes.pkl").read_bytes())
    assert exported["seen"][0][-1] == 3

    with subprocess.Popen(command("ui", "--json"), env=env, stdout=subprocess.PIPE) as ui:
        try:
            url = json.loads(ui.stdout.readline())["url"]
            browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with browser.open(url + run) as page:
                assert "größe" in page.read().decode()
        finally:
            ui.terminate()


def test_a_program_without_a_console_gets_its_result(federation, tmp_path):
    driver = """
        out, sys.stdout, sys.stderr = sys.stdout, None, None
        flow.runtime = FederatedRuntime()
        flow.run()
        print("got", flow.model[-1], file=out)
    """
    assert "got 3.0" in on_laptop(tmp_path, driver, CONVOY_IDENTITY=str(federation.identity))


def test_what_needs_linux_says_so(tmp_path):
    driver = "from convoyfl.testing import Federation; Federation(sites)"
    seen = on_laptop(tmp_path, driver, status=1)
    assert "ConvoyError: A Federation needs Linux, and this is Windows" in seen
    for words in (["demo"], ["director", "start", tmp_path], ["envoy", "start", tmp_path]):
        assert "needs Linux" in convoy(*words, status=1, env=os.environ | LAPTOP)
