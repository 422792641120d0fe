"""Reads a notebook's exported cells as one module."""

import ast
import inspect
import itertools
import json
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType

from convoyfl.errors import FlowError

_EXPORT = re.compile(r"\s*#\s*\|\s*export[is]?\s*$")
_DEFAULT_EXP = re.compile(r"^\s*#\s*\|\s*default_exp\b", re.MULTILINE)
_MAGIC = re.compile(r"(\s*)((\w+\s*=\s*)?[!%]|\?|pip3?\s|[\w.]+\?{1,2}\s*$)")
_PIP = re.compile(
    r"\s*[!%]?\s*(?:\S*python\S*\s+-m\s+|\{sys\.executable\}\s+-m\s+|uv\s+)?"
    r"pip3?(?:\s+-\S+)*\s+install\b"
)
# Only outside quotes: inside them, a semicolon leads a requirement's marker.
_COMMAND_END = re.compile(r"""(?:&&|;)(?=(?:[^'"]|'[^']*'|"[^"]*")*$)""")
_COMMENT = re.compile(r"(^|\s)#.*")
_PYTHON_CELL_MAGICS = ("%%time", "%%capture", "%%prun")
_OPTIONS_WITH_VALUE = {
    *("-i", "--index-url", "--extra-index-url", "-f", "--find-links", "-c", "--constraint"),
    *("-t", "--target", "--trusted-host", "--progress-bar", "--upgrade-strategy", "--timeout"),
    *("-e", "--editable", "--no-binary", "--only-binary", "--cache-dir", "--root-user-action"),
}


@dataclass
class Notebook:
    path: Path
    source: str = ""
    cells: list[tuple[int, int]] = field(default_factory=list)
    requirements: list[str] = field(default_factory=list)
    unexported: list[ast.stmt] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Notebook":
        """Cells are numbered from 1 among all cells, as Jupyter's status bar counts them."""
        try:
            cells = json.loads(path.read_bytes())["cells"]
            texts = {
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
                f"{path} is not a Jupyter notebook of format 4 ({error!r}). Save it again from "
                "Jupyter."
            ) from None
        if not any(map(_DEFAULT_EXP.search, texts.values())):
            raise UnmarkedNotebook(
                f"{path} has no `#| default_exp experiment` line. Put that in a code cell, start "
                "each cell that the flow needs with `#| export`, and save the notebook."
            )
        notebook, lines = cls(path), list[str]()
        for number, text in texts.items():
            cell = text.replace("\r\n", "\n").split("\n")
            head = itertools.takewhile(lambda line: line.strip()[:1] in "#%", cell)
            code = _without_magics(cell)
            if not any(map(_EXPORT.match, head)):
                with suppress(SyntaxError):
                    notebook.unexported += ast.parse("\n".join(code)).body
                continue
            try:
                ast.parse("\n".join(code))
            except SyntaxError as error:
                raise FlowError(
                    f"{path}, cell {number}, line {error.lineno}: {error.msg}"
                ) from None
            notebook.cells.append((number, len(lines) + 1))
            lines += code
            for line, command in _shell_commands(cell, code):
                if pip := _PIP.match(command):
                    try:
                        words = shlex.split(_COMMENT.sub("", command[pip.end() :]))
                    except ValueError as error:
                        raise FlowError(f"{path}, cell {number}, line {line}: {error}") from None
                    notebook.requirements += _requirements(words, path.parent)
        if not notebook.cells:
            raise UnmarkedNotebook(
                f"{path} has no cell that starts with `#| export`. Put that line first in each "
                "cell that the flow needs, and save the notebook."
            )
        notebook.source = "\n".join(lines) + "\n"
        return notebook

    def check_saved(self, functions: Iterable[FunctionType]) -> None:
        """Raise if the kernel runs code that the saved, exported cells do not hold."""
        saved = {ast.dump(node) for node in ast.walk(ast.parse(self.source)) if _is_def(node)}
        hidden = {ast.dump(n) for s in self.unexported for n in ast.walk(s) if _is_def(n)}
        for function in functions:
            try:
                live = _first_statement(inspect.getsource(function.__code__))
            except (OSError, SyntaxError):
                continue
            if not _is_def(live) or "get_ipython" in function.__code__.co_names:
                continue
            if ast.dump(live) in hidden - saved:
                raise FlowError(
                    f"The flow needs {function.__qualname__}, whose cell in {self.path.name} is "
                    "not exported. Start that cell with `#| export` and save the notebook."
                )
            if ast.dump(live) not in saved:
                raise FlowError(
                    f"{function.__qualname__} in {self.path.name} is not what the kernel is "
                    "running. Save the notebook, and run the cell again if you have edited it."
                )


class UnmarkedNotebook(FlowError, ValueError):
    pass


def _first_statement(source: str) -> ast.AST:
    """Without dedenting, which would change strings of several lines."""
    if not source[:1].isspace():
        return ast.parse(source).body[0]
    return ast.parse(f"if 1:\n{source}").body[0].body[0]  # type: ignore[attr-defined, no-any-return]


def _is_def(node: ast.AST) -> bool:
    return isinstance(node, ast.FunctionDef)


def _without_magics(cell: list[str]) -> list[str]:
    """Replaces IPython's own lines, keeping the line numbers."""
    first = next((line for line in cell if line.strip()[:1] not in "#"), "")
    if first.startswith("%%") and not first.startswith(_PYTHON_CELL_MAGICS):
        return [""] * len(cell)
    lines = list(cell)
    # Going by the parser's complaints leaves `%` and `!=` at the start of a wrapped line alone.
    while True:
        try:
            ast.parse("\n".join(lines))
            return lines
        except SyntaxError as error:
            index = min(error.lineno or 1, len(lines)) - 1
            magic = _MAGIC.match(lines[index])
            if magic is None:
                return lines
            replacement = f"{magic[1]}pass" if magic[1] else ""
            while index < len(lines):
                continued, lines[index], replacement = lines[index].endswith("\\"), replacement, ""
                index += 1
                if not continued:
                    break


def _shell_commands(cell: list[str], code: list[str]) -> Iterator[tuple[int, str]]:
    """The commands on the lines that are not Python, each with its line number."""
    text = ""
    for number, (written, kept) in enumerate(zip(cell, code, strict=True), 1):
        if written != kept:
            text += written.removesuffix("\\")
            if not written.endswith("\\"):
                yield from ((number, command) for command in _COMMAND_END.split(text))
                text = ""


def _requirements(words: list[str], folder: Path, within: tuple[Path, ...] = ()) -> Iterator[str]:
    rest = iter(words)
    for word in rest:
        if word.startswith((">", "2>", "&>", "|")):
            return
        if option := re.fullmatch(r"(?:-[qUv]*r|--requirement=?)(.*)", word):
            yield from read_requirements(folder / (option[1] or next(rest, "")), within)
        elif word in _OPTIONS_WITH_VALUE:
            next(rest, None)
        elif not word.startswith("-") and not _is_runtime_itself(word):
            yield word


def read_requirements(path: Path, within: tuple[Path, ...] = ()) -> Iterator[str]:
    """`within` has the files that led to this one, which may name each other."""
    try:
        lines = [] if path.resolve() in within else path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise FlowError(f"The requirements file {path} cannot be read: {error}") from None
    for line in (_COMMENT.sub("", line).strip() for line in lines):
        if line:
            words = line.split() if line[0] == "-" else [line]
            yield from _requirements(words, path.parent, (*within, path.resolve()))


def _is_runtime_itself(requirement: str) -> bool:
    return bool(re.search(r"(^|/)(openfl|convoyfl)(\.git|[^\w-]|$)", requirement))
