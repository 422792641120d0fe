"""What is known of a library lies in its adapter."""

import ast
import re
from pathlib import Path

import pytest

import convoyfl

SOURCE = Path(convoyfl.__file__).parent

# Where else code may name a library, and why.
ELSEWHERE = {
    "codec/libraries.py": "the registry",
    "codec/names.py": "the paths that format 1 stored",
    "recovery/format1.py": "that format's survey, which must never change",
    "flow/joins/": "the functions that a join's source may call",
    "bundle/effects.py": "the functions by which a script seeds or draws",
    "linux/trackers.py": "the process that tidies up torch's shared memory",
    "protocol/names.py": "the usual short names of packages, for hints",
    "demo/": "a flow like any user's",
}


def words_in_code(path):
    """Names, imports and texts, but no comment, docstring or sentence for the user."""
    for node in ast.walk(ast.parse(path.read_text())):
        for field in ("id", "attr", "name", "arg", "module", "value"):
            text = getattr(node, field, None)
            if isinstance(text, str) and text.count(" ") < 3:
                yield from re.findall(r"[a-z0-9]+", text)


@pytest.fixture(scope="module")
def words_by_file():
    paths = SOURCE.rglob("*.py")
    return {path.relative_to(SOURCE).as_posix(): set(words_in_code(path)) for path in paths}


@pytest.mark.parametrize("library", ["torch", "pandas", "sklearn", "scipy", "keras", "jax", "h5py"])
def test_code_names_a_library_only_in_adapters(library, words_by_file):
    """One library's adapter may name another that it is built on, as Keras's names torch."""
    naming = [name for name, words in words_by_file.items() if library in words]
    home = (f"frameworks/{library}.py", f"frameworks/{library}/")
    assert [name for name in naming if name.startswith(home)]
    assert [name for name in naming if not name.startswith(("frameworks/", *ELSEWHERE))] == []
