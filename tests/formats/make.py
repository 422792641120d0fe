"""Writes the folders of the present storage format, for every later release to open.

    python tests/formats/make.py

Keys are left out, and the test enrols anew.
"""

import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from convoyfl.version import STORAGE_FORMAT

HERE = Path(__file__).parent


def main():
    out = HERE / str(STORAGE_FORMAT)
    if out.exists():
        sys.exit(f"{out} exists. A released format's folders are never made again.")
    with tempfile.TemporaryDirectory(prefix="format") as folder:
        shutil.copy(HERE / "stored_flow.py", folder)
        subprocess.run(
            [sys.executable, "-c", DRIVER],
            cwd=folder,
            check=True,
            env=os.environ | {"LOGNAME": "root"},
        )
        for node in ("director", "envoys/a"):
            source, copy = Path(folder, "federation", node), out / node
            shutil.copytree(
                source, copy, ignore=lambda at, names, top=source: not_stored(at, names, top)
            )
            with closing(sqlite3.connect(source / "journal.sqlite")) as journal:
                journal.execute("VACUUM INTO ?", (str(copy / "journal.sqlite"),))


def not_stored(folder, names, top):
    return [
        name for name in names if Path(folder) == top and not name.startswith(("runs", "work-"))
    ]


DRIVER = """
import stored_flow
stored_flow.__spec__.origin = "stored_flow.py"
stored_flow.leave_three_runs("federation")
"""

if __name__ == "__main__":
    main()
