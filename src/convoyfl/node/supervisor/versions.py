"""Finds where a node's packages differ from those with which the user wrote the flow.

Other versions mostly work, so a difference stops nothing. But where it does harm, the error seldom
says so, and a site may hide even that. So the user is told of it before the first round, and again
beside each failure at that node. Versions hold none of a site's data.
"""

import sys
from collections.abc import Mapping
from importlib import metadata

from convoyfl.protocol.messages import Bundle
from convoyfl.text import listing


def difference(
    bundle: Bundle, node: str, import_path: list[str], others: Mapping[str, str] = {}
) -> str:
    """A sentence on what has another version on this path, or nothing.

    `others` are the user's versions that the bundle does not pin, as in `Experiment.versions`.
    """
    found = []
    for package, requirement in bundle.needs.items():
        name, _, theirs = requirement.partition("==")
        theirs = others.get(name, theirs)
        ours = theirs and _version(package, name, import_path)
        if ours and ours != theirs:
            found.append(f"{name} {ours} (the flow was sent with {theirs})")
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    if others.get("Python", python) != python:
        found.append(f"Python {python} (the flow was sent with {others['Python']})")
    return f"{node} has {listing(found, most=20)}." if found else ""


def _version(package: str, name: str, import_path: list[str]) -> str:
    """The version of the distribution with this name, or of another that holds the package.

    Empty if there is neither. Builds of one version, such as `2.1.0+cpu`, count as the same.
    """

    def installed(name: str) -> str:
        found = next(iter(metadata.distributions(name=name, path=import_path)), None)
        return (found.version or "").partition("+")[0] if found else ""

    if version := installed(name):
        return version
    # `cv2` comes from `opencv-python` on a laptop, and from `opencv-python-headless` on a server.
    others = metadata.packages_distributions().get(package, [])
    return installed(others[0]) if len(set(others)) == 1 else ""
