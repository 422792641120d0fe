"""Points out the files and modules that the source names in a string, and that are not sent."""

import ast
import glob
import os
from collections.abc import Iterator
from pathlib import Path

from convoyfl.bundle.modules import ModuleFinder
from convoyfl.bundle.sources import Sources
from convoyfl.protocol.messages import Bundle

_IMPORTERS = {"import_module", "__import__"}


def notices(bundle: Bundle, sources: Sources, finder: ModuleFinder) -> list[str]:
    """One for each. It is no error, since a step may only write the file, or never get there."""
    sent = {Path.cwd() / file.path for file in bundle.files}
    for file in bundle.files:
        sent |= {root / name for root in sources.roots() for name in file.beside}
    sent = {path.resolve() for path in sent}
    found: dict[object, str] = {}
    for module in sources.top_levels:
        filename = sources.filename(module)
        nodes = list(sources.nodes_in_use(module))
        prefix = f"{sources.name_on_nodes(module)}:"
        values = [ast.parse(text) for key, text in bundle.values.items() if key.startswith(prefix)]
        places = [(node, f"{filename}:{getattr(node, 'lineno', 1)}") for node in nodes]
        places += [(node, filename) for value in values for node in ast.walk(value)]
        imports_by_name = any(_last_name(node) in _IMPORTERS for node in nodes)
        folders = [Path.cwd(), Path(filename).absolute().parent, *sources.roots()]
        for node, where in places:
            pattern = _pattern(node)
            if pattern is None:
                continue
            for path in _files_matching(pattern, folders):
                if path.resolve() not in sent:
                    shown = Path(os.path.relpath(path)).as_posix()
                    found.setdefault(path.resolve(), _notice(where, "file", shown))
            if imports_by_name and _is_unsent_module(pattern, sources, finder):
                name = pattern.removesuffix(".*")
                found.setdefault(name, _notice(where, "module", name))
    return list(found.values())


def _notice(where: str, kind: str, name: str) -> str:
    return (
        f"{where}: the source names the {kind} {name}, which is not sent. If the nodes need it, "
        f"give the runtime {kind}s=[{name!r}]."
    )


def _pattern(node: ast.AST) -> str | None:
    """The path that an expression spells, as far as it is written out. A gap is `*`."""
    match node:
        case ast.Constant(str(text)):
            return glob.escape(text)
        case ast.JoinedStr(parts):
            return "".join(_pattern(each) or "*" for each in parts)
        case ast.BinOp(left, ast.Div(), right):
            return _joined([left, right])
        case ast.Call(function, parts) if _last_name(function) in ("join", "joinpath", "Path"):
            return _joined(parts)
    return None


def _joined(parts: list[ast.expr]) -> str | None:
    """What is not written out can only be the folder at the start."""
    patterns = [_pattern(each) for each in parts]
    return "/".join(filter(None, patterns)) if patterns and patterns[-1] else None


def _files_matching(pattern: str, folders: list[Path]) -> Iterator[Path]:
    pattern = pattern.lstrip("/") if not pattern.startswith("*/") else pattern[2:]
    has_words = any(letter.isalnum() for letter in pattern.rpartition(".")[0] or pattern)
    is_vague = "*" in pattern and "." not in pattern
    if not has_words or is_vague or len(pattern) > 200 or not pattern.isprintable():
        return
    for folder in folders:
        matches = (folder / each for each in sorted(glob.glob(pattern, root_dir=folder)))
        yield from [each for each in matches if each.is_file() and each.suffix != ".py"][:3]


def _is_unsent_module(pattern: str, sources: Sources, finder: ModuleFinder) -> bool:
    name = pattern.removesuffix(".*")
    if not all(part.isidentifier() for part in name.split(".")) or name == "__main__":
        return False
    if not finder.is_own(name) or finder.spec(name) is None:
        return False
    meant = finder.submodules(name) if name != pattern else [name]
    return any(each not in sources.top_levels for each in meant)


def _last_name(node: ast.AST) -> str | None:
    return getattr(node, "attr", None) or getattr(node, "id", None)
