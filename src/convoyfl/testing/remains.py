"""A federation's temporary folder, and what is left of it after a failure.

An error may send its reader to a node's log, or to `convoy envoy errors DIR`. So those outlast the
block that the error ends. The sites' data and the stored states, which may be large, do not.
"""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from convoyfl.errors import ConvoyError, ExperimentStopped, FlowError

PARTICIPANT = "participant.pickle"

# In each node's folder.
_BULK = (PARTICIPANT, "work-*", "runs/*/*", "environments/*")


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """A private folder for the nodes. If a node or a run fails, the error says where it stays."""
    folder = Path(tempfile.mkdtemp(prefix="convoy-"))
    is_kept = False
    try:
        yield folder
    except Exception as error:
        is_kept = _comes_from_nodes(error)
        if is_kept:
            error.add_note(
                f"The nodes' logs and errors are kept in {folder}: a node's DIR is `director` or "
                "`envoys/NAME` there. Remove the folder when you have read them."
            )
        raise
    finally:
        if is_kept:
            _remove_bulk(folder)
        else:
            shutil.rmtree(folder, ignore_errors=True)


def _comes_from_nodes(error: BaseException | None) -> bool:
    """Whether the nodes may know more of this error, or of one that it was raised in answer to."""
    while error:
        if isinstance(error, ConvoyError) and not isinstance(error, FlowError | ExperimentStopped):
            return True
        error = error.__context__
    return False


def _remove_bulk(folder: Path) -> None:
    for node in (folder / "director", *folder.glob("envoys/*")):
        for path in [path for pattern in _BULK for path in node.glob(pattern)]:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif ".log" not in path.suffixes:
                path.unlink()
