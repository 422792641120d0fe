"""What the `convoy` commands load, and what they say before they begin."""

import argparse
import importlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import command, convoy, write

from convoyfl.cli import main
from convoyfl.cli.parser import build_parser
from convoyfl.director.members import Home


def handlers(parser, words=()):
    """Each command, as its words, with the module and the function that carry it out."""
    if handler := parser.get_default("handler"):
        module, function = handler.split(":")
        yield words, f"convoyfl.{module}", function
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield from handlers(inner, (*words, word))


def test_every_command_names_a_function():
    found = list(handlers(build_parser()))
    assert ("envoy", "start") in [words for words, _, _ in found]
    for words, module, function in found:
        assert callable(getattr(importlib.import_module(module), function, None)), words


def test_a_users_commands_start_without_the_code_of_nodes():
    modules = {
        module
        for words, module, _ in handlers(build_parser())
        if words[0] not in ("director", "envoy", "demo")
    }
    script = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "convoyfl.cli.joining" in loaded
    assert [name for name in loaded if name.startswith(("convoyfl.node", "convoyfl.linux"))] == []


def parsers(parser):
    yield parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for each in action.choices.values():
                yield from parsers(each)


@pytest.mark.parametrize("parser", list(parsers(build_parser())), ids=lambda parser: parser.prog)
def test_help_explains_every_command_and_argument(parser):
    assert parser.description and parser.description in " ".join(parser.format_help().split())
    assert [action.dest for action in parser._actions if not action.help] == []


@pytest.mark.parametrize(("platform", "name"), [("darwin", "macOS"), ("win32", "Windows")])
@pytest.mark.parametrize(
    "words", ["demo", "director start d", "director audit d", "envoy start d", "envoy check d"]
)
def test_the_nodes_commands_say_that_they_need_linux(monkeypatch, capsys, platform, name, words):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="1"):
        patch.setattr(sys, "platform", platform)
        main(words.split())
    said = capsys.readouterr().err
    assert f"`convoy {words.removesuffix(' d')}` needs Linux, and this is {name}" in said


def test_a_users_misspelt_variable_is_named():
    said = convoy("runs", status=1, env=os.environ | {"CONVOY_IDENTIY": "alice"})
    assert "Did you mean 'CONVOY_IDENTITY'" in said


@pytest.mark.parametrize("setting", ["listen_port", "monitoring_port"])
def test_a_port_that_needs_a_privilege_says_so(tmp_path, setting):
    if int(Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").read_text()) <= 443:
        pytest.skip("anybody may listen on port 443 here")
    Home.create(tmp_path, "127.0.0.1:0")
    write(tmp_path / "director.yaml", f"settings: {{{setting}: 443}}")
    without_it = ["setpriv", "--bounding-set=-net_bind_service"] if os.geteuid() == 0 else []
    line = [*without_it, *command("director", "start", tmp_path)]
    done = subprocess.run(line, capture_output=True, text=True, timeout=90)
    assert done.returncode == 1 and "127.0.0.1:443: permission denied" in done.stderr
    assert setting in done.stderr and "CAP_NET_BIND_SERVICE" in done.stderr


def test_a_port_that_is_taken_says_so(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        Home.create(tmp_path, f"127.0.0.1:{taken.getsockname()[1]}")
        assert "the port is in use" in convoy("director", "start", tmp_path, status=1)
