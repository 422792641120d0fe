"""Calls that only Linux has stay in `convoyfl.linux`, and what a laptop uses needs none of them."""

import ast
import asyncio
import ctypes
import errno
import fcntl
import os
import runpy
import select
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import convoyfl
from convoyfl.codec.blob_store import BlobStore
from convoyfl.disk.blobs import BlobFolder
from convoyfl.disk.files import write_private
from convoyfl.errors import ConvoyError
from convoyfl.linux import files, page_cache, processes, require_linux
from convoyfl.transport.transfer import read_chunks, receive_files

PACKAGE = Path(convoyfl.__file__).parent

MODULES = {"fcntl", "resource", "pwd", "grp", "termios"}
NAMES = {
    "os": {
        *("fork", "killpg", "mkfifo", "memfd_create", "pidfd_open", "pipe2", "geteuid", "fchown"),
        *("pread", "preadv", "pwrite", "pwritev", "RWF_NOWAIT", "O_NONBLOCK", "O_PATH", "WNOHANG"),
        *("sched_setscheduler", "sched_getaffinity", "posix_fadvise", "fdatasync", "getuid"),
    },
    "signal": {"SIGKILL", "SIGSTOP", "SIGCONT", "SIGHUP", "SIGCHLD", "SIGURG", "SIGVTALRM"},
    "mmap": {"MADV_DONTNEED", "MAP_PRIVATE", "MAP_SHARED"},
    "select": {"poll", "epoll"},
}
# `Federation` and a worker's own state run only on Linux, and make such calls themselves.
EXEMPT = {"linux", "testing", "recovery"}


def linux_calls(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from (each.name for each in names if each.name in MODULES)
            case ast.ImportFrom(module, names):
                for each in names:
                    if module in MODULES or each.name in NAMES.get(module, ()):
                        yield f"{module}.{each.name}"
            case ast.Attribute(ast.Name(module), name) if name in NAMES.get(module, ()):
                yield f"{module}.{name}"
            case ast.Call(ast.Attribute(_, "CDLL" | "madvise" as name)):
                yield name
            case ast.Constant(str(text)) if text.startswith("/proc/"):
                yield text


@pytest.mark.parametrize(
    "source",
    ["import fcntl", "from os import killpg", "signal.SIGVTALRM", "open(f'/proc/{pid}/stat')"],
)
def test_the_search_finds_each_way_to_write_such_a_call(source):
    assert list(linux_calls(source))


def test_no_other_folder_makes_a_call_that_only_linux_has():
    found = [
        f"{path.relative_to(PACKAGE)}: {call}"
        for path in PACKAGE.rglob("*.py")
        if path.relative_to(PACKAGE).parts[0] not in EXEMPT
        for call in linux_calls(path.read_text())
    ]
    assert found == []


@pytest.fixture
def plain_python(monkeypatch):
    """As conda-forge and uv build it."""
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    monkeypatch.delattr(os, "RWF_NOWAIT", raising=False)


def test_a_memory_file_needs_nothing_from_pythons_build(plain_python):
    with open(files.memory_file("test"), "wb", buffering=0) as file:
        file.write(b"stack")
        assert files.read_start(file.fileno(), 100) == b"stack"
        assert not os.get_inheritable(file.fileno())


def test_an_exit_is_seen_with_nothing_from_pythons_build(plain_python):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        descriptor = processes.exit_descriptor(child.pid)
        assert select.select([descriptor], [], [], 0)[0] == []
        child.stdin.close()
        assert select.select([descriptor], [], [], 60)[0] == [descriptor]
    os.close(descriptor)
    with pytest.raises(ProcessLookupError):
        processes.exit_descriptor(child.pid)


def test_cached_bytes_are_recognised_with_nothing_from_pythons_build(tmp_path, plain_python):
    (tmp_path / "file").write_bytes(bytes(100_000))
    with open(tmp_path / "file", "rb") as file:
        is_cached = page_cache.is_cached(file.fileno(), 50_000, 50_000)
    assert is_cached or ctypes.get_errno() == errno.EOPNOTSUPP  # as some file systems answer
    assert not page_cache.is_cached(-1, 0, 1)


def test_a_kernel_without_pidfd_open_is_refused(monkeypatch):
    require_linux("An Envoy")
    monkeypatch.setattr(processes, "_SYS_PIDFD_OPEN", 100_000)  # a call that this one lacks too
    with pytest.raises(ConvoyError, match=r"An Envoy needs Linux 5\.3 or later.*Upgrade"):
        require_linux("An Envoy")


def test_a_c_library_without_memfd_create_is_refused(monkeypatch):
    old = SimpleNamespace(syscall=ctypes.CDLL(None).syscall)
    monkeypatch.setattr("convoyfl.linux.libc.library", lambda: old)
    with pytest.raises(ConvoyError, match=r"An Envoy needs glibc 2\.27"):
        require_linux("An Envoy")


@pytest.fixture
def laptop(monkeypatch):
    """Takes away what Windows lacks, and makes syncing as strict as it is there."""

    fsync = os.fsync

    def strict_fsync(descriptor):
        assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        fsync(descriptor)

    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(os, "fsync", strict_fsync)
    monkeypatch.delattr(os, "O_DIRECTORY")
    monkeypatch.setattr("convoyfl.linux.libc.library", None)
    for module in MODULES:
        monkeypatch.setitem(sys.modules, module, None)
    for module, names in NAMES.items():
        for name in names - {"sched_getaffinity"}:  # Python's own thread pool relies on that one
            monkeypatch.delattr(f"{module}.{name}", raising=False)


def test_a_laptop_can_store_send_receive_and_load_a_blob(tmp_path, laptop):
    data = os.urandom(300_000)
    (tmp_path / "sent").mkdir()
    (tmp_path / "received").mkdir()
    blob = BlobStore(tmp_path / "sent", at_node=False).put(data)
    chunks = read_chunks([(tmp_path / "sent" / blob.digest, 0, blob.size)], 70_000)
    folder = BlobFolder(tmp_path / "received")
    wanted = [(blob.digest, 0)]
    asyncio.run(receive_files(folder, {blob.digest: blob}, wanted, chunks.__anext__))
    assert BlobStore(folder.path, at_node=False).get(blob).tobytes() == data


def test_a_laptop_can_keep_a_key(tmp_path, laptop):
    write_private(tmp_path / "key.pem", b"secret")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"secret"]


def test_importing_the_linux_folder_and_what_stands_on_it_needs_no_linux(laptop):
    folders = ("linux", "disk", "protocol", "transport")
    paths = [path for folder in folders for path in (PACKAGE / folder).glob("[!_]*.py")]
    for path in (*paths, PACKAGE / "codec/blob_store.py", PACKAGE / "codec/mapped.py"):
        assert runpy.run_path(str(path))
