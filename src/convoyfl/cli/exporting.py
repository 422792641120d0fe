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
    out: Path = options.out or Path(options.run).absolute()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConvoyError(f"{out} already exists, and was left as it is. Give another --out.")
    return out


def export_private(
    bundle: Bundle, own: OwnState | None, blobs: Path, out: Path, python: str = sys.executable
) -> None:
    if own and own.changed:
        command = [python, "-P", "-m", "convoyfl.worker.export", str(blobs), str(out / PICKLE)]
        if subprocess.run(command, input=encode((bundle, own)), stdout=sys.stderr).returncode:
            raise ConvoyError(
                "The private attributes could not be loaded here; the cause is above. Any files "
                f"that the steps wrote are in {out}."
            )


def summary(own: OwnState | None, out: Path, with_files: bool = True) -> str:
    names = listing(own.changed, most=50) if own and own.changed else ""
    private = f"{out / PICKLE} holds {names}" if names else "The steps changed no private attribute"
    written = len(files_under(out / "files"))
    files = f"{out / 'files'} holds the {written} that they wrote" if written else "they wrote none"
    if not with_files:
        files = "they can be exported once the run has ended"
    return f"{private}. Files: {files}."
