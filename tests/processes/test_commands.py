"""Which code the `convoy` commands load."""

import argparse
import importlib
import subprocess
import sys

from convoyfl.cli.parser import build_parser


def handlers(parser, words=()):
    """Each command, as its words, with the module and the function that carry it out."""
    if handler := parser.get_default("handler"):
        module, function = handler.split(":")
        yield words, f"convoyfl.{module}", function
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, command in action.choices.items():
                yield from handlers(command, (*words, word))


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
