"""Checks that a node has the packages that a flow needs, and installs them apart if it may."""

import asyncio
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from msgspec.structs import replace

from convoyfl.node.supervisor import versions
from convoyfl.node.supervisor.installation import Installation, NotInstalled
from convoyfl.protocol.jobs import Failed, Reply
from convoyfl.protocol.messages import Bundle
from convoyfl.text import bounded, listing


@dataclass
class Environment:
    """The Python that a flow's worker should run on, or the `problem` that there is none."""

    python: str = sys.executable
    problem: str = ""  # what is missing
    cannot_import: bool = True  # False if that is only listed, and the flow may do without it
    unmet: list[str] = field(default_factory=list)  # listed requirements with another version here
    difference: str = ""  # imported packages of which the user has another version

    @property
    def notices(self) -> list[str]:
        """What the run's owner should hear before the first round."""
        return [*self.unmet, self.difference] if self.difference else self.unmet

    def explained(self, reply: Reply) -> Reply:
        """A worker's reply. If it is a failure, any `difference` is added as a possible cause."""
        if not (self.difference and isinstance(reply, Failed)):
            return reply

        def noted(text: str) -> str:
            # Indented, so that `Failure.summary` does not take it for the error itself.
            return bounded(f"{text.rstrip()}\n  This may be the cause: {self.difference}")

        full_text = reply.full_text and noted(reply.full_text)
        return replace(reply, text=noted(reply.text), full_text=full_text)


async def prepare(
    bundle: Bundle,
    node: str,
    may_install: bool,
    folder: Path,
    on_install: Callable[[], None] = lambda: None,
    sent_with: Mapping[str, str] = {},
) -> Environment:
    """Find a Python that has what the bundle needs. If we `may_install`, build one in `folder`.

    `node` names this node in messages. `on_install` is called before a build, which takes long.
    `sent_with` is the experiment's `versions`.
    """
    missing, outdated = await asyncio.to_thread(_survey, bundle)
    if may_install and (requirements := _to_install(bundle, missing, outdated)):
        installation = _installation(folder, requirements)
        try:
            if not installation.is_built():
                on_install()
                await installation.build()
        except NotInstalled as cure:
            wanted = bounded(listing(requirements), 1000)
            return Environment(
                problem=f"ModuleNotFoundError: {node} could not install {wanted}. {cure}"
            )
        found = Environment(str(installation.python))
        import_path = installation.import_path()
    else:
        found = _as_it_is(bundle, node, missing, outdated)
        import_path = sys.path
    found.difference = await asyncio.to_thread(
        versions.difference, bundle, node, import_path, sent_with
    )
    return found


def python_for(bundle: Bundle, folder: Path) -> str:
    """The interpreter of the environment that `prepare` has built for this bundle, or else ours."""
    installation = _installation(folder, _to_install(bundle, *_survey(bundle)))
    return str(installation.python) if installation.is_built() else sys.executable


def _as_it_is(
    bundle: Bundle, node: str, missing: dict[str, str], outdated: dict[str, str]
) -> Environment:
    """The node's own Python, with what it lacks."""
    unmet = [
        f"{node} has {has}, and the flow asks for {asks}." for asks, has in outdated.items() if has
    ]
    if not missing:
        return Environment(unmet=unmet)
    problem = (
        f"ModuleNotFoundError: {node} lacks the package {listing(missing)}, which the flow needs. "
        "Its operator can install it, or set install_requirements: true."
    )
    cannot_import = any(package in bundle.needs for package in missing)
    return Environment(sys.executable, problem, cannot_import, unmet)


def _to_install(bundle: Bundle, missing: dict[str, str], outdated: dict[str, str]) -> list[str]:
    """Nothing if all is there. Else all that the flow lists too, so that pip keeps to its pins."""
    wanted = [requirement for requirement in (*missing.values(), *outdated) if requirement]
    if not wanted:
        return []
    return list(dict.fromkeys([*bundle.requirements, *wanted]))


def _installation(folder: Path, requirements: list[str]) -> Installation:
    """Runs that need the same packages share one."""
    name = hashlib.sha256("\n".join(requirements).encode()).hexdigest()[:16]
    return Installation(folder / name, requirements)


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
