"""Reads a saved notebook's exported cells as one module. `kernel` serves one without marks."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType

from convoyfl.bundle import magics, requirements
from convoyfl.bundle.syntax import definition_of
from convoyfl.errors import FlowError

_EXPORT = re.compile(r"\s*#\s*\|\s*export[is]?\s*$")
_DEFAULT_EXP = re.compile(r"^\s*#\s*\|\s*default_exp\b", re.MULTILINE)


class UnmarkedNotebook(FlowError, ValueError):
    """The notebook lacks the marks that say which cells to send."""


@dataclass
class Notebook:
    """The cells that start with `#| export`, joined in order and without IPython's own lines.

    Cells are numbered from 1 among all cells, as Jupyter's status bar counts them.
    """

    path: Path
    source: str = ""
    cells: list[tuple[int, int]] = field(default_factory=list)  # number, first line in `source`
    requirements: list[str] = field(default_factory=list)  # from the exported `pip install` lines
    unexported: list[ast.stmt] = field(default_factory=list)  # the statements of the other cells

    @classmethod
    def read(cls, path: Path) -> "Notebook":
        """Raises `FlowError` for a file that is no notebook, exports nothing, or does not parse."""
        texts = _code_cells(path)
        if not any(map(_DEFAULT_EXP.search, texts.values())):
            raise UnmarkedNotebook(
                f"{path} has no `#| default_exp experiment` line. Put that in a code cell, start "
                "each cell that the flow needs with `#| export`, and save the notebook."
            )
        notebook = cls(path)
        for number, text in texts.items():
            cell = text.replace("\r\n", "\n").split("\n")
            if _is_exported(cell):
                notebook._export(number, cell)
            else:
                with suppress(SyntaxError):
                    notebook.unexported += ast.parse("\n".join(magics.python_of(cell))).body
        if not notebook.cells:
            raise UnmarkedNotebook(
                f"{path} has no cell that starts with `#| export`. Put that line first in each "
                "cell that the flow needs, and save the notebook."
            )
        return notebook

    def check_saved(self, functions: Iterable[FunctionType]) -> None:
        """Raise `FlowError` if the kernel runs code that the saved, exported cells do not hold."""
        exported = _function_dumps(ast.parse(self.source).body)
        unexported = _function_dumps(self.unexported)
        for function in functions:
            live = _live_dump(function)
            if live is None or live in exported:
                continue
            if live in unexported:
                raise FlowError(
                    f"The flow needs {function.__qualname__}, whose cell in {self.path.name} is "
                    "not exported. Start that cell with `#| export` and save the notebook."
                )
            raise FlowError(
                f"{function.__qualname__} in {self.path.name} is not what the kernel is "
                "running. Save the notebook, and run the cell again if you have edited it."
            )

    def _export(self, number: int, cell: list[str]) -> None:
        where = f"{self.path}, cell {number}"
        python = magics.python_of(cell)
        text = "\n".join(python)
        try:
            ast.parse(text)
        except SyntaxError as error:
            raise FlowError(f"{where}, line {error.lineno}: {error.msg}") from None
        self.cells.append((number, self.source.count("\n") + 1))
        self.source += f"{text}\n"
        for line, command in magics.shell_commands(cell, python):
            try:
                arguments = requirements.pip_arguments(command)
            except ValueError as error:
                raise FlowError(f"{where}, line {line}: {error}") from None
            self.requirements += requirements.named_by(arguments, self.path.parent)


def _code_cells(path: Path) -> dict[int, str]:
    try:
        cells = json.loads(path.read_bytes())["cells"]
        return {
            number: "".join(cell["source"])
            for number, cell in enumerate(cells, 1)
            if cell["cell_type"] == "code"
        }
    except OSError as error:
        raise FlowError(
            f"The notebook {path} cannot be read: {error.strerror}. Save it, and give its "
            "path as notebook_path."
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise FlowError(
            f"{path} is not a Jupyter notebook of format 4 ({error!r}). Save it again from Jupyter."
        ) from None


def _is_exported(cell: list[str]) -> bool:
    """The mark may follow blank lines, comments and magics, but no code."""
    for line in cell:
        if _EXPORT.match(line):
            return True
        if line.strip() and not line.strip().startswith(("#", "%")):
            return False
    return False


def _function_dumps(statements: list[ast.stmt]) -> set[str]:
    """Each function and method, in a form that is blind to layout and comments."""
    nodes = (node for statement in statements for node in ast.walk(statement))
    return {ast.dump(node) for node in nodes if isinstance(node, ast.FunctionDef)}


def _live_dump(function: FunctionType) -> str | None:
    """The function as the kernel has it. None if it cannot be compared with a saved one."""
    if "get_ipython" in function.__code__.co_names:  # IPython has rewritten a magic in it
        return None
    definition = definition_of(function)
    return ast.dump(definition) if definition else None
