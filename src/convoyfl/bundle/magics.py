"""Parts a notebook's cell into its Python and the lines that only IPython understands."""

import ast
import re
from collections.abc import Iterator

_MAGIC = re.compile(r"(\s*)((\w+\s*=\s*)?[!%]|\?|pip3?\s|[\w.]+\?{1,2}\s*$)")
_PYTHON_CELL_MAGICS = ("%%time", "%%capture", "%%prun")
# Only outside quotes: inside them, a semicolon leads a requirement's marker.
_COMMAND_END = re.compile(r"""(?:&&|;)(?=(?:[^'"]|'[^']*'|"[^"]*")*$)""")


def python_of(cell: list[str]) -> list[str]:
    """The cell with IPython's lines blanked, so that all others keep their numbers.

    A syntax error that no magic explains is left for the caller to find.
    """
    first = next((line for line in cell if line.strip() and line.strip()[0] != "#"), "")
    if first.startswith("%%") and not first.startswith(_PYTHON_CELL_MAGICS):
        return [""] * len(cell)
    lines = list(cell)
    # Going by the parser's complaints leaves `%` and `!=` at the start of a wrapped line alone.
    while (index := _first_error(lines)) is not None and (magic := _MAGIC.match(lines[index])):
        last = index
        while lines[last].endswith("\\") and last + 1 < len(lines):
            last += 1
        lines[index : last + 1] = [""] * (last + 1 - index)
        if indent := magic[1]:  # it may have been the only statement of a block
            lines[index] = f"{indent}pass"
    return lines


def shell_commands(cell: list[str], python: list[str]) -> Iterator[tuple[int, str]]:
    """The commands on the lines that `python_of` blanked, each with its line number."""
    text = ""
    for number, (written, kept) in enumerate(zip(cell, python, strict=True), 1):
        if written == kept:
            continue
        text += written.removesuffix("\\")
        if not written.endswith("\\"):
            for command in _COMMAND_END.split(text):
                yield number, command
            text = ""


def _first_error(lines: list[str]) -> int | None:
    """The index of the line at which Python's parser gives up."""
    try:
        ast.parse("\n".join(lines))
    except SyntaxError as error:
        return min(error.lineno or 1, len(lines)) - 1
    return None
