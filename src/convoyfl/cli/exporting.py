"""What the site's and the user's `export` commands share."""

import subprocess
import sys
from argparse import Namespace
from pathlib import Path

from convoyfl.disk.files import files_under
from convoyfl.errors import ConvoyError
from convoyfl.protocol.messages import Bundle, OwnState, encode
from convoyfl.text import listing

PICKLE = "private_attributes.pkl"


def destination(options: Namespace) -> Path:
    """The folder to export to, which must be new or empty. It is not made here."""
    out: Path = options.out or Path(options.run).absolute()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConvoyError(f"{out} already exists, and was left as it is. Give another --out.")
    return out


def export_private(
    bundle: Bundle, own: OwnState | None, blobs: Path, out: Path, python: str = sys.executable
) -> None:
    """Pickle the private attributes that the steps changed, if any, into `out`.

    Reading them imports the run's source, so that happens in a process of its own, under the
    `python` that has the run's packages.
    """
    if not (own and own.changed):
        return
    command = [python, "-P", "-m", "convoyfl.worker.export", str(blobs), str(out / PICKLE)]
    # What the source prints must not mix with this command's own output, which may be JSON.
    ended = subprocess.run(command, input=encode((bundle, own)), stdout=sys.stderr)
    if ended.returncode != 0:
        raise ConvoyError(
            "The private attributes could not be loaded here; the cause is above. Any files "
            f"that the steps wrote are in {out}."
        )


def summary(own: OwnState | None, out: Path, with_files: bool = True) -> str:
    """Two sentences on what an export holds."""
    if own and own.changed:
        private = f"{out / PICKLE} holds {listing(own.changed, most=50)}"
    else:
        private = "The steps changed no private attribute"
    if not with_files:
        files = "they can be exported once the run has ended"
    elif written := len(files_under(out / "files")):
        files = f"{out / 'files'} holds the {written} that they wrote"
    else:
        files = "they wrote none"
    return f"{private}. Files: {files}."
