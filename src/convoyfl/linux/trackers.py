"""Recognises the helper processes that remove shared memory after a program's death.

Files in /dev/shm outlive their makers, and may hold a site's rows. `multiprocessing`, joblib and
torch each start a process that notes those files, and removes them once all their users have gone.
So whoever ends a worker's processes kills these last, and only if they outstay `GRACE`.
"""

GRACE = 5.0  # seconds; torch's waits for 2 before it begins


def is_tracker(pid: int) -> bool:
    """Judged by its command line. False for a process that has gone."""
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            words = file.read().split(b"\0")
    except OSError:
        return False
    return words[0].endswith(b"torch_shm_manager") or any(
        b"resource_tracker import main" in word for word in words
    )
