"""Reads the files that `files=` names, and says where a node is to put each.

Code finds a file in one of two ways, so a node puts it in two places: in the steps' working folder,
as it lies in the user's, and among the modules, as it lies among the user's.
"""

import glob
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from convoyfl import limits
from convoyfl.errors import FlowError
from convoyfl.protocol.messages import File
from convoyfl.text import size


def read(given: Iterable[str], roots: Sequence[Path]) -> list[File]:
    """Each of `given` is a file, a folder or a pattern. Raises `FlowError` if it cannot be sent.

    `roots` are the folders from which the modules that travel were imported, the flow's first.
    """
    paths = {path for each in given for path in _named_by(each, roots)}
    if (total := sum(path.stat().st_size for path in paths)) > limits.SOURCE_BYTES:
        largest = max(paths, key=lambda path: path.stat().st_size)
        raise FlowError(
            f"The files in files= come to {size(total)}, and the limit for a flow's source and "
            f"files is 16 MiB. The largest is {largest}. Keep data in private attributes or flow "
            "attributes."
        )
    files: dict[str, File] = {}
    for path in sorted(paths):
        file = _placed(path, roots)
        if files.setdefault(file.path, file).data != file.data:
            raise FlowError(f"files= names two files that would both be {file.path}. Rename one.")
    return [files[name] for name in sorted(files)]


def _named_by(given: str, roots: Sequence[Path]) -> list[Path]:
    """A relative name starts from the working folder, or failing that from the code's."""
    for folder in (Path.cwd(), *roots):
        path = folder / Path(given).expanduser()
        if path.is_file():
            return [Path(os.path.abspath(path))]
        pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else os.path.expanduser(given)
        # Not `Path.glob`, which also matches hidden files, where tokens and histories lie.
        matches = glob.glob(pattern, root_dir=folder, recursive=True)
        if found := [folder / each for each in matches if _is_data(folder / each)]:
            return [Path(os.path.abspath(each)) for each in found]
    raise FlowError(
        f"files= names {given!r}, but that matches no file in {Path.cwd()} or beside the flow's "
        "code. Check the path. Python modules go in modules=."
    )


def _is_data(path: Path) -> bool:
    """Source goes only if it is named outright: as a file it would keep its `__main__` guard."""
    return path.is_file() and path.suffix not in (".py", ".pyc", ".ipynb")


def _placed(path: Path, roots: Sequence[Path]) -> File:
    beside = [name for root in roots if (name := _within(path, root))]
    working = _within(path, Path.cwd()) or next(iter(beside), None)
    if working is None:
        raise FlowError(
            f"files= names {path}, which lies neither in the working folder nor beside the flow's "
            "code, so a node has no place for it. Copy it there, or start in a folder that has it."
        )
    if not beside and roots:
        # As `conf/` lies next to `src/`: the code reaches it through its folder's parent.
        above = enumerate((_within(path, parent) for parent in roots[0].parents), 1)
        beside = ["../" * levels + name for levels, name in above if name][:1]
    try:
        fields = {"path": working, "beside": sorted(set(beside)), "data": path.read_bytes()}
        return msgspec.convert(fields, File)
    except OSError as error:
        raise FlowError(f"files= names {path}, which cannot be read: {error.strerror}.") from None
    except msgspec.ValidationError:
        raise FlowError(
            f"files= names {str(path)!r}, which nodes do not take: it is compiled code, or has an "
            "unusual name. Rename it, or put compiled code in a package for requirements=."
        ) from None


def _within(path: Path, folder: Path) -> str | None:
    """The path from the folder. As written if possible, since code goes through links by name."""
    for inner, outer in ((path, folder), (path.parent.resolve() / path.name, folder.resolve())):
        if inner.is_relative_to(outer):
            return inner.relative_to(outer).as_posix()
    return None
