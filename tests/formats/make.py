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
    missing = {
        flow: out
        for flow, ending in (("stored_flow", ""), ("stored_torch", "-torch"))
        if not (out := HERE / f"{STORAGE_FORMAT}{ending}").exists()
    }
    if not missing:
        sys.exit("They exist. A released format's folders are never made again.")
    for flow, out in missing.items():
        store(flow, out)


def store(flow, out):
    with tempfile.TemporaryDirectory(prefix="format") as folder:
        shutil.copy(HERE / f"{flow}.py", folder)
        subprocess.run(
            [sys.executable, "-c", DRIVER.format(flow=flow)],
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
import {flow}
{flow}.__spec__.origin = "{flow}.py"
{flow}.leave_runs("federation")
"""

if __name__ == "__main__":
    main()
