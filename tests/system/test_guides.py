"""The tutorial prints what it says, and the commands in the operators' pages exist."""

import re
import shlex
import subprocess
from contextlib import ExitStack

import pytest
from support import ROOT, blocks, command, python, until, write
from support.services import fetch, running, tool

from convoyfl.cli.parser import build_parser


def shell_lines(page):
    return [line for kind, text, _ in blocks(page) if kind == "sh" for line in text.splitlines()]


def test_the_tutorial_prints_what_it_says_and_ends_at_the_runs_page(tmp_path):
    for language, text, name in blocks("docs/tutorial.md"):
        if language == "python":
            script = write(tmp_path / name[0], text)
        elif language == "text":
            assert python(script, cwd=tmp_path).startswith(text)
    director, runs, ui = (command(*line.split()[1:]) for line in shell_lines("docs/tutorial.md"))
    with ExitStack() as stack:
        stack.enter_context(running(director[:-1], cwd=tmp_path))
        process = stack.enter_context(running(ui, cwd=tmp_path, stdout=subprocess.PIPE, text=True))
        url = process.stdout.readline().strip()
        until(lambda: fetch(url)[0] == 200)
        listed = subprocess.check_output(runs, cwd=tmp_path, text=True)
        run = re.search(r"(\S+) +Regression +user +completed +30", listed)[1]
        assert "ArithmeticError: the model has diverged" in fetch(url + run)[1]


@pytest.mark.parametrize("page", ["docs/operating.md", "docs/services.md"])
def test_every_convoy_command_in_a_page_parses(page):
    found = [re.search(r"(?:^|-- |bin/)convoy (.*)", line) for line in shell_lines(page)]
    assert any(found)
    for match in filter(None, found):
        assert build_parser().parse_args(shlex.split(match[1])).handler


def test_the_helm_commands_of_the_services_page_render(tmp_path):
    (values,) = [text for language, text, _ in blocks("docs/services.md") if language == "yaml"]
    write(tmp_path / "north.yaml", values)
    write(tmp_path / "site_data.py", "def load(size): ...")
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    lines = [line for line in shell_lines("docs/services.md") if line.startswith("helm install")]
    director, envoy = (
        subprocess.check_output(
            [tool("helm"), "template", *shlex.split(line.replace("$IMAGE", "convoyfl"))[2:]],
            cwd=tmp_path,
            text=True,
        )
        for line in lines
    )
    assert "fl.example.org:50051" in director
    assert all(each in envoy for each in ("def load(size)", "nvidia.com/gpu", "north-invitation"))
