"""Every call that only Linux has, so that the rest can run on a laptop.

Each module here can be *imported* on any system, which is why `fcntl` and `resource` are imported
inside the functions that use them. Only nodes and their workers may *call* the functions, unless a
docstring says what happens elsewhere. Whatever starts a node calls `require_linux` first.

    processes, reaper, trackers, tuning    a worker's processes, and a node's own
    files, descriptors, page_cache, pages  locks, open files, and quick reading and writing
    libc                                   the calls that some builds of Python lack

Nodes need Linux 5.3 (for `pidfd_open`), and glibc 2.27 or musl (for `memfd_create`).
"""

import os
import sys

from convoyfl.errors import ConvoyError

_OTHER_SYSTEMS = {"darwin": "macOS", "win32": "Windows"}


def require_linux(what: str) -> None:
    """Raise `ConvoyError` unless a node can run here. `what` begins the sentence: "An Envoy".

    The calls are tried, since a version says too little: vendors add them to older kernels, and a
    container's filter may take them from a newer one.
    """
    if sys.platform != "linux":
        raise ConvoyError(
            f"{what} needs Linux, and this is {_OTHER_SYSTEMS.get(sys.platform, sys.platform)}. "
            "Use a Linux machine, virtual machine or container for it. Here you can simulate "
            "with LocalRuntime, and work with a federation that runs elsewhere: `convoy join`, "
            "FederatedRuntime and the commands for runs."
        )
    from convoyfl.linux import files, processes

    try:
        os.close(processes.exit_descriptor(os.getpid()))
    except OSError as error:
        raise ConvoyError(
            f"{what} needs Linux 5.3 or later, for the system call pidfd_open. This is Linux "
            f"{os.uname().release}, and the call fails: {error.strerror}. Upgrade the kernel or, "
            "if it is new enough, let the container or sandbox allow the call."
        ) from None
    try:
        os.close(files.memory_file("trial"))
    except AttributeError:
        raise ConvoyError(
            f"{what} needs glibc 2.27 or later, or musl, for the function memfd_create. "
            "Use a newer distribution, or a container of one."
        ) from None
