"""Checks the names that people type: those of sites and users, of variables, and of types."""

import builtins
import re
import unicodedata
from collections.abc import Iterable, Mapping

from convoyfl import limits
from convoyfl.errors import ConvoyError
from convoyfl.text import nearest

_NICKNAMES = {"np": "numpy", "pd": "pandas", "nn": "torch.nn", "tf": "tensorflow", "sp": "scipy"}
# What may follow CONVOY_ in a variable's name, beside the nodes' settings.
_USERS_VARIABLES = ("IDENTITY", "PROXY", "PROXY_PASSWORD_FILE")
_INTERNAL_VARIABLES = ("WORKER", "CRASH_AT", "REHEARSAL")


def check_name(name: object, what: str = "A name") -> str:
    """Return a site's or user's name, or raise a `ValueError` that begins with `what`.

    The rule is strict because the name stands in certificates, logs and folder names.
    """
    if not (
        isinstance(name, str)
        and re.fullmatch(r"\w([\w .@+-]*\w)?", name)
        and len(name.encode()) <= limits.NAME_BYTES
        and name != "aggregator"
    ):
        raise ValueError(
            f"{what} must be up to {limits.NAME_BYTES} bytes of letters and digits, with spaces "
            f"or any of _.@+- between them, and not 'aggregator'. {name!r:.200} is not."
        )
    return name


def lookalike(name: str, others: Iterable[str]) -> str | None:
    """Another name that people would take for this one: it differs in case or in encoding."""

    def folded(text: str) -> str:
        return unicodedata.normalize("NFKC", text).casefold()

    return next((each for each in others if each != name and folded(each) == folded(name)), None)


def check_variables(environment: Mapping[str, str], settings: Iterable[str] = ()) -> list[str]:
    """Raise `ConvoyError` for a variable that nearly is one of ours, as it would do nothing.

    Returns the other unknown variables that begin with CONVOY_. They may be a site's own.
    """
    known = [*_USERS_VARIABLES, *(name.upper() for name in settings)]
    exact = {f"CONVOY_{name}" for name in (*known, *_INTERNAL_VARIABLES)}
    unknown = []
    for variable, value in environment.items():
        prefix = re.match(r"(?i)convoy(_?fl)?[_-]+", variable)
        if not prefix or variable in exact or is_service_link(variable, value):
            continue
        # Without the prefix, which would make any two of them look alike.
        if hint := nearest(variable[prefix.end() :], known, cutoff=0.7):
            hint = hint.replace("'", "'CONVOY_", 1)
            raise ConvoyError(f"The variable {variable} is unknown.{hint} Rename or unset it.")
        unknown.append(variable)
    return unknown


def is_service_link(variable: str, value: str) -> bool:
    """Whether Kubernetes set this, as it does for every Service, such as `convoy-director`."""
    if variable.endswith("_PORT") and re.match(r"(tcp|udp|sctp)://", value):
        return True
    return bool(re.search(r"_SERVICE_(HOST$|PORT)|_PORT_\d+_(TCP|UDP|SCTP)", variable))


def check_type_rule(allowed: object, prohibited: object) -> None:
    """Raise `ValueError` unless at most one list is given, and each name in it could be a type's.

    Nothing is imported, since a node checks its settings with this.
    """
    if allowed is not None and prohibited is not None:
        raise ValueError("Give allowed_data_types or prohibited_data_types, not both.")
    for names in (allowed, prohibited):
        if isinstance(names, list):
            for name in names:
                _check_type_name(name)


def _check_type_name(name: str) -> None:
    library, _, rest = name.partition(".")
    if library in _NICKNAMES:
        raise ValueError(f"Write {name!r} in full: '{_NICKNAMES[library]}.{rest}'.")
    is_dotted = "." in name and all(part.isidentifier() for part in name.split("."))
    is_builtin = isinstance(getattr(builtins, name, None), type)
    if not (is_dotted or is_builtin):
        raise ValueError(f"{name!r} is not the dotted name of a type, such as 'pandas.DataFrame'.")
