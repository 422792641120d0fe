"""Puts a bundle's files in the folder in which a node's steps work."""

import json
from collections.abc import Sequence
from pathlib import Path

from convoyfl.disk.files import write_private
from convoyfl.errors import StorageError
from convoyfl.protocol.messages import File, new_hash


def put_in_place(files: Sequence[File], folder: Path, record: Path) -> None:
    """Afterwards `folder` has these files, and none that only an earlier source of the run sent.

    What steps have made of a file outlasts a restart. It is replaced only when a resume sends other
    contents, which `record` tells: it has a hash of each file as it was last sent.
    """
    now = {file.path: new_hash(file.data).hexdigest() for file in files}
    try:
        before = json.loads(record.read_bytes()) if record.exists() else {}
        for name in before.keys() - now.keys():
            (folder / name).unlink(missing_ok=True)
        for file in files:
            path = folder / file.path
            if before.get(file.path) != now[file.path] or not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write_private(path, file.data)
        # Recorded last, so that a crash in between has the files written again.
        if now != before:
            write_private(record, json.dumps(now).encode())
    except OSError as error:
        raise StorageError(
            f"The files that came with the flow could not be written: {error.strerror}."
        ) from None
