"""With this folder on PYTHONPATH, convoyfl finds itself on Windows, in every process that starts.

Only convoyfl is deceived, since Python and the libraries have other code for Windows, which is not
here. It imports copies of the system's modules that lack what Windows lacks. And it is refused what
Windows refuses: to open a folder or /proc, to sync a file that is open only for reading, and to
remove or replace a file that is open or mapped.
"""

import asyncio
import builtins
import fcntl
import os
import re
import sys
import types
import warnings

ABSENT = {"fcntl", "resource", "pwd", "grp", "termios", "tty", "pty", "posix", "syslog"}
LACKING = {
    "os": (
        r"O_(?!(RDONLY|WRONLY|RDWR|APPEND|CREAT|EXCL|TRUNC)$).*|W[A-Z]{3,}|RWF_.*|EX_.*"
        r"|fork.*|killpg|mkfifo|mknod|memfd_create|pidfd_open|pipe2|eventfd.*|sendfile|splice"
        r"|p(read|write)v?|(read|write)v|[gs]et(r?e?s?[ug]id|groups|pgid|pgrp|sid|priority)"
        r"|[fl]?chown|fchmod|sched_.*|posix_.*|f?statvfs|fdatasync|sync|lockf|uname|sysconf"
        r"|register_at_fork|getloadavg|nice|wait[34]?|waitid|[gs]et_blocking|.*xattr|fwalk"
    ),
    "signal": (
        r"SIG(?!(ABRT|FPE|ILL|INT|SEGV|TERM|_DFL|_IGN)$).*"
        r"|alarm|pause|[gs]etitimer|pthread_.*|sig(?!nal$).*"
    ),
    "mmap": r"MADV_.*|MAP_.*|PROT_.*",
    "select": r"e?poll|E?POLL.*",
    "socket": r"AF_UNIX|SO_REUSEPORT|MSG_DONTWAIT",
    "time": r"clock_.*|tzset",
    "ctypes": r"RTLD_.*",
    "faulthandler": r"register",
    "asyncio": r".*unix.*",
}


def fsync(descriptor):
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(9, "Bad file descriptor")
    os.fsync(descriptor)


class CDLL:
    def __init__(self, name, **options):
        raise OSError(f"There is no C library at {name}.")


DIFFERENT = {
    ("sys", "platform"): "win32",
    ("os", "name"): "nt",
    ("os", "fsync"): fsync,
    ("ctypes", "CDLL"): CDLL,
}


def is_ours(module_name):
    return module_name.partition(".")[0] == "convoyfl"


def as_on_windows(module):
    class View(types.ModuleType):
        def __getattr__(self, name):
            if re.fullmatch(LACKING.get(module.__name__, ""), name):
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return DIFFERENT.get((module.__name__, name), getattr(module, name))

        def __setattr__(self, name, value):
            setattr(module, name, value)

    return View(module.__name__)


def import_as_on_windows(name, globals=None, locals=None, fromlist=(), level=0):
    spec = (globals or {}).get("__spec__")  # it has the real name of a module that is run with -m
    if not is_ours(getattr(spec, "name", "")):
        return real_import(name, globals, locals, fromlist, level)
    if name in ABSENT:
        raise ModuleNotFoundError(f"No module named {name!r}")
    module = real_import(name, globals, locals, fromlist, level)
    return as_on_windows(module) if module.__name__ in (*LACKING, "sys") else module


def is_asked_by_us():
    """Whether convoyfl made the call that is being audited, itself or through Python's library."""
    frame = sys._getframe(1).f_back
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    return bool(frame) and is_ours(getattr(frame.f_globals.get("__spec__"), "name", ""))


def is_in_use(path):
    real = os.path.realpath(path)
    held = [os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd")]
    with open("/proc/self/maps") as maps:
        return os.path.isfile(real) and (real in held or f" {real}\n" in maps.read())


def refuse_as_windows(event, arguments):
    if event not in ("open", "os.listdir", "os.remove", "os.rename") or not is_asked_by_us():
        return
    path = arguments[0]
    if isinstance(path, int):
        return
    if event in ("open", "os.listdir") and str(path).startswith(("/proc/", "/dev/shm")):
        raise FileNotFoundError(2, "No such file or directory", path)
    if event == "open" and os.path.isdir(path):
        raise PermissionError(13, "Permission denied", path)
    if event in ("os.remove", "os.rename"):
        for each in arguments[: 2 if event == "os.rename" else 1]:
            if is_in_use(each):
                raise PermissionError(13, "The file is being used by another process", each)


def not_on_windows(*arguments):
    raise NotImplementedError


real_import = builtins.__import__
builtins.__import__ = import_as_on_windows
sys.addaudithook(refuse_as_windows)
asyncio.SelectorEventLoop.add_signal_handler = not_on_windows
# There, a folder's contents are removed by their paths, as it cannot be opened.
os.supports_dir_fd.clear()
sys.modules.pop("shutil", None)
# With PYTHONWARNDEFAULTENCODING. On Windows, text with no encoding named is in a code page.
warnings.filterwarnings("error", category=EncodingWarning, module=r"convoyfl\b")
