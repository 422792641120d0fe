"""What Linux can tell about this process's open files.

The module can be imported on any system. Only a node's worker calls its functions.
"""

import os
from contextlib import suppress
from pathlib import Path


def alias_of(descriptor: int) -> Path:
    """A path that opens the same file again, even if that has been deleted."""
    return Path(f"/proc/self/fd/{descriptor}")


def path_of(descriptor: int) -> Path:
    """Where the file lies now, whatever name it was opened by."""
    return alias_of(descriptor).readlink()


def open_paths(but: set[int]) -> set[Path]:
    """The paths of all open files, also those that C code has opened, but for some descriptors."""
    paths = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in but:
            with suppress(OSError):  # it has been closed since, as the listing's own is
                paths.add(path_of(descriptor))
    return paths


def redirect(descriptor: int, path: str) -> None:
    """Make a descriptor stand for another file, opened in the same mode."""
    import fcntl

    other = os.open(path, fcntl.fcntl(descriptor, fcntl.F_GETFL))
    os.dup2(other, descriptor, inheritable=False)
    os.close(other)
