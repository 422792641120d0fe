"""The README, the deployment guide and the demo do what they say."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from support import ROOT, blocks, convoy, python, write
from support.services import hold_port


def save_readme_flow(folder):
    ((text, name),) = [
        (text, name) for language, text, name in blocks("README.md") if language == "python"
    ]
    return write(folder / name[0], text)


def test_the_readmes_flow_runs(tmp_path):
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


def test_the_demo_trains_through_a_failing_site_and_a_killed_director(tmp_path):
    seen = convoy("demo", cwd=tmp_path)
    assert "south missed round 3" in seen and "The Director restarted, and the run goes on" in seen
    assert float(re.search(r"held-out records: ([\d.]+)", seen)[1]) > 0.9


def test_the_docs_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([\w./]+\.md)(?:#([\w-]+))?\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert not anchor or anchor in [each.lower().replace(" ", "-") for each in headings]
