"""What a node should ask pip for: from the user's installed packages, and from `pip install`."""

import codecs
import functools
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from convoyfl.errors import FlowError

_PIP_INSTALL = re.compile(
    r"\s*[!%]?\s*(?:\S*python\S*\s+-m\s+|\{sys\.executable\}\s+-m\s+|uv\s+)?"
    r"pip3?(?:\s+-\S+)*\s+install\b"
)
_COMMENT = re.compile(r"(^|\s)#.*")
_FILE_OPTION = re.compile(r"(?:-[qUv]*r|--requirement=?)(.*)")
_REDIRECTIONS = (">", "2>", "&>", "|")
_OPTIONS_WITH_VALUE = {
    *("-i", "--index-url", "--extra-index-url", "-f", "--find-links", "-c", "--constraint"),
    *("-t", "--target", "--trusted-host", "--progress-bar", "--upgrade-strategy", "--timeout"),
    *("-e", "--editable", "--no-binary", "--only-binary", "--cache-dir", "--root-user-action"),
}
# A node already runs convoyfl, and a notebook that was written for OpenFL does not need that.
_THE_RUNTIME = re.compile(r"(^|/)(openfl|convoyfl)(\.git|[^\w-]|$)")


@functools.cache
def requirement_for(package: str) -> str:
    """The distribution that gives the user this package, pinned to the user's version.

    Empty if that is unknown, since a guess could be a stranger's package.
    """
    if package == "numpy":  # every node has it, and most flows then need no search at all
        return package
    from importlib import metadata

    try:
        found = metadata.distribution(package)
    except metadata.PackageNotFoundError:
        names = metadata.packages_distributions().get(package)
        if not names:
            return ""
        found = metadata.distribution(names[0])
    public_version = found.version.partition("+")[0]  # an index has no `2.1.0+cpu`
    return f"{found.name}=={public_version}"


def pip_arguments(command: str) -> list[str]:
    """The words after `pip install`, or none for another command. `ValueError` for bad quoting."""
    install = _PIP_INSTALL.match(command)
    if not install:
        return []
    words = shlex.shlex(_COMMENT.sub("", command[install.end() :]), posix=True)
    words.whitespace_split = True
    words.commenters = ""
    if sys.platform == "win32":
        words.escape = ""  # there, a backslash is part of a path
    return list(words)


def named_by(arguments: list[str], folder: Path, within: tuple[Path, ...] = ()) -> Iterator[str]:
    """The requirements among pip's arguments, and in the files that `-r` names from `folder`.

    `within` has the files that led here, which are not read again: files may name each other.
    """
    rest = iter(arguments)
    for word in rest:
        if word.startswith(_REDIRECTIONS):
            return
        if option := _FILE_OPTION.fullmatch(word):
            yield from _in_file(folder / (option[1] or next(rest, "")), within)
        elif word in _OPTIONS_WITH_VALUE:
            next(rest, None)
        elif not word.startswith("-") and not _THE_RUNTIME.search(word):
            yield word


def _in_file(path: Path, within: tuple[Path, ...]) -> Iterator[str]:
    try:
        lines = [] if path.resolve() in within else _text_of(path).splitlines()
    except (OSError, UnicodeError) as error:
        raise FlowError(f"The requirements file {path} cannot be read: {error}") from None
    for line in lines:
        if text := _COMMENT.sub("", line).strip():
            arguments = text.split() if text.startswith("-") else [text]
            yield from named_by(arguments, path.parent, (*within, path.resolve()))


def _text_of(path: Path) -> str:
    """`pip freeze > requirements.txt` writes UTF-16 in Windows's PowerShell."""
    data = path.read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig")
