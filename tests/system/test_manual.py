"""The README, the deployment guide and the demo do what they say."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import ROOT, blocks, write
from support.services import hold_port


def save_readme_flow(folder):
    ((text, name),) = [
        (text, name) for language, text, name in blocks("README.md") if language == "python"
    ]
    return write(folder / name[0], text)


@pytest.fixture(params=["the tests' own", "conda-forge's newest"])
def python(request, tmp_path):
    """Runs that Python with these arguments, and gives all that it printed."""
    program = sys.executable
    if request.param == "conda-forge's newest":
        program = ROOT / ".python-newest/bin/python"
        if not (ROOT / ".python-newest/installed").exists():
            pytest.skip("needs the Python that `make newest-python` installs with micromamba")

    def run(*words):
        env = os.environ | {"PYTHONPATH": str(ROOT / "src")}
        done = subprocess.run(
            [program, *words], capture_output=True, text=True, timeout=120, cwd=tmp_path, env=env
        )
        assert done.returncode == 0 and "Warning" not in done.stderr, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def test_the_readmes_flow_runs(python, tmp_path):
    assert "mean: [3.]" in python(save_readme_flow(tmp_path))


def test_the_deployment_guide_leads_to_a_finished_run(tmp_path):
    save_readme_flow(tmp_path)
    options = {"shell": True, "cwd": tmp_path, "text": True}
    options["env"] = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    seen = ""
    with ExitStack() as stack:
        port = hold_port(stack)
        for language, text, name in blocks("docs/deploying.md"):
            if language != "sh":
                write(tmp_path / name[0], text)
                continue
            for line in text.replace("50051", str(port)).splitlines():
                if line.endswith("&"):
                    node = stack.enter_context(subprocess.Popen(f"exec {line[:-1]}", **options))
                    stack.callback(node.terminate)
                else:
                    seen += subprocess.check_output(line, timeout=60, **options)
    assert "mean: [49.5]" in seen and re.search(r"Average +alice +completed", seen)


def test_the_demo_trains_through_a_failing_site_and_a_killed_director(python):
    seen = python("-m", "convoyfl", "demo")
    assert "south missed round 3" in seen and "The Director restarted, and the run goes on" in seen
    assert float(re.search(r"held-out records: ([\d.]+)", seen)[1]) > 0.9


def test_the_docs_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([\w./]+\.md)(?:#([\w-]+))?\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert not anchor or anchor in [each.lower().replace(" ", "-") for each in headings]
