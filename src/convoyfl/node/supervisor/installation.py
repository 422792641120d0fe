"""Builds a virtual environment that sees this node's packages but cannot change them.

    HOME/bin/python          a link to the interpreter that the node runs on
    HOME/lib/.../node.pth    puts the node's packages on the import path, after HOME's own
    HOME/requirements.txt    written last, so it shows that the environment is whole

It leans on the node's Python, so it is built again once that has been upgraded or moved.
"""

import asyncio
import importlib.util
import shutil
import site
import sys
import sysconfig
import venv
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from convoyfl.errors import ConvoyError
from convoyfl.linux import processes
from convoyfl.linux.files import try_lock

_PIP_OPTIONS = (
    "--no-input",
    "--no-user",  # whoever keeps packages in their user site may have made that pip's default
    # These two save slow work, for warnings that nobody would read.
    "--no-warn-conflicts",
    "--disable-pip-version-check",
)


class NotInstalled(ConvoyError):
    """The message says what the operator can do, and may leave the node."""


class Installation:
    """The environment at `home` for these requirements, whether or not it has been built."""

    def __init__(self, home: Path, requirements: list[str]) -> None:
        self.python = home / "bin/python"
        self._home = home
        self._requirements = requirements
        self._packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
        self._link = self._packages / "node.pth"
        self._done = home / "requirements.txt"

    def is_built(self) -> bool:
        """Whether it is whole, and was built on the Python and the folders that the node has."""
        interpreter = Path(sys._base_executable)  # type: ignore[attr-defined]  # as `venv` takes it
        return (
            self._done.exists()
            and self.python.resolve() == interpreter.resolve()
            and self._link.exists()
            and self._link.read_text("utf-8") == _link_text()
        )

    def import_path(self) -> list[str]:
        """Where its Python finds packages. `$PYTHONPATH` comes first, as it does for the node."""
        first = min(map(sys.path.index, _site_folders()), default=len(sys.path))
        return [*sys.path[:first], str(self._packages), *sys.path[first:]]

    async def build(self) -> None:
        """Build it, unless another run does so first. On `NotInstalled`, nothing is left of it."""
        commands = self._commands()
        async with self._turn() as lock:
            if self.is_built():
                return
            making = asyncio.create_task(asyncio.to_thread(self._make_empty))
            try:
                await asyncio.shield(making)
            finally:
                await making  # a thread cannot be cancelled, and must not outlive the lock
            for command in commands:
                succeeded, output = await self._run(command, lock)
                if not succeeded:
                    shutil.rmtree(self._home)
                    # It can show the node's package index and its password, so it stays here.
                    log = self._home.with_name("pip.log")
                    log.write_bytes(output)
                    raise NotInstalled(f"Its operator can read why in {log.parent.name}/pip.log.")
            self._done.write_text("\n".join(self._requirements), "utf-8")

    def _commands(self) -> list[list[str]]:
        """The modules that its Python must run, with their arguments."""
        install = ["pip", "install", *_PIP_OPTIONS, "--", *self._requirements]
        if importlib.util.find_spec("pip"):
            return [install]
        if importlib.util.find_spec("ensurepip"):  # uv, for one, makes environments without pip
            return [["ensurepip"], install]
        raise NotInstalled("Its Python has neither pip nor ensurepip. Its operator can add pip.")

    def _make_empty(self) -> None:
        self._done.unlink(missing_ok=True)  # first, in case the clearing is cut short
        venv.create(self._home, clear=True, symlinks=True)
        self._link.write_text(_link_text(), "utf-8")
        # The node's own environment may name the only index that the site trusts.
        if (settings := Path(sys.prefix, "pip.conf")).exists():
            (self._home / "pip.conf").symlink_to(settings)

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[int]:
        """Another run may be building the same one, or the pip of a node that was killed."""
        self._home.parent.mkdir(exist_ok=True)
        with self._home.with_suffix(".lock").open("ab") as lock:
            while not try_lock(lock.fileno()):  # a thread that blocked on it could not be cancelled
                await asyncio.sleep(0.1)
            yield lock.fileno()

    async def _run(self, command: list[str], lock: int) -> tuple[bool, bytes]:
        """Whether it succeeded, and its output. It holds the `lock` too, in case it outlives us."""
        process = await asyncio.create_subprocess_exec(
            self.python,
            *("-P", "-m", *command),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,
            pass_fds=[lock],
        )
        try:
            output, _ = await process.communicate()
        except asyncio.CancelledError:
            processes.kill_group(process.pid)
            await process.wait()
            raise
        return process.returncode == 0, output


def _site_folders() -> list[str]:
    """The folders that this node's packages are installed in, in the order of its imports."""
    possible = {*site.getsitepackages(), site.getusersitepackages()}
    return [folder for folder in sys.path if folder in possible]


def _link_text() -> str:
    # As site folders, so that their own .pth files count: those hold the editable installs. In
    # ASCII, since Python may read this file in the locale's encoding.
    return "".join(f"import site; site.addsitedir({folder!a})\n" for folder in _site_folders())
