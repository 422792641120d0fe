"""Reads what an IPython kernel has run, from its history. No file is involved."""

import ast
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from convoyfl.bundle import magics
from convoyfl.bundle.syntax import blanked, first_line

_COLOUR = re.compile(r"\x1b\[[\d;]*m")


@dataclass
class Cell:
    """One execution of a cell. Running it again makes another."""

    number: int  # as in `In [7]`
    source: str  # with IPython's own lines blanked
    statements: list[ast.stmt]
    unreached: list[ast.stmt]  # the last of those, which an error cut off or which are yet to run


def is_running() -> bool:
    return _shell() is not None


def history(running_line: int | None) -> list[Cell]:
    """The cells in the order in which they ran. The last has got to `running_line`."""
    manager = _shell().history_manager
    texts = manager.input_hist_raw
    errors = getattr(manager, "exceptions", {})  # older IPythons do not record them
    cells = []
    for number, text in enumerate(texts):
        source = "\n".join(magics.python_of(text.replace("\r\n", "\n").split("\n")))
        end = _failed_line(errors[number], number) if number in errors else None
        if number == len(texts) - 1:
            end = end or running_line
        if end:  # IPython counts from the first line that is not blank
            end += text[: len(text) - len(text.lstrip())].count("\n")
        with suppress(SyntaxError):  # then none of it ran
            body = ast.parse(source).body
            unreached = [each for each in body if end and (each.end_lineno or 0) >= end]
            cells.append(Cell(number, source, body, unreached))
    return cells


def statements_run(cells: list[Cell]) -> list[ast.stmt]:
    return [each for cell in cells for each in cell.statements if each not in cell.unreached]


def joined(cells: list[Cell], chosen: Collection[ast.stmt]) -> tuple[str, list[tuple[int, int]]]:
    """The chosen statements as one module, and `Module.cells` for it.

    Each keeps its line within its cell. Comments go only with the statement that holds them, since
    the others may be about anything.
    """
    # In a kernel these hold for all later cells, and in a module they must come first.
    source = "".join(sorted({f"{ast.unparse(each)}\n" for each in _future_imports(cells)}))
    starts = []
    for cell in cells:
        kept = [each for each in cell.statements if each in chosen]
        if not kept:
            continue
        others = [each for each in cell.statements if each not in chosen]
        used = {n for each in kept for n in range(first_line(each), (each.end_lineno or 0) + 1)}
        lines = blanked(cell.source, others).split("\n")[: max(used)]
        starts.append((cell.number, source.count("\n") + 1))
        source += "".join(f"{line if n in used else ''}\n" for n, line in enumerate(lines, 1))
    return source, starts


def _future_imports(cells: list[Cell]) -> Iterator[ast.stmt]:
    for each in statements_run(cells):
        if isinstance(each, ast.ImportFrom) and each.module == "__future__":
            yield each


def _failed_line(error: dict[str, Any], number: int) -> int | None:
    traceback = _COLOUR.sub("", "\n".join(error["traceback"]))
    found = re.search(rf"In ?\[{number}\], line (\d+)", traceback)
    return int(found[1]) if found else None


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
