"""Small things done to plain files: syncing, private writing, and listing."""

import os
from pathlib import Path


def make_private(folder: Path) -> Path:
    """Make the folder if need be, and close it to all but its owner."""
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)
    return folder


def sync(*paths: Path) -> None:
    """Wait until these files and folders are on the disk. Windows cannot do this."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_private(path: Path, data: bytes) -> None:
    """Replace a file durably and whole, readable by its owner alone."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())  # here, since Windows syncs only what is open for writing
    draft.replace(path)
    if hasattr(os, "O_DIRECTORY"):  # Windows cannot open a folder
        sync(path.parent)


def files_under(folder: Path) -> list[tuple[str, int]]:
    """Each plain file's path within the folder, and its size. Links are not followed."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    plain = (path for path in paths if path.is_file() and not path.is_symlink())
    return sorted((str(path.relative_to(folder)), path.stat().st_size) for path in plain)
