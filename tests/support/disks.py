"""A small file system that a test can fill."""

import errno
import subprocess
from contextlib import contextmanager


@contextmanager
def small_disk_at(folder, megabytes=80):
    """Mounts one at a new folder. Gives False, and the plain folder, where that is not allowed."""
    folder.mkdir(parents=True)
    line = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", folder]
    if subprocess.run(line, capture_output=True).returncode:
        yield False
        return
    try:
        yield True
    finally:
        # This fails while any process still uses the disk, and then the mount must go all the same.
        if subprocess.run(["umount", folder]).returncode:
            subprocess.run(["umount", "--lazy", folder], check=True)
            raise AssertionError(f"something is still open in {folder}")


def fill(folder):
    """Takes every free byte. Deleting the file that it returns gives them back."""
    assert folder.is_mount(), "only a small disk may be filled"
    with (folder / "filler").open("wb", 0) as file:
        try:
            while True:
                file.write(bytes(1 << 20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
    return folder / "filler"
