"""The README, the deployment guide and the demo do what they say."""

import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import ROOT, convoy, python, write

from convoyfl.errors import ConvoyError
from convoyfl.settings import ConfigFile, EnvoySettings


def blocks(page):
    """Each fenced block's language, its text, and the file that the text before it names last."""
    parts = re.split(r"```(\w*)\n(.*?)```", (ROOT / page).read_text(), flags=re.DOTALL)
    for before, language, text in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
        yield language, text, re.findall(r"`(\w+\.(?:py|yaml))`", before)[-1:]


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
        holder = stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        for language, text, name in blocks("docs/deploying.md"):
            if language != "sh":
                write(tmp_path / name[0], text)
                continue
            for line in text.replace("50051", str(holder.getsockname()[1])).splitlines():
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


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "settings: {prohibited_data_type: [pandas.DataFrame]}",
            "Did you mean 'prohibited_data_types'",
        ),
        ("setings: {approval: manual}", "Did you mean 'settings'"),
        ("settings:\napproval: manual", "belongs under `settings:`"),
        (
            "settings: {approval: manual}\nsettings: {share_output: true}",
            "'settings' is given twice",
        ),
        ("settings: {approval: sometimes}", "settings.approval"),
        ("settings: {allowed_data_types: [int], prohibited_data_types: [str]}", "not both"),
        ("settings:\n\tapproval: manual", "not valid YAML"),
        ("settings:\n  users:\n  approval: manual", "users has no value"),
    ],
)
def test_a_slip_in_a_sites_settings_never_turns_a_safeguard_off(tmp_path, text, words):
    with pytest.raises(ConvoyError, match=words):
        ConfigFile(write(tmp_path / "envoy.yaml", text)).settings(EnvoySettings)
