"""Checks that a node has the packages that a flow needs, and installs them apart if it may."""

import asyncio
import hashlib
import importlib
import importlib.util
import shutil
import site
import sys
import sysconfig
import venv
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from convoyfl.linux import processes
from convoyfl.linux.files import try_lock
from convoyfl.protocol.messages import Bundle
from convoyfl.text import bounded, listing

# In a virtual environment of ours.
_PYTHON = "bin/python"
_DONE = "requirements.txt"  # written last, so it shows that the environment is whole


@dataclass
class Environment:
    """The Python that a flow's worker should run on, or the `problem` that there is none."""

    python: str = sys.executable
    problem: str = ""  # what is missing
    cannot_import: bool = True  # False if that is only listed, and the flow may do without it
    notices: list[str] = field(default_factory=list)


async def prepare(
    bundle: Bundle,
    node: str,
    may_install: bool,
    folder: Path,
    on_install: Callable[[], None] = lambda: None,
) -> Environment:
    """Find a Python that has what the bundle needs. If we `may_install`, build one in `folder`.

    `node` names this node in messages. `on_install` is called before a build, which takes long.
    """
    missing, outdated = await asyncio.to_thread(_survey, bundle)
    if may_install and (requirements := _to_install(bundle, missing, outdated)):
        return await _install(requirements, node, _home(folder, requirements), on_install)
    notices = [
        f"{node} has {has}, and the flow asks for {asks}." for asks, has in outdated.items() if has
    ]
    if not missing:
        return Environment(notices=notices)
    problem = (
        f"ModuleNotFoundError: {node} lacks the package {listing(missing)}, which the flow needs. "
        "Its operator can install it, or set install_requirements: true."
    )
    cannot_import = any(package in bundle.needs for package in missing)
    return Environment(sys.executable, problem, cannot_import, notices)


def python_for(bundle: Bundle, folder: Path) -> str:
    """The interpreter of the environment that `prepare` has built for this bundle, or else ours."""
    home = _home(folder, _to_install(bundle, *_survey(bundle)))
    return str(home / _PYTHON) if (home / _DONE).exists() else sys.executable


def _to_install(bundle: Bundle, missing: dict[str, str], outdated: dict[str, str]) -> list[str]:
    """Nothing if all is there. Else all that the flow lists too, so that pip keeps to its pins."""
    wanted = [requirement for requirement in (*missing.values(), *outdated) if requirement]
    if not wanted:
        return []
    return list(dict.fromkeys([*bundle.requirements, *wanted]))


def _home(folder: Path, requirements: list[str]) -> Path:
    """Runs that need the same packages share one environment."""
    return folder / hashlib.sha256("\n".join(requirements).encode()).hexdigest()[:16]


def _survey(bundle: Bundle) -> tuple[dict[str, str], dict[str, str]]:
    """Compare this Python's packages with what the bundle needs.

    Returns each missing package with the requirement that would install it, and each requirement
    that is not met with the version that is here.
    """
    importlib.invalidate_caches()
    missing = {
        package: requirement
        for package, requirement in bundle.needs.items()
        if package not in sys.modules and not importlib.util.find_spec(package)
    }
    outdated: dict[str, str] = {}
    if not bundle.requirements:
        return missing, outdated
    from importlib import metadata

    from packaging.requirements import InvalidRequirement, Requirement
    from packaging.utils import canonicalize_name

    for text in bundle.requirements:
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            outdated[text] = ""  # an address or a path: only pip can tell
            continue
        if requirement.marker and not requirement.marker.evaluate():
            continue
        name = canonicalize_name(requirement.name)
        try:
            version = metadata.version(name)
        except metadata.PackageNotFoundError:
            # It may be there already under the name that the flow imports, as `sklearn` is for
            # `scikit-learn`. The listed requirement then takes the place of that one's pin.
            imported_as = (
                package
                for package, pin in missing.items()
                if canonicalize_name(pin.split("=")[0] or package) == name
            )
            missing[next(imported_as, requirement.name)] = text
        else:
            if not requirement.specifier.contains(version, prereleases=True):
                outdated[text] = f"{name} {version}"
    return missing, outdated


async def _install(
    requirements: list[str], node: str, home: Path, on_install: Callable[[], None]
) -> Environment:
    """A virtual environment that sees this node's packages but cannot change them."""
    python = home / _PYTHON
    done = home / _DONE
    folder = home.parent
    if done.exists():
        return Environment(str(python))
    on_install()
    async with _turn_to_build(home) as lock:
        if done.exists():
            return Environment(str(python))
        making = asyncio.create_task(
            asyncio.to_thread(venv.create, home, clear=True, symlinks=True)
        )
        try:
            await asyncio.shield(making)
        finally:
            await making  # a thread cannot be cancelled, and must not outlive the lock
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
        lines = (f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
        (packages / "node.pth").write_text("".join(lines))
        succeeded, output = await _pip_install(python, requirements, lock)
        if succeeded:
            done.write_text("\n".join(requirements))
            return Environment(str(python))
        shutil.rmtree(home)
    # pip's output can show the node's package index and its password, so it stays here.
    (folder / "pip.log").write_bytes(output)
    return Environment(
        problem=f"ModuleNotFoundError: {node} could not install "
        f"{bounded(listing(requirements), 1000)}. Its operator can read why in "
        f"{folder.name}/pip.log."
    )


@asynccontextmanager
async def _turn_to_build(home: Path) -> AsyncIterator[int]:
    """Another run may be building the same one, or the pip of a node that was killed."""
    home.parent.mkdir(exist_ok=True)
    with home.with_suffix(".lock").open("a") as lock:
        while not try_lock(lock.fileno()):  # a thread that blocked on it could not be cancelled
            await asyncio.sleep(0.1)
        yield lock.fileno()


async def _pip_install(python: Path, requirements: list[str], lock: int) -> tuple[bool, bytes]:
    """Whether pip succeeded, and its output. It holds the `lock` too, in case it outlives us."""
    pip = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "pip", "--python", python, "install", "--no-input", "--"),
        *requirements,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,
        pass_fds=[lock],
    )
    try:
        output, _ = await pip.communicate()
    except asyncio.CancelledError:
        processes.kill_group(pip.pid)
        await pip.wait()
        raise
    return pip.returncode == 0, output
